"""The interpreter's mends, and the calls that `Gpu` makes."""

import contextlib
import functools
import inspect
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from fxfuse.codegen.kernel import bind
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.codegen.tiles import Tile
from fxfuse.ir.expr import rounded
from fxfuse.private import triton_api
from fxfuse.runtime import devices
from fxfuse.runtime.devices import Gpu, Interpreter, device_for
from fxfuse.runtime.offline import TARGETS
from tests.codegen import specs

pytestmark = pytest.mark.oldest

F32, BF16 = torch.float32, torch.bfloat16


def attention_call():
    return bind(specs.attention(BF16), [torch.randn(1, 1, 200, 128, dtype=BF16)] * 3)


def triton_state():
    owners = [tl, tl.core, tl.math, tl.standard, tl.tensor, tl.dtype, triton.JITFunction]
    owners += [interpreter, interpreter.InterpreterBuilder]
    # Python itself adds `__annotations__` to whatever `inspect` reads.
    places = [(owner, name) for owner in owners for name in dir(owner) if name != "__annotations__"]
    return {place: inspect.getattr_static(*place, None) for place in places}


def refuse(addresses):
    raise ValueError("refused")


@pytest.mark.parametrize("watcher", [None, refuse])
def test_the_interpreter_leaves_triton_as_it_was(watcher):
    call, before = attention_call(), triton_state()
    with pytest.raises(Exception, match="refused") if watcher else contextlib.nullcontext():
        Interpreter().launch(call.source, call, Tile(256, 256, 128), watcher)
    after = triton_state()
    assert [key for key in before if after.get(key) is not before[key]] == []
    # Triton itself copies the interpreter's globals into the module of a function that it interprets, under new names.
    assert {owner for owner, _ in after.keys() - before.keys()} <= {tl.standard, tl.core}


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_the_interpreter_rounds_to_nearest_and_ties_to_even(dtype):
    step = torch.finfo(dtype).eps
    x = 1 + step * torch.tensor([0.25, 0.5, 0.75, 1.5, 2.5])
    spec = RowSpec((Operand(F32),), (Output(specs.V0, dtype), Output(rounded(specs.V0, dtype), F32)))
    call = bind(spec, [torch.stack([x, -x])])
    Interpreter().launch(call.source, call, Tile(2, 8))
    for output in call.outputs:
        assert ((output.float().abs() - 1) / step).tolist() == [[0, 0, 1, 2, 2]] * 2


def test_a_device_with_no_kernels_is_refused():
    with pytest.raises(ValueError, match="cuda and cpu tensors, not on mps"):
        device_for(torch.device("mps"))


class TestGpu:
    @pytest.fixture
    def second_gpu(self, monkeypatch):
        """With a list that holds the device while it is the current one."""
        current = []

        @contextlib.contextmanager
        def select(device):
            current.append(device)
            yield
            current.pop()

        monkeypatch.setattr(torch.cuda, "device", select)
        return device_for(torch.device("cuda", 1)), current

    @pytest.mark.parametrize("field", ["shared_memory_per_block_optin", "shared_memory_per_block"])
    def test_tiles_fit_the_shared_memory(self, monkeypatch, field):
        sizes = {"shared_memory_per_block": 49_152, field: TARGETS["sm_89"].shared_bytes}
        properties = SimpleNamespace(major=8, minor=9, multi_processor_count=142, **sizes)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        call = attention_call()
        small, large = (call.kernel.gpu_tiles(call.sizes, TARGETS[target]) for target in ("sm_89", "sm_90"))
        assert Gpu(torch.device("cuda", 0)).tiles(call.spec, call.sizes) == small != large

    @pytest.mark.parametrize(
        ("registers", "spills", "limits"), [(128, 0, [None]), (128, 2, [None, 255]), (255, 2, [None])], ids=str
    )
    def test_a_launch_goes_to_the_tensors_device_with_a_register_limit_only_against_spills(
        self, second_gpu, monkeypatch, registers, spills, limits
    ):
        (gpu, current), call, seen = second_gpu, attention_call(), []
        kernel = devices.load(call.source)
        compiled = SimpleNamespace(function=None, packed_metadata=None, n_regs=registers, n_spills=spills)
        compiled.run = functools.partial(lambda *args: seen.append((args, *current)))
        monkeypatch.setitem(vars(gpu), "hardware", TARGETS["sm_90"])
        monkeypatch.setattr(kernel, "warmup", lambda *, grid, **keywords: seen.append((keywords, *current)) or compiled)
        monkeypatch.setattr(triton_api, "current_stream", lambda index: f"the stream of GPU {index}")
        gpu.launch(call.source, call, Tile(64, 32, 128, 3, 8))
        (keywords, compiled_on), *_, (args, launched_on) = seen
        assert [each.get("maxnreg") for each, _ in seen[:-1]] == limits
        assert (args[:4], compiled_on, launched_on) == ((4, 1, 1, "the stream of GPU 1"), gpu.device, gpu.device)
        options = {name: value for name, value in keywords.items() if name not in kernel.arg_names}
        assert options == {"num_stages": 3, "num_warps": 8, "enable_fp_fusion": True}
        assert keywords.keys() >= set(kernel.arg_names)

    @pytest.mark.parametrize("capturing", [False, True])
    def test_it_cannot_time_during_a_capture(self, second_gpu, monkeypatch, capturing):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
        assert second_gpu[0].can_time() is not capturing

    def test_gpus_of_one_kind_have_one_identity(self, monkeypatch):
        def properties(device):
            return SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=(132, 132, 60)[device.index])

        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        first, second, sliced = (Gpu(torch.device("cuda", index)).identity() for index in range(3))
        assert first == second == "H100, capability 9.0, 132 multiprocessors" != sliced
