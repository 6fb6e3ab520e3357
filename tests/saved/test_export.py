"""`torch.export` of a rewritten graph."""

from collections import Counter

import pytest
import torch

import fxfuse
from testbed.models import build, padded_batch
from tests.cli import running
from tests.opaque.support import Scaled, stack, with_weight
from tests.saved import cases
from tests.saved.cases import KERNELS, assert_same_gradients, exported, kernels_if_same, rewritten, through_archive
from tests.support import Block, assert_same, observe, swept


def fxfuse_ops(program):
    return {str(node.target).split(".")[1] for node in program.graph.nodes if str(node.target).startswith("fxfuse.")}


def quantises(module, inputs):
    names = {event.name for event in observe(module, *inputs).trace.events()}
    return not names.isdisjoint(("aten::linalg_vector_norm", "aten::aminmax"))


LOAD = """
import sys
import fxfuse
assert "torch" not in sys.modules
import torch
import transformers.modeling_outputs

def run(module, inputs):
    from fxfuse.runtime.schedules import launches
    with torch.no_grad(), launches() as launched:
        return module(**inputs).logits, sorted(each.spec.skeleton for each in launched)

folder, *files = sys.argv[1:]
inputs, results = torch.load(f"{folder}/inputs"), {}
for file in files:
    path = f"{folder}/{file}"
    module = torch.export.load(path).module() if file.endswith("pt2") else torch.load(path, weights_only=False)
    results[file] = run(module, inputs[file.partition(".")[0]])
torch.save(results, f"{folder}/results")
"""


def test_bert_and_llama_load_in_a_new_process_and_run_at_other_sizes(tmp_path):
    expected, others = {}, {}
    for name, settings in (("bert", {}), ("llama", {"use_cache": False})):
        model = build(name, layers=1)
        inputs, others[name] = padded_batch(model) | settings, padded_batch(model, 2, 5) | settings
        shapes = {key: None if key in settings else {0: cases.AUTO, 1: cases.AUTO} for key in inputs}
        graph = torch.export.export(model, (), inputs, dynamic_shapes=shapes).module()
        fused = fxfuse.rewrite(graph, list(inputs.values()), **cases.OPTIONS)
        torch.export.save(torch.export.export(fused, (), inputs, dynamic_shapes=shapes), tmp_path / f"{name}.pt2")
        expected[name] = model(**others[name]).logits.detach(), observe(fused, **others[name]).kernels
    torch.save(fused, tmp_path / "llama.pt")
    torch.save(others, tmp_path / "inputs")

    finished = running.python("-c", LOAD, tmp_path, "bert.pt2", "llama.pt2", "llama.pt")
    assert finished.returncode == 0, finished.stderr
    assert "UnfusedWarning" not in finished.stderr
    for file, (logits, launched) in torch.load(tmp_path / "results").items():
        untouched, kernels = expected[file.partition(".")[0]]
        assert_same(logits, untouched)
        assert Counter(launched) == kernels >= Counter(matmul=5, attention=1)


@pytest.mark.parametrize("name", ["cache", *map(swept, sorted(cases.CASES.keys() - {"cache"}))])
def test_each_kind_of_op_survives_an_archive_and_the_decompositions(name):
    module, inputs, fused = rewritten(name)
    program = through_archive(exported(fused, inputs))
    assert ("attention_fused_writing" in fxfuse_ops(program)) == (name == "cache")
    assert kernels_if_same(program.module(), module, inputs) == KERNELS[name]
    assert kernels_if_same(through_archive(program.run_decompositions()).module(), module, inputs) == KERNELS[name]


@pytest.mark.parametrize("decomposed", [False, swept(True)])
def test_a_loaded_graph_trains_and_is_saved_again(decomposed):
    module, inputs, fused = rewritten("layer", dynamic=True)
    program = exported(fused, inputs, dynamic=True)
    loaded = through_archive(through_archive(program.run_decompositions() if decomposed else program)).module()
    other = cases.layer_inputs(3, 7)
    assert kernels_if_same(loaded, module, other) == observe(fused, *other).kernels
    assert_same_gradients(loaded, module, other)


@pytest.mark.oldest
@pytest.mark.parametrize("backend", ["aot_eager", swept("inductor")])
def test_a_loaded_graph_compiles_whole_and_stays_out_of_the_autograd_cache(backend):
    module, inputs, fused = rewritten("adapter" if backend == "aot_eager" else "layer")
    loaded, calls = through_archive(exported(fused, inputs)).module(), []

    def noting(gm, examples):
        calls.extend(getattr(node.target, "__name__", "") for node in gm.graph.nodes)
        return torch._dynamo.lookup_backend(backend)(gm, examples)

    compiled = torch.compile(loaded, backend=noting, fullgraph=True)
    assert kernels_if_same(compiled, module, inputs) == kernels_if_same(fused, module, inputs)
    assert calls.count("bypass_autograd_cache") == 1
    assert_same(compiled(*inputs), module(*inputs))


@pytest.mark.parametrize("kernels", [swept("torch"), "auto"])
def test_a_graph_keeps_the_option_kernels_and_applies_it_to_the_device_it_runs_on(kernels, monkeypatch):
    module, inputs, fused = rewritten("adapter", kernels=kernels)
    program = exported(fused, inputs)
    assert kernels_if_same(through_archive(program).module(), module, inputs) == {}
    monkeypatch.setattr(cases.ops, "kernels_on", lambda device, wanted: wanted)  # as on a GPU
    assert bool(kernels_if_same(through_archive(program).module(), module, inputs)) == (kernels == "auto")


@pytest.mark.sweep
def test_another_autocast_warns():
    _, inputs, fused = rewritten("layer")
    loaded = through_archive(exported(fused, inputs)).module()
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="do not follow autocast to torch.bfloat16"):
        observe(loaded, *inputs)


@pytest.mark.parametrize("precision", ["int8", swept("int4"), swept("fp8")])
def test_quantised_weights_follow_the_loaded_weights(precision):
    _, inputs, fused = rewritten("layer", precision=precision)
    program = through_archive(exported(fused, inputs))
    assert "quantised" in fxfuse_ops(program)
    loaded = program.module()
    for _ in range(2):
        assert kernels_if_same(loaded, fused, inputs) == observe(fused, *inputs).kernels
        for each in (loaded, fused):
            each.up.data.mul_(-2)
    assert [quantises(loaded, inputs) for _ in range(2)] == [True, False]
    with pytest.raises(RuntimeError, match=r"call it under torch\.no_grad"):
        loaded(*inputs)


@pytest.mark.sweep
def test_inductor_leaves_the_quantised_copies_alone():
    _, inputs, fused = rewritten("layer", precision="int8")
    compiled = torch.compile(through_archive(exported(fused, inputs)).module())
    for _ in range(2):
        assert kernels_if_same(compiled, fused, inputs) == observe(fused, *inputs).kernels


@pytest.mark.sweep
def test_only_current_scaling_can_be_exported():
    _, inputs, fused = rewritten("layer", precision=fxfuse.FP8Recipe())
    with pytest.raises(NotImplementedError, match="amax histories"):
        exported(fused, inputs)
    _, inputs, fused = rewritten("layer", precision=fxfuse.FP8Recipe(scaling="current"))
    assert_same_gradients(through_archive(exported(fused, inputs)).module(), fused, inputs)


@pytest.mark.sweep
def test_a_no_grad_region_and_a_strict_export():
    def block(m, x):
        with torch.no_grad():
            fixed = x @ m.w
        return (fixed * x) @ m.w

    module, inputs = Block(block, w=(4, 4)), [torch.randn(3, 4)]
    fused = fxfuse.rewrite(exported(module, inputs).module(), inputs, **cases.OPTIONS)
    for strict in (False, True):
        loaded = through_archive(torch.export.export(fused, tuple(inputs), strict=strict)).module()
        assert kernels_if_same(loaded, module, inputs) == {"matmul": 2}
        assert_same_gradients(loaded, module, inputs)


COMPILE = """
import torch
import fxfuse
from tests.released import write_pickles

loaded, model = torch.export.load(write_pickles.FOLDER / "exported.pt2").module(), write_pickles.build()
for each in (torch.compile(loaded), model):
    each(*write_pickles.inputs()).sin().sum().backward()
torch.testing.assert_close(loaded.first.weight.grad, model.first.weight.grad)
"""


@pytest.mark.sweep
def test_a_second_process_trains_on_inductors_warm_cache():
    """It must define the ops of the backward pass, though it could take their calls from the cache."""
    for _ in range(2):
        finished = running.python("-c", COMPILE)
        assert finished.returncode == 0, finished.stderr


@pytest.mark.sweep
def test_a_tensor_subclass_stays_outside_the_kernels():
    model, inputs = stack(with_weight(lambda weight: Scaled(weight, 2.0))), [torch.randn(2, 5, 32)]
    fused = fxfuse.rewrite(torch.fx.symbolic_trace(model), inputs, **cases.OPTIONS)
    for loaded in (through_archive(exported(fused, inputs)).module(), cases.through_pickle(fused)):
        assert kernels_if_same(loaded, model, inputs) == observe(fused, *inputs).kernels


def test_a_weight_of_another_size_or_dtype_is_refused():
    _, inputs, fused = rewritten("adapter")
    loaded = through_archive(exported(fused, inputs)).module()
    for weight, shown in ((torch.ones(16, 8), r"float32 \[16, 8\]"), (torch.ones(16, 16).half(), "float16")):
        loaded.w.data = weight
        with pytest.raises(ValueError, match=rf"tensor 1 of a fused matmul is {shown}.*not float32 \[16, 16\]"):
            loaded(*inputs)
