"""`torch.save` and `copy.deepcopy` of a rewritten graph."""

import copy
import pickle

import pytest
import torch

import fxfuse
from fxfuse.private import graph_pickles
from testbed.models import randomise
from tests.passes.test_standalone import KERNELS as TRACED_KERNELS
from tests.passes.test_standalone import Layer
from tests.released.test_released import paths_in
from tests.saved import cases
from tests.saved.cases import KERNELS, assert_same_gradients, exported, kernels_if_same, rewritten, through_pickle
from tests.support import Block, observe, swept


def traced():
    module, x = randomise(Layer()).eval(), torch.randn(2, 5, 16)
    return module, [x], fxfuse.rewrite(torch.fx.symbolic_trace(module), [x], **cases.OPTIONS)


def double(module, args, output):
    return output * 2


@pytest.mark.parametrize("duplicate", [through_pickle, swept(copy.deepcopy)])
def test_a_copy_runs_fused_on_its_own_weights_and_keeps_its_guard(duplicate):
    module, inputs, fused = traced()
    assert paths_in(fused) == {"fxfuse.compat stored"}
    copied, untouched = duplicate(fused), copy.deepcopy(module)
    assert list(copied.state_dict()) == list(fused.state_dict())
    module.qkv.weight.data.zero_()
    assert kernels_if_same(copied, untouched, [torch.randn(3, 4, 16)]) == TRACED_KERNELS
    with pytest.warns(fxfuse.UnfusedWarning, match="rewrite the graph again"):
        assert kernels_if_same(copied, untouched, [inputs[0][:1]]) == {}
    with pytest.warns(fxfuse.UnfusedWarning, match="rewrite the graph again"):
        assert kernels_if_same(copied.double(), untouched.double(), [inputs[0].double()]) == {}


@pytest.mark.parametrize("name", list(map(swept, cases.CASES)))
def test_each_kind_of_op_survives_two_pickles(name):
    module, inputs, fused = rewritten(name)
    assert kernels_if_same(through_pickle(through_pickle(fused)), module, inputs) == KERNELS[name]


@pytest.mark.oldest
def test_an_exported_graph_keeps_its_modes_its_checks_and_the_users_hooks():
    def block(m, x):
        with torch.no_grad():
            fixed = x @ m.w
        return (fixed * x) @ m.w + torch.zeros(4).add_(1)

    module, inputs = Block(block, w=(4, 4)), [torch.randn(3, 4)]
    fused = fxfuse.rewrite(exported(module, inputs).module(), inputs, **cases.OPTIONS)
    for each in (module, fused):
        each.register_forward_hook(double)
    fused.label = "ours"
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu"):
        loaded = through_pickle(fused)
    assert loaded.label == "ours"
    assert kernels_if_same(loaded, module, inputs) == {"matmul": 2}
    assert_same_gradients(loaded, module, inputs)
    with pytest.raises(AssertionError, match="Guard failed"):
        loaded(torch.randn(5, 4))


def test_map_location_moves_the_devices_that_the_graph_names():
    module, inputs = Block(lambda m, x: x @ m.w + torch.arange(4, device=x.device), w=(4, 4)), [torch.randn(3, 4)]
    fused = fxfuse.rewrite(exported(module, inputs).module(), inputs, strict=True)
    loaded = through_pickle(fused, map_location="meta")
    assert "fxfuse.matmul_fused" in loaded.code
    assert loaded(inputs[0].to("meta")).is_meta


@pytest.mark.sweep
def test_the_checks_of_an_exported_graph_may_branch():
    class Checked(torch.nn.Module):
        def forward(self, *given):
            torch._assert(given[0].size()[0] == 1 or given[0].size()[0] < 6, "too long")

    guards = graph_pickles._traced_guards(Checked(), [torch.ones(4)])
    guards(torch.ones(5))
    with pytest.raises(AssertionError, match="too long"):
        guards(torch.ones(6))


@pytest.mark.sweep
def test_a_graph_that_was_rewritten_under_autocast():
    with torch.autocast("cpu"):
        _, inputs, fused = traced()
    loaded = through_pickle(fused)
    with torch.autocast("cpu"):
        assert kernels_if_same(loaded, fused, inputs) == TRACED_KERNELS


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_precision_is_kept(precision):
    _, inputs, fused = rewritten("layer", precision=precision)
    assert kernels_if_same(through_pickle(fused), fused, inputs) == observe(fused, *inputs).kernels


@pytest.mark.sweep
def test_the_loss_of_amax_histories_is_announced():
    _, inputs, fused = rewritten("layer", precision=fxfuse.FP8Recipe())
    with pytest.warns(UserWarning, match="no amax histories"):
        assert_same_gradients(through_pickle(fused), fused, inputs)


@pytest.mark.parametrize("dynamic", [False, swept(True)])
def test_a_dynamo_graph(dynamic):
    (module, inputs), captured = cases.CASES["layer" if dynamic else "adapter"](), []

    def backend(gm, examples):
        captured.append(fxfuse.rewrite(gm, examples, **cases.OPTIONS))
        return lambda *given: captured.append(list(given)) or gm(*given)

    torch.compile(module, backend=backend, dynamic=dynamic)(*inputs)
    fused, given = captured
    expected = observe(fused, *given)
    copies = [through_pickle(fused), through_pickle(copy.deepcopy(fused))]
    for each in copies if dynamic else [*copies, cases.through_archive(exported(fused, given)).module()]:
        ran = observe(each, *given)
        assert ran.kernels == expected.kernels != {}
        torch.testing.assert_close(list(ran.output), list(expected.output))


def test_a_damaged_or_newer_or_edited_graph_is_refused():
    _, _, fused = rewritten("indexer", tune=False)
    data = pickle.dumps(fused)
    for old, new, cause in (
        (b"aten.relu", b"aten.silu", "damaged: its nodes do not match their checksum"),
        (b"tune", b"tone", "a newer fxfuse wrote this pickle.*unknown fxfuse option 'tone'"),
        (b"K\x01\x8c\x0f_load_rewritten", b"K\x02\x8c\x0f_load_rewritten", "a newer fxfuse wrote this pickle"),
    ):
        assert old in data
        with pytest.raises(pickle.UnpicklingError, match=cause):
            pickle.loads(data.replace(old, new))
    fused.graph.output_node().args = ([fused.graph.find_nodes(op="placeholder")[0]],)
    fused.recompile()
    with pytest.raises(pickle.PicklingError, match=r"edited after fxfuse\.rewrite"):
        pickle.dumps(fused)


@pytest.mark.sweep
def test_a_graph_that_no_longer_fits_its_examples_still_opens():
    module, inputs, fused = rewritten("adapter")
    with pytest.warns(fxfuse.UnfusedWarning, match="could not fuse this graph again"):
        loaded = through_pickle(fused.double())
    assert kernels_if_same(loaded, module.double(), [inputs[0].double()]) == {}
