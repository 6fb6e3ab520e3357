"""Makes a graph input of each float that a module keeps in a dict and multiplies a tensor by, such as a LoRA scale.

Programs change those between calls. As a literal, each new value would compile the model again. Any other use of the
float, such as a comparison, still guards on its value.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxfuse.private import sources, untraced
from fxfuse.private.layer_traces import Constant, Lazy, TensorVariable
from fxfuse.private.names import find

_Builtin: Any = find("torch._dynamo.variables.builtin.BuiltinVariable")
_GraphArg = find("torch._dynamo.variables.builder.GraphArg")
_wrap_result = find("torch._dynamo.variables.builder.handle_traced_output")
_GuardBuilder: Any = find("torch._dynamo.guards.GuardBuilder")
_ItemSource: Any = find("torch._dynamo.source.DictGetItemSource")
_ROUNDED = (torch.float32, torch.float16, torch.bfloat16)  # torch rounds a factor of these to fp32


@contextlib.contextmanager
def as_inputs() -> Iterator[None]:
    """Patches Dynamo. Hold its lock."""
    stock = _Builtin.call_function

    def call_function(builtin: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if builtin.fn is operator.mul and len(args) == 2 and tx.output.is_root_tracer():
            for order in (1, -1):
                tensor, number = args[::order]
                if type(tensor := tensor.unwrap()) is TensorVariable and _is_factor(tx, number, tensor):
                    # torch would round a tensor factor to half precision first, which it does not do to a float.
                    wide = tensor if tensor.dtype == torch.float32 else tensor.call_method(tx, "float", [], {})
                    product = stock(builtin, tx, [wide, input_for(tx, number.source, tensor.device)], kwargs)
                    return product if wide is tensor else product.call_method(tx, "to", [Constant(tensor.dtype)], {})
        return stock(builtin, tx, args, kwargs)

    with mock.patch.object(_Builtin, "call_function", call_function):
        yield


def _is_factor(tx: Any, number: Any, tensor: Any) -> bool:
    if not issubclass(type(number), Lazy) or number.is_realized() or type(number.source) is not _ItemSource:
        return False
    if type(number.original_value()) is not float or tensor.dtype not in _ROUNDED or not tensor.ndim:
        return False
    owner = getattr(sources.bare(number.source.base), "base", None)
    scope = sources.Scope(tx.output.local_scope, tx.output.global_scope)
    return owner is not None and tensor.device.type in ("cpu", "cuda") and isinstance(scope[owner], torch.nn.Module)


def known(output: Any) -> dict[str, Any]:
    """Returns the variable of each factor of this trace, by the name of its source."""
    return vars(output).setdefault("fxfuse_factors", {})


def input_for(tx: Any, source: Any, device: torch.device) -> Any:
    """Returns a scalar tensor that stands for the float. At run time the graph is passed the float itself."""
    output = tx.output
    if source.name not in known(output) or known(output)[source.name].device != device:
        with untraced():
            example = torch.nn.Parameter(torch.ones((), dtype=torch.float32, device=device), requires_grad=False)
        fake = tx.fake_mode.from_tensor(example, static_shapes=True)
        proxy = output.root_tracer.create_graph_input(f"factor_{len(known(output))}", Tensor, fake, source=source)
        proxy.node.meta["grapharg"] = _GraphArg(source, example, False, fake, True, example)
        proxy.node.meta["is_factor"] = True
        output.guards.add(source.make_guard(_GuardBuilder.TYPE_MATCH))
        known(output)[source.name] = _wrap_result(fake, tx, proxy, {}, None, TensorVariable)
    return known(output)[source.name]


def places_in(gm: GraphModule) -> dict[int, torch.device]:
    nodes = enumerate(gm.graph.find_nodes(op="placeholder"))
    return {place: node.meta["example_value"].device for place, node in nodes if node.meta.get("is_factor")}


def with_tensors(graph: Callable[..., Any], places: dict[int, torch.device]) -> Callable[..., Any]:
    """Wraps a compiled graph, to pass it a tensor for each of these floats."""

    def run(*args: Any) -> Any:
        given = list(args)
        for place, device in places.items():
            given[place] = _tensor(args[place].hex(), device)
        return graph(*given)

    return run if places else graph


@functools.lru_cache(4096)  # so that a value keeps its address, by which a CUDA graph reads it
def _tensor(number: str, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(float.fromhex(number), dtype=torch.float32, device=device)
