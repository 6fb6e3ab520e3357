"""Gives values to torch's launches, which cuda.cpp only counts: the same op runs on the CPU, in the same memory."""

import contextlib
import functools
import threading
import warnings

import torch

from tests.simgpu import BARE, DRY, cuda_only
from tests.simgpu.streams import enqueue

_NO_VALUES = {
    *("empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "_reshape_alias"),
    *("_efficientzerotensor", "_fused_sdp_choice", "_assert_async"),
}
_CPU = torch.device("cpu")
_library = torch.library.Library("aten", "IMPL")
_thread = threading.local()


def install():
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    if BARE:
        return
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for qualified in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"]:
            namespace, _, name = qualified.partition("::")
            packet, _, overload = name.partition(".")
            if namespace == "aten" and packet not in _NO_VALUES and hasattr(torch.ops.aten, packet):
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                if not op.is_view:
                    kernel = torch._disable_dynamo(functools.partial(Kernel.run, Kernel(name, op)))
                    _library.impl(op, kernel, "CUDA", with_keyset=True, allow_override=True)


class Place:
    """Where a tensor lies. Like a CUDA graph, it does not keep that memory alive."""

    def __init__(self, tensor):
        address = torch._C._data_address(tensor)  # `data_ptr` would end a storage's copy-on-write state
        self.memory, self.dtype = (address, _CPU, tensor.untyped_storage().nbytes()), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def on_cpu(self):
        storage = torch._C._construct_storage_from_data_pointer(*self.memory)
        return torch.empty(0, dtype=self.dtype, device=_CPU).set_(storage, *self.layout)


class Kernel:
    """Runs an op's real CUDA kernel for its checks, allocations and launches, and then queues the CPU's for values."""

    def __init__(self, name, op):
        self.name, self.op = name, op
        self.on_cuda, self.on_cpu = torch.library.get_kernel(op, "CUDA"), cuda_only.ON_CPU.get(name, op)
        self.in_place = op._schema.is_mutable and not any(argument.is_out for argument in op._schema.arguments)
        self.takes_tensor = [isinstance(argument.type, torch.TensorType) for argument in op._schema.arguments]
        self.takes_numbers = torch._C._should_allow_numbers_as_tensors(name.partition(".")[0])
        self.tags = set(op.tags)

    def run(self, keys, *args, **kwargs):
        if self.name == "pow.Scalar":  # which would wrap its base in a CUDA tensor that cannot reach Python
            return args[1].new_full((), args[0], dtype=torch.result_type(*args)) ** args[1]
        boxed = self._boxed(args, kwargs)
        args = args if self.takes_numbers else boxed  # a number keeps its digits beside a half-precision tensor
        if getattr(_thread, "in_kernel", False):
            return self.on_cuda.call_boxed(keys, *boxed, **kwargs)
        # torch compiles the kernel of `prod` at run time, which the stand-in for the driver cannot load.
        if self._host_needs_values(args) or self.name in ("prod", "prod.dim_int"):
            return self._run_now(args, kwargs)

        given, seed = _placed((args, kwargs)), self._seed(kwargs)
        _thread.in_kernel = True
        try:
            result = self.on_cuda.call_boxed(keys, *boxed, **kwargs)
        finally:
            _thread.in_kernel = False
        outputs = [] if self.in_place else _placed(_tensors(result))
        given = given if self.in_place else _placed((args, kwargs))  # an `out` may have been resized

        def compute():
            positional, keywords = _on_cpu(given)
            with _seeded(seed):
                values = self.on_cpu(*positional, **keywords)
            for output, value in zip(_on_cpu(outputs), _tensors(values), strict=False):
                output.copy_(value)

        if not (DRY and any(tensor.is_floating_point() for tensor in _tensors((args, kwargs, result)))):
            enqueue(compute)
        elif integers := [o for o in outputs if isinstance(o, Place) and not o.dtype.is_floating_point]:
            enqueue(lambda: [output.on_cpu().zero_() for output in integers])  # so that they are valid indices
        return result

    def _boxed(self, args, kwargs):
        """Python sees a number where the dispatcher had wrapped one in a tensor."""
        return [
            torch.tensor(x, dtype=torch.result_type(_tensors((args, kwargs))[0], x), device=_CPU)
            if is_tensor and isinstance(x, int | float)
            else x
            for is_tensor, x in zip(self.takes_tensor, args, strict=False)
        ]

    def _host_needs_values(self, args):
        if self.name.startswith(("index.", "_index_put")):
            return any(index is not None and index.dtype == torch.bool for index in args[1])
        return not self.tags.isdisjoint({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})

    def _run_now(self, args, kwargs):
        torch.cuda.current_stream().synchronize()
        if DRY and self.name == "_local_scalar_dense" and args[0].is_floating_point():
            return 0.0
        positional, keywords = _on_cpu(_placed((args, kwargs)))
        result = self.on_cpu(*positional, **keywords)
        return args[0] if self.in_place else _map(lambda x: x.cuda() if torch.is_tensor(x) else x, result)

    def _seed(self, kwargs):
        """Random values follow the CUDA generator's state, except in a capture, where it cannot be read."""
        if torch.Tag.nondeterministic_seeded not in self.tags or torch.cuda.is_current_stream_capturing():
            return None
        generator = kwargs.get("generator") or torch.cuda.default_generators[0]
        return hash((generator.initial_seed(), generator.get_offset()))


@contextlib.contextmanager
def _seeded(seed):
    if seed is None:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _map(function, tree):
    """Not torch's pytree, whose reference cycles would keep tensors alive in a graph's pool."""
    if isinstance(tree, dict):
        return {key: _map(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(_map(function, item) for item in tree)
    return function(tree)


def _leaves(tree):
    leaves = []
    _map(leaves.append, tree)
    return leaves


def _tensors(tree):
    return [leaf for leaf in _leaves(tree) if torch.is_tensor(leaf)]


def _placed(tree):
    return _map(lambda x: Place(x) if torch.is_tensor(x) and x.is_cuda else x, tree)


def _on_cpu(tree):
    moves = {Place: Place.on_cpu, torch.device: lambda _: _CPU, torch.Generator: lambda _: None}
    return _map(lambda x: moves[type(x)](x) if type(x) in moves else x, tree)
