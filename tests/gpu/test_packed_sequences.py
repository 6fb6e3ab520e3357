"""Packed sequences and sliding windows, under Inductor and with the vendor's kernels."""

import copy
import functools
import json
import os
import subprocess
import sys

import pytest
import torch

import fxfuse
from fxfuse.codegen.arguments import map_arguments
from fxfuse.codegen.attention import vendor
from fxfuse.codegen.kernel import bind
from fxfuse.codegen.row.spec import Operand
from fxfuse.private import kernels
from fxfuse.runtime.devices import device_for
from fxfuse.runtime.ops import Policy, op_for
from fxfuse.runtime.spans import RENUMBERED, SPANS
from fxfuse.runtime.tuning import chooser, tuner
from testbed.training import step, wrong_gradients
from tests import simgpu
from tests.codegen.specs import attention_with_spans
from tests.codegen.test_attention_gradient import backward_call
from tests.gpu.support import CUDA, checked_error, setbacks
from tests.patterns.test_documents import decoder, packed_batch

pytestmark = [pytest.mark.gpu, pytest.mark.sweep]


@pytest.mark.parametrize("is_sorted", [True, False])
def test_spans_under_inductor_are_those_of_torchs_ops(is_sorted):
    def summarise(ids, real):
        ends, pair = [torch.arange(1, ids.shape[-1] + 1, device=ids.device)[:, None]], [ids.mT, ids]
        lists = (pair, []) if is_sorted else ([], list(RENUMBERED(*pair)))
        return [SPANS(mask, [], ends, [], ids.shape[-1], True, ids.device, *lists) for mask in (None, real)]

    ids, real = torch.randint(-3, 4, (3, 1, 1, 301)) * 2**40, torch.rand(3, 1, 1, 301) < 0.9
    ids = ids.sort().values if is_sorted else ids
    ours = torch.compile(summarise, dynamic=True, fullgraph=True)(ids.to(CUDA), real.to(CUDA))
    torch.testing.assert_close([each.cpu() for each in ours], summarise(ids, real))


@pytest.mark.parametrize(("name", "attention"), [("Mistral", "sdpa"), ("Gemma2", "eager")])
@torch.enable_grad()
def test_gradients(name, attention):
    model = decoder(name, attention).to(CUDA, torch.bfloat16).train()
    inputs = {key: value.to(CUDA) if torch.is_tensor(value) else value for key, value in packed_batch().items()}
    exact, untouched = step(copy.deepcopy(model).float(), (), inputs), step(model, (), inputs)
    ours = step(fxfuse.optimize(model, strict=True, tune=False), (), inputs)
    checked_error(ours.output, untouched.output, exact.output)
    assert wrong_gradients(ours, untouched, exact) == []
    assert setbacks(report := fxfuse.report(model)) == []
    assert any("packed sequences" in remark.reason for remark in report.remarks)


@pytest.mark.parametrize(("before", "after"), [(2, 0), (70, 0), (5, 9), (None, 3), (0, None)])
def test_flash_attention_takes_a_window(before, after):
    length, index = 150, torch.arange(150, device=CUDA)[:, None]
    firsts, ends = [] if before is None else [index - before], [] if after is None else [index + after + 1]
    spec = attention_with_spans(torch.bfloat16, zero_if_all_masked=True, heads_inner=True, window=(before, after))
    factors = [torch.randn(2, length, heads, 64, device=CUDA).bfloat16().transpose(1, 2) for heads in (4, 2, 2)]
    spans = SPANS(None, firsts, ends, [], length, False, index.device, [], [])[None, None]
    backward, tensors = backward_call(spec, [*factors, spans])
    for call in (bind(backward.forward, tensors[:-4]), bind(backward, tensors)):
        measured = tuner.measure(device_for(CUDA), call, call.kernel.vendor_schedules(call))
        assert (list(measured.milliseconds), measured.dropped) == (["vendor library, flash"], {})


def test_cudnn_takes_each_calls_own_padding(monkeypatch, new_process):
    """Later calls repeat the steps that the first one recorded."""
    if simgpu.ACTIVE:  # which has no cuDNN, so the CPU's kernel stands in
        monkeypatch.setattr(vendor, "_allowed_on_cuda", lambda: ["cudnn"])
        for name in ("forward", "backward"):
            monkeypatch.setattr(kernels, name, functools.partial(on_cpu, getattr(kernels, name)))
    monkeypatch.setattr(chooser, "candidates", lambda device, call, vendor: call.kernel.vendor_schedules(call))
    padding, index = Operand(torch.bool, rows=False), torch.arange(200, device=CUDA)
    spec = attention_with_spans(torch.bfloat16, padding, zero_if_all_masked=True, heads_inner=True, window=(None, 0))
    factors = [torch.randn(2, 200, heads, 64, device=CUDA).bfloat16().transpose(1, 2) for heads in (4, 2, 2)]
    for rows in ([index >= 0] * 2, [index > 140, index < 70], [index % 3 > 0, index < 0]):
        real = torch.stack(rows)[:, None, None]
        spans = SPANS(real, [], [index[:, None] + 1], [], 200, False, real.device, [], [])
        backward, tensors = backward_call(spec, [*factors, real, spans])
        for each, given in ((backward.forward, tensors[:-4]), (backward, tensors)):
            op = op_for(each, Policy("auto", strict=True, tune=False))
            assert tuner.disagreement(op.run(given), tuner.expected(each, given)) <= tuner.tolerance(each, given)
            assert op.chooser.repeat(given) is not None
            assert [str(decision.ranking[0]) for decision in op.chooser.decisions] == ["vendor library, cudnn"]


def on_cpu(function, name, *args):
    results = function("cpu", *map_arguments(args, torch.Tensor, torch.Tensor.cpu))
    return [result.to(CUDA) for result in results]


@pytest.mark.parametrize(("attention", "checkpointed"), [("sdpa", False), ("eager", True)])
def test_memory_grows_with_the_tokens_alone(attention, checkpointed):
    """One row of up to 32,768 tokens, whose mask would take 1 GiB. The simulator computes no floats for it."""
    command = [sys.executable, *["-m", "tests.simgpu", "--dry"] * simgpu.ACTIVE, "-m", __name__, attention]
    environment = {name: value for name, value in os.environ.items() if name != simgpu.MODE_VARIABLE}
    done = subprocess.run(
        [*command, str(int(checkpointed))], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    for half, whole in json.loads(done.stdout.splitlines()[-1]).values():
        assert half < whole <= 2.05 * half and whole < 2**27


def peak_bytes(model, length):
    positions = torch.arange(length, device=CUDA)[None] % 1500
    for _ in range(2):  # the first call compiles
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        logits = model(input_ids=positions % 50, position_ids=positions, use_cache=False).logits
        if logits.requires_grad:
            logits.sum().backward()
        del logits
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


if __name__ == "__main__":
    model = decoder("Gemma2" if sys.argv[1] == "eager" else "Mistral", sys.argv[1]).to(CUDA, torch.bfloat16).train()
    if int(sys.argv[2]):
        model.gradient_checkpointing_enable()
    fxfuse.optimize(model, strict=True, tune=False)
    peaks = {"training": [peak_bytes(model, length) for length in (16_384, 32_768)]}
    with torch.no_grad():
        peaks["inference"] = [peak_bytes(model.eval(), length) for length in (16_384, 32_768)]
    print(json.dumps(peaks))
