"""A release of torch or Triton that has moved a private name."""

import contextlib
import importlib
import pickle
import re
import sys
import warnings
from types import ModuleType
from unittest import mock

import pytest
import torch

import fxfuse
from fxfuse.backend import backend
from tests.cli import running
from tests.precision.support import Stack
from tests.support import STRICT, assert_same, observe

X = torch.linspace(-1, 1, 96).view(3, 32)
WANTS_ALL = {"kernels": "triton", "compiler": "inductor", "precision": "int8"}


@pytest.fixture
def abilities():
    return importlib.import_module("fxfuse.frontend.abilities")


@contextlib.contextmanager
def moved(name):
    """Builtin classes and lazy modules cannot lose an attribute, so the lookup fails in their place."""
    from fxfuse.frontend import abilities
    from fxfuse.private import names

    def steps(wanted, stock=names._steps):
        if f"{wanted}.".startswith(f"{name}."):
            raise AttributeError(name)
        return stock(wanted)

    owner, _, attribute = name.rpartition(".")
    holder, found = sys.modules.get(owner), names.find(name)
    with contextlib.ExitStack() as stack:
        if type(holder) is ModuleType and attribute in vars(holder) and not hasattr(holder, "__getattr__"):
            stack.callback(setattr, holder, attribute, found)
            delattr(holder, attribute)
            if sys.modules.get(name) is found:
                stack.callback(sys.modules.__setitem__, name, found)
                sys.modules[name] = None
        else:
            stack.enter_context(mock.patch.object(names, "_steps", steps))
        stack.enter_context(mock.patch.object(abilities, "_warned", set()))
        stack.callback(abilities.why_not.cache_clear)
        abilities.why_not.cache_clear()
        yield


def private_names(abilities):
    from fxfuse.private import names

    pairs = [(file, name) for file in abilities.FILES for name in names.used_in(file)]
    return [(file, name) for file, name in pairs if re.search(r"\._[a-zA-Z]|experimental|triton.runtime\.", name)]


@pytest.mark.oldest
def test_this_release_lacks_nothing(abilities):
    every = [each for each in vars(abilities).values() if isinstance(each, abilities.Ability)]
    assert [abilities.why_not(each) for each in every] == [None] * 6


@pytest.mark.oldest
def test_each_name_that_moves_gives_one_warning_that_names_it(abilities):
    from fxfuse.private import names

    # The parents of other names, such as `torch._C`, take too much with them to be deleted from a running torch.
    pairs = private_names(abilities)
    pairs = [(file, name) for file, name in pairs if not any(other.startswith(f"{name}.") for _, other in pairs)]
    assert len(pairs) > 100
    for file, name in pairs:
        model, package = torch.nn.Identity(), sys.modules[name.partition(".")[0]]
        code = compile(file.read_bytes(), file, "exec")
        with moved(name), warnings.catch_warnings(record=True, action="always") as caught:
            if file.stem != "triton_api":  # which is imported only to run a kernel
                exec(code, {"__name__": "builtins"})
            if abilities.ability_of(file, name) is abilities.SHARDING:
                with pytest.raises(names.MissingNameError, match=re.escape(f"has no {name},")):
                    fxfuse.shard(model, None)
                continue
            for _ in range(2):
                fxfuse.optimize(model, **WANTS_ALL)
            reasons = [remark.reason for remark in fxfuse.report(model).remarks]
        assert [str(each.message) for each in caught] == reasons, name
        assert reasons[0].startswith(f"{package.__name__} {package.__version__} has no {name},")


def test_without_a_name_for_fusing_every_entry_point_runs_the_model_as_it_is():
    model = Stack()
    expected, pickled = model(X), pickle.dumps(fxfuse.optimize(Stack()))
    graph = torch.fx.symbolic_trace(model)
    with moved("torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth"):
        with pytest.raises(RuntimeError, match=r"has no torch\._C\._functorch\.pop.*upgrade fxfuse"):
            fxfuse.optimize(model, strict=True)
        with pytest.warns(fxfuse.UnfusedWarning, match="runs it as it is"):
            assert fxfuse.optimize(model) is model
        assert torch.equal(model(X), expected)
        assert fxfuse.explain(model, X) == fxfuse.report(model)
        assert fxfuse.rewrite(graph, [X]) is graph
        assert torch.equal(backend(graph, [X])(X), expected)
        opened = pickle.loads(pickled)
        assert torch.equal(opened(X), Stack.forward(opened, X))
        assert (fxfuse.is_optimized(model), fxfuse.is_optimized(opened)) == (False, False)
        assert "has no torch._C._functorch.pop" in running.fxfuse("inspect", "absent.py:build", code=3).output
    assert fxfuse.is_optimized(pickle.loads(pickle.dumps(opened)))


@pytest.mark.parametrize(
    ("name", "options", "launches", "fallback"),
    [
        ("torch._inductor.lowering.make_fallback", {"compiler": "inductor"}, 4, "compiler='eager'"),
        ("triton.runtime.interpreter._LangPatchScope", {}, 0, "kernels='torch'"),
        ("torch._C._storage_Use_Count", {"precision": "int8", "kernels": "torch"}, 0, "precision=None"),
    ],
)
def test_without_a_name_for_one_ability_the_rest_is_still_fused(name, options, launches, fallback):
    model = Stack(16, 80)  # at sizes of its own, so that its ops are new
    x = torch.randn(3, 16)
    expected = model(x).detach()
    with moved(name):
        with pytest.warns(fxfuse.UnfusedWarning, match=f"has no {name}.*runs with {fallback}$"):
            fxfuse.optimize(model, **STRICT | {"strict": False} | options)
        ran = observe(model, x)
    assert_same(ran.output, expected)
    assert (fxfuse.is_optimized(model), ran.kernels.total()) == (True, launches)
    assert {remark.kind for remark in fxfuse.report(model).remarks} == {"declined", "fused"}


WITHOUT_IMPORTED_NAMES = """
import sys, warnings, torch, torch._dynamo
del torch._C._dynamo.guards.dict_version, torch._dynamo.hooks.Hooks, torch._dynamo.eval_frame.skip_code
del torch._dynamo.types.FrameAction, torch._guards.detect_fake_mode, torch.utils._python_dispatch.TorchDispatchMode
import fxfuse
model, x = torch.nn.Linear(4, 4), torch.ones(4)
expected = model(x)
with warnings.catch_warnings(record=True, action="always") as caught:
    assert torch.equal(fxfuse.optimize(model)(x), expected) and not fxfuse.is_optimized(model)
print(*(each.message for each in caught), sep="\\n")
"""


def test_fxfuse_imports_in_a_process_that_lacks_names():
    finished = running.python("-c", WITHOUT_IMPORTED_NAMES)
    assert finished.returncode == 0, finished.stderr
    (line,) = finished.stdout.splitlines()
    assert line.startswith(f"torch {torch.__version__} has no torch._")
