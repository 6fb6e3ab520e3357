"""Quantised models on a GPU: every schedule of their kernels, one replay a token, and no second copy of a weight."""

import copy
import gc
from collections import Counter

import pytest
import torch

import fxfuse
from fxfuse.codegen.kernel import bind, candidates
from fxfuse.runtime.devices import device_for
from fxfuse.runtime.schedules import launches
from fxfuse.runtime.tuning import tuner
from testbed import models
from testbed.quantised import dequantised, quantised
from tests.codegen.test_quantised import FORMS, product
from tests.generating import EVERYTHING, assert_same_results, prompt, tiny
from tests.gpu.support import CUDA, REAL, cases
from tests.gpu.test_generate_calls import LEAD, NEW, SAMPLED, assert_one_replay_a_token, late, remarks, replays  # noqa: F401
from tests.support import assert_same

pytestmark = pytest.mark.gpu

FORMATS = ["nf4", "torchao-int8", "torchao-int4", "block-fp8", "int4"]


def pair(form, model, **options):
    """The model quantised and optimised, and its dequantised copy."""
    options = {"strict": True, "kernels": "triton", "compiler": "eager", "tune": False} | options
    if form == "int4":
        model = fxfuse.optimize(model.to(CUDA), precision="int4", keep_weights=False, **options)
        with pytest.warns(UserWarning, match="quantised values"):
            return model, fxfuse.restore(copy.deepcopy(model))
    plain = dequantised(quantised(model, form))
    return fxfuse.optimize(model.to(CUDA), **options), plain.to(CUDA)


@pytest.mark.parametrize(("form", "rows"), cases(slow=[(form, rows) for form in FORMS for rows in (1, 7, 600)]))
def test_every_schedule_agrees_with_the_reference(form, rows):
    """Only a real GPU runs the inline PTX that unpacks the codes."""
    sizes = ((1000, 264), 4416) if REAL else ((24,), 192)
    spec, tensors = product(form, torch.bfloat16, rows, *sizes, gated=True, normed=True)
    call, device = bind(spec, [tensor.to(CUDA) for tensor in tensors]), device_for(CUDA)
    schedules = candidates(device, call, vendor=True)[:: 1 if REAL else 4]
    measured = tuner.measure(device, call, schedules)
    assert (measured.dropped, len(measured.milliseconds)) == ({}, len(set(schedules)))


@pytest.mark.parametrize(
    ("form", "kernels", "compiler"),
    cases(
        always=[("nf4", "auto" if REAL else "torch", "eager")],
        slow=[(form, "auto" if REAL else "torch", "eager") for form in FORMATS[1:]],
        swept=[("nf4", "triton", "inductor")],
    ),
)
def test_a_token_is_one_replay(replays, form, kernels, compiler):  # noqa: F811
    model, plain = pair(form, tiny("llama", hidden_size=32, intermediate_size=32), kernels=kernels, compiler=compiler)
    for _ in range(2):
        replays.reset_mock()
        assert_same_results(model, plain, **prompt(plain), **SAMPLED, **EVERYTHING)
    assert remarks(model) == []
    assert replays.call_count >= NEW - LEAD
    assert_one_replay_a_token(model, prompt(plain))


@pytest.mark.parametrize("form", cases(slow=FORMATS))
def test_a_decoder_layer_is_five_launches(form):
    model, plain = pair(form, tiny("llama", hidden_size=32, intermediate_size=32), cuda_graphs=False)
    step = models.step_inputs(plain, torch.ones(1, 5, device=CUDA).long(), 16)
    steps = [copy.deepcopy(step) for _ in range(3)]
    with torch.no_grad():
        model(**steps[0])
        with launches() as launched:
            assert_same(model(**steps[1]).logits, plain(**steps[2]).logits)
    # The first linear keeps its precision under "int4", and so has a launch of its own, as has the norm before it.
    extra = {"matmul": 1, "row": 1} if form == "int4" else {}
    assert Counter(each.spec.skeleton for each in launched) == Counter(matmul=4 + 1, attention=1) + Counter(extra)


def peak_of(model, x):
    with torch.no_grad():
        model(x)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        model(x)
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("form", cases(always=["torchao-int8"], slow=["nf4", "torchao-int4", "block-fp8"]))
def test_a_call_holds_the_librarys_tensors_and_no_copy_of_a_weight(form):
    width = 4096 if REAL else 128
    layers = [torch.nn.Linear(width, width, dtype=torch.bfloat16) for _ in range(3)]
    model, x = quantised(torch.nn.Sequential(*layers), form).to(CUDA), torch.randn(2, width, device=CUDA).bfloat16()
    gc.collect()
    held, smallest = torch.cuda.memory_allocated(), width * width // 2
    library = peak_of(model, x) if form == "torchao-int8" else None  # the others' kernels need more than torch
    held = torch.cuda.memory_allocated() if library else held  # with cuBLAS's workspace
    ours = peak_of(fxfuse.optimize(model, kernels="triton", compiler="eager", tune=False, cuda_graphs=False), x)
    assert ours - held < smallest
    assert library is None or ours <= library
    assert sum(remark.kind == "fused" for remark in fxfuse.report(model).remarks) == 3
