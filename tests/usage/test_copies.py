"""Saving, copying, wrapping and undoing."""

import copy
import functools
import gc
import inspect
import io
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fxfuse
from testbed.models import build, padded_batch
from tests.support import STRICT, assert_same, observe
from tests.usage.pairs import Pair, mlp, rows, unfused_reasons


def logits(model):
    return model(**padded_batch(model), use_cache=False).logits


def saved(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return file.getvalue()


def reloaded(model):
    return torch.load(io.BytesIO(saved(model)), weights_only=False)


@pytest.mark.oldest
def test_a_transformer_is_saved_as_before_and_freed_when_deleted(tmp_path):
    pair = Pair(build("gpt2", layers=1))
    pair.check(lambda model: model.generate(**padded_batch(model), max_new_tokens=1))
    files = []
    for name, model in (("ours", pair.ours), ("theirs", pair.theirs)):
        model.save_pretrained(tmp_path / name)
        files.append({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()})
    assert "model.safetensors" in files[0]
    assert files[0] == files[1]
    assert saved(pair.ours.state_dict()) == saved(pair.theirs.state_dict())
    for method in (lambda m: m.forward, lambda m: m.transformer.forward, lambda m: m.generate):
        assert inspect.signature(method(pair.ours)) == inspect.signature(method(pair.theirs))
        assert method(pair.ours).__doc__ == method(pair.theirs).__doc__

    held = [*pair.ours.parameters(), pair.ours.generate.caches.idle.cache.layers[0].keys]
    held = [weakref.ref(tensor.untyped_storage()) for tensor in held]
    del pair
    gc.collect()
    assert [each() for each in held] == [None] * len(held)


@pytest.mark.parametrize("clone", [reloaded, pytest.param(copy.deepcopy, marks=pytest.mark.sweep)])
def test_a_copy_of_a_transformer_is_optimised_tied_and_independent(clone):
    pair = Pair(build("gpt2", layers=1))
    first, pair.ours = pair.ours, clone(pair.ours)
    first.lm_head.weight.data.zero_()
    fxfuse.restore(first)
    assert pair.check(logits)["attention"] == 1
    assert pair.ours.lm_head.weight is pair.ours.transformer.wte.weight
    assert fxfuse.report(pair.ours).remarks[0].module == "transformer.h.0.ln_1"
    assert fxfuse.report(pair.ours.transformer) == fxfuse.report(pair.ours)


def test_a_shallow_copy_runs_itself():
    pair = Pair(mlp())
    first = pair.ours
    pair.ours, pair.theirs = pair.change(copy.copy)
    pair.change(lambda model: setattr(model, "_modules", model._modules | {"2": nn.Tanh()}))
    assert pair.check(rows) == {"matmul": 2}
    assert not torch.allclose(observe(rows, first).output, pair.actual)
    assert fxfuse.is_optimized(first) and not fxfuse.is_optimized(fxfuse.restore(pair.ours))


def test_a_replica_of_data_parallel_reads_its_own_weights():
    """As `torch.nn.parallel.replicate` does it, which needs a GPU."""
    pair = Pair(nn.Linear(8, 8))
    with pytest.warns(fxfuse.UnfusedWarning, match="DataParallel"):
        replica = pair.ours._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.eye(8), torch.ones(8)
    assert torch.equal(replica(torch.ones(8)), torch.full((8,), 2.0))
    pair.check(lambda model: model(torch.ones(3, 8)))


def test_optimize_twice_and_restore_leave_no_trace_on_any_submodule():
    pair = Pair(build("gpt2", layers=1))
    fxfuse.optimize(pair.ours, **STRICT, disable="attention")
    assert "attention" not in pair.check(lambda model: model.transformer(**padded_batch(model), use_cache=False))
    fxfuse.restore(pair.ours)
    assert [vars(m).keys() for m in pair.ours.modules()] == [vars(m).keys() for m in pair.theirs.modules()]
    ran = observe(logits, pair.ours)
    assert (torch.equal(ran.output, logits(pair.theirs)), ran.kernels) == (True, {})


def test_someone_else_wraps_forward_afterwards():
    def wrap(model):
        inner = model.forward
        model.forward = functools.wraps(inner)(lambda x: inner(x) + 1)

    pair = Pair(mlp())
    pair.change(wrap)
    assert pair.check(rows) == {"matmul": 2}
    fxfuse.optimize(pair.ours, **STRICT, disable="norm")
    assert pair.check(rows) == {"matmul": 2}
    assert observe(rows, pair.ours).heavy == {"layer_norm": 1}
    ran = observe(rows, fxfuse.restore(pair.ours))
    assert (torch.equal(ran.output, pair.expected), ran.kernels) == (True, {})


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(), mlp()

    def forward(self, x):
        return self.second(self.first(x).cos())


@pytest.mark.oldest
def test_one_submodule_and_then_its_parent():
    pair, x = Pair(Two()), torch.randn(3, 8)
    fxfuse.optimize(fxfuse.restore(pair.ours).second, **STRICT)
    assert pair.check(lambda model: model(x)) == {"matmul": 2}
    assert not fxfuse.is_optimized(pair.ours)

    fxfuse.optimize(pair.ours, **STRICT)
    assert (pair.check(lambda model: model(x)), pair.graphs) == ({"matmul": 4}, 1)
    fxfuse.optimize(pair.ours.second, **STRICT, disable=["mlp", "projection"])
    assert pair.check(lambda model: model(x)) == {"matmul": 2, "row": 1}
    assert not fxfuse.is_optimized(fxfuse.restore(pair.ours).second)


def test_a_list_of_layers_stands_for_its_layers():
    pair = Pair(nn.ModuleList([nn.Linear(8, 8), nn.LayerNorm(8)]))
    assert pair.check(lambda layers: [layer(torch.randn(3, 8)) for layer in layers]) == {"matmul": 1, "row": 1}


def test_torch_compile_around_a_transformer():
    pair = Pair(build("gpt2", layers=1))
    pair.ours = torch.compile(pair.ours, backend="eager")
    assert pair.check(logits)["attention"] == 1


def counted_flops(model, x):
    with FlopCounterMode(display=False) as counter:
        return model(x), torch.tensor(counter.get_total_flops())


def forced_eager(model, x):
    with torch.compiler.set_stance("force_eager"):
        return model(x)


@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda model, x: torch.compile(lambda x: model(x) + 1, backend="eager", fullgraph=True)(x), "fullgraph"),
        (lambda model, x: torch.export.export(model, (x,)).module()(x), "tracer|dispatch mode"),
        (lambda model, x: torch.jit.trace(model, x, check_trace=False)(x), "torch.jit"),
        (lambda model, x: torch.fx.symbolic_trace(nn.Sequential(model))(x), "tracer"),
        (lambda model, x: torch.vmap(model)(x), "function transform"),
        (counted_flops, "dispatch mode"),
        (forced_eager, "force_eager"),
    ],
    ids=["fullgraph", "export", "jit", "fx", "vmap", "flops", "stance"],
)
def test_a_tool_that_must_see_each_op_gets_the_model_as_it_was(use, reason):
    pair, x = Pair(nn.Sequential(nn.Linear(8, 8))), torch.randn(3, 8)
    pair.check(lambda model: model(x))
    with torch.no_grad(), pytest.warns(fxfuse.UnfusedWarning, match=reason):
        assert_same(use(pair.ours, x), use(pair.theirs, x))
    assert len(unfused_reasons(pair.ours)) == 1
    assert (pair.check(lambda model: model(x[:1])), pair.graphs) == ({"matmul": 1}, 2)


def test_functional_call_reads_the_weights_that_it_is_given():
    pair, state, x = Pair(mlp()), mlp().state_dict(), torch.randn(3, 8)
    pair.check(lambda model: model(x))
    pair.check(lambda model: torch.func.functional_call(model, state, x))


SETTINGS_SCRIPT = """
import gc, logging, os, random, sys, warnings
import torch, torch._dynamo.config, torch._inductor.config, torch._functorch.config, torch.fx.experimental._config

def settings():
    configs = (torch._dynamo.config, torch._inductor.config, torch._functorch.config, torch.fx.experimental._config)
    return {
        **{(each.__name__, key): repr(value) for each in configs for key, value in each.get_config_copy().items()},
        **{key: value for key, value in os.environ.items() if key not in CACHE_FOLDERS},
        "precision": (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32, torch.get_default_dtype()),
        "modes": (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()),
        "random": random.getstate(),
        "torch.rand": torch.get_rng_state().tolist(),
        "python": (gc.isenabled(), sys.getrecursionlimit(), logging.root.level, list(logging.root.handlers)),
        "checks": torch.distributions.Distribution._validate_args,
        "module": (torch.nn.Module.__init__, torch.nn.Module.__call__, torch.nn.Module.__setstate__),
    }

def assert_unchanged(*_):
    now = settings()
    assert now == before, [(key, str(now[key])[:99]) for key in now if now[key] != before.get(key)]

class Looks(torch.nn.Module):
    @torch.compiler.disable
    def forward(self, x):
        during.append(torch._dynamo.config.get_config_copy())
        return x

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.looks = torch.nn.Linear(8, 8), Looks()

    def forward(self, x):
        return self.looks(self.linear(x).cumsum(0))

CACHE_FOLDERS = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")  # torch notes its defaults there
model, x, during = Model(), torch.randn(3, 8), []
before, outside = settings(), torch._dynamo.config.get_config_copy()
import fxfuse
from fxfuse.runtime.schedules import launches
assert fxfuse.explain(model, (x,)).remarks
assert_unchanged()
during.clear()
with torch.no_grad(), launches() as launched:
    fxfuse.optimize(model, kernels="triton", compiler=sys.argv[1], strict=True)(x)
assert launched and during == [outside]
assert_unchanged()
"""


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_no_global_setting_changes_not_even_during_a_call(compiler):
    subprocess.run([sys.executable, "-c", SETTINGS_SCRIPT, compiler], check=True)
