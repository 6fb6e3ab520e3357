"""What version 0.1.0 wrote and imported still works, and a new pickle names no private path."""

import importlib
import io
import pickle
import pickletools

import pytest
import torch

import fxfuse
from fxfuse import compat
from testbed.models import build as build_reference
from tests.cli import running
from tests.released import write_pickles as released
from tests.support import STRICT, observe

pytestmark = pytest.mark.oldest


def opened(name):
    return torch.load(released.FOLDER / f"{name}.pt", weights_only=False)


def paths_in(model):
    """Of the functions and classes of fxfuse that the model's pickle names."""
    names = (argument for op, argument, _ in pickletools.genops(pickle.dumps(model, 2)) if op.name == "GLOBAL")
    return {name for name in names if name.startswith("fxfuse")}


def saved_again(model):
    assert paths_in(model) == {"fxfuse.compat stored"}
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("name", released.CASES)
def test_an_old_pickle_runs_fused_and_is_saved_again_in_the_new_format(name):
    fresh = released.optimized(name)
    expected = observe(fresh, *released.inputs())
    assert expected.kernels.keys() >= {"matmul", "attention"}
    for model in (old := opened(name), saved_again(old), saved_again(fresh)):
        ran = observe(model, *released.inputs())
        assert torch.equal(ran.output, expected.output)
        assert ran.kernels == expected.kernels
        assert vars(model)["_fxfuse"].options == vars(fresh)["_fxfuse"].options


@pytest.mark.parametrize("again", [False, True])
def test_freed_weights_of_a_pickle_are_saved_converted_and_restored(again):
    model = saved_again(opened("freed")) if again else opened("freed")
    assert type(model.layer.q.weight).__name__ == "Quantised"
    assert isinstance(model.layer.q.weight, torch.nn.Parameter)
    with pytest.warns(UserWarning, match="saving gives back their quantised values"):
        state = model.state_dict()
    torch.testing.assert_close(state, released.build().state_dict(), atol=2e-3, rtol=0)
    assert model.bfloat16().layer.q.weight.dtype == torch.bfloat16
    with pytest.warns(UserWarning, match="restoring them"):
        assert paths_in(fxfuse.restore(model)) == set()


@pytest.mark.filterwarnings("error:pack_weights moves")
def test_packed_weights_of_an_old_pickle_come_apart_again():
    def storages():
        return len({linear.weight.untyped_storage() for linear in (model.layer.q, model.layer.k, model.layer.v)})

    model = opened("packed")
    assert storages() == 1
    fxfuse.restore(model)
    assert storages() == 3


def test_a_model_that_generates_names_only_the_stable_function():
    model = saved_again(fxfuse.optimize(build_reference("llama"), **STRICT))
    assert type(model.generate).__name__ == "OptimizedGenerate"


def test_a_new_process_opens_an_old_pickle():
    code = "import sys, torch; m = torch.load(sys.argv[1], weights_only=False); print(type(m.forward).__name__)"
    finished = running.python("-c", code, released.FOLDER / "freed.pt")
    assert (finished.returncode, finished.stdout) == (0, "OptimizedForward\n"), finished.stderr


def test_every_stored_name_resolves_and_a_newer_pickle_is_refused():
    for name in (name for names in compat._DEFINED_IN.values() for name in names):
        assert pickle.loads(pickle.dumps(found := compat.stored(1, name))) is found
    for version, name in ((2, "Options"), (1, "Unknown")):
        with pytest.raises(pickle.UnpicklingError, match="a newer fxfuse wrote this pickle"):
            compat.stored(version, name)


def test_the_modules_that_the_old_examples_import():
    compare, launches, time_interleaved = (
        getattr(importlib.import_module(f"fxfuse.{module}"), name)
        for module, name in (("accuracy", "compare"), ("runtime.schedules", "launches"), ("timing", "time_interleaved"))
    )
    model, inputs = opened("plain"), released.inputs()
    with torch.no_grad(), launches() as seen:
        assert [each.passed for each in compare(model(*inputs), released.build()(*inputs))] == [True]
    assert {launch.spec.skeleton for launch in seen} == {"matmul", "attention"}
    assert time_interleaved({"sum": inputs[0].sum}, torch.device("cpu"), rounds=2)["sum"].median_ms > 0
    assert importlib.import_module("fxfuse.remarks").UnfusedWarning is fxfuse.UnfusedWarning
