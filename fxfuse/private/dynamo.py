"""What a backend asks of Dynamo and Inductor: facts about the current graph, extra guards, and compilation."""

from __future__ import annotations

import contextlib
import pickle
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxfuse.private import backward, enable_python_dispatcher, no_saved_tensor_hooks, subclasses, tree_leaves
from fxfuse.private.names import find

# Takes a tensor, sizes, strides and an offset from the tensor's own. It is several times as fast as `as_strided`.
reinterpret = find("torch._C._dynamo.guards._reinterpret_tensor")
UNTUNED = {"triton.autotune_pointwise": False}  # the setting with which Inductor times none of its pointwise kernels


def is_from_dynamo(gm: GraphModule) -> bool:
    return any(
        "grapharg" in node.meta or hasattr(node, "_dynamo_source") for node in gm.graph.find_nodes(op="placeholder")
    ) and all("example_value" in node.meta for node in gm.graph.find_nodes(op="placeholder"))


def is_whole_frame(gm: GraphModule, code: types.CodeType | None) -> bool:
    """Returns whether `gm` covers the whole function with this `code`. Call it only from a Dynamo backend.

    Without `code`, that is known only under `fullgraph=True`.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    frame = InstructionTranslator.current_tx()
    return (frame.one_graph if code is None else frame.f_code is code) and not ends_at_break(gm)


def ends_at_break(gm: GraphModule) -> bool:
    """Returns whether the function that `gm` was traced from goes on after it. A piece of such a graph may."""
    return bool(getattr(getattr(gm, "compile_subgraph_reason", None), "graph_break", True))


@contextlib.contextmanager
def graph_breaks() -> Iterator[list[tuple[str, Sequence[Any]]]]:
    """Yields a list that, after the block, holds the reason and the user's stack for each graph break inside it."""
    found: list[tuple[str, Sequence[Any]]] = []
    recorded = torch._dynamo.utils.graph_break_reasons
    start = len(recorded)
    try:
        yield found
    finally:
        found.extend((each.reason, each.user_stack) for each in recorded[start:])


def needs_gradients(gm: GraphModule) -> bool:
    enables = any(node.target is torch._C._set_grad_enabled and node.args[0] for node in gm.graph.nodes)
    values = tree_leaves([node.meta.get("example_value") for node in gm.graph.nodes if node.op != "placeholder"])
    return (torch.is_grad_enabled() or enables) and any(isinstance(v, Tensor) and v.requires_grad for v in values)


def trains_dtensors(gm: GraphModule) -> bool:
    """Returns whether `gm` needs gradients and uses DTensors. With dynamic sizes, AOTAutograd fails on such a graph."""
    return any(map(subclasses.is_dtensor, subclasses.example_values(gm))) and needs_gradients(gm)


def inductor_settings(mode: str | None) -> dict[str, Any]:
    return dict(torch._inductor.list_mode_options(mode or "default"))


def inductor(gm: GraphModule, example_inputs: Sequence[Any], settings: Mapping[str, Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    compiled: Any = compile_fx(
        gm, list(example_inputs), inner_compile=backward.compile_graph, config_patches=dict(settings)
    )
    return compiled


class InductorCode:
    """A graph that Inductor has compiled, which can be pickled with its kernels if `storable` was on."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        if (serialize := getattr(self.function, "serialize", None)) is None:
            raise pickle.PicklingError("AOTAutograd cannot store this graph")
        with storable():
            return _load_inductor_code, (serialize(),)


def storable() -> Any:
    return torch._functorch.config.patch(bundled_autograd_cache=True)


def _load_inductor_code(entry: Any) -> InductorCode:
    from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry

    with torch._inductor.config.patch(compile_threads=1):  # its kernels are compiled already
        return InductorCode(deserialize_bundled_cache_entry(entry))


def needs_whole_graph(settings: Mapping[str, Any]) -> bool:
    """Returns whether Inductor replays or freezes its graphs, for which it must know each weight."""
    config = torch._inductor.config
    return bool(settings.get("triton.cudagraphs", config.triton.cudagraphs) or config.freezing)


def run_on_fakes(gm: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Returns the values of the graph's inputs and calls, in order. Call it only from a Dynamo backend."""
    interpreter = torch.fx.Interpreter(gm, garbage_collect_values=False)
    with torch._guards.TracingContext.get().fake_mode, enable_python_dispatcher(), no_saved_tensor_hooks():  # type: ignore[union-attr]
        interpreter.run(*inputs)
    wanted = (n for n in gm.graph.nodes if n.op not in ("get_attr", "output") and n.target is not bypass_autograd_cache)
    return [interpreter.env[node] for node in wanted]


def simplified(size: Any) -> Any:
    """Returns a size in the symbols that guards have left. Inductor defines only those that its inputs spell."""
    if not isinstance(size, torch.SymInt):
        return size
    node: Any = size.node
    return node.shape_env.create_symintnode(node.expr, hint=node.hint)


def as_python(expr: Any, names: Mapping[Any, str]) -> str:
    """Returns the source of a formula of sizes, with these `names` for its symbols."""
    from torch.utils._sympy.printers import PythonPrinter

    class Printer(PythonPrinter):
        def _print_Symbol(self, symbol: Any) -> str:
            return names[symbol]

    return f"({Printer().doprint(expr)})"


@torch.fx.has_side_effect
def bypass_autograd_cache() -> None:
    """Does nothing, but keeps a graph that calls it out of AOTAutograd's cache. Inductor's cache still serves it."""


def is_dynamo_signal(error: BaseException) -> bool:
    """Returns whether `error` is one that Dynamo uses for control flow, and so must not be caught."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis | torch._dynamo.exc.SkipFrame)


def is_under_fsdp(placeholder: Node) -> bool:
    """Returns whether FSDP manages this input, and so frees and refills its storage around each call."""
    source = getattr(placeholder, "_dynamo_source", None)
    return source is not None and bool(source.guard_source.is_fsdp_module())


def mark_added_input(placeholder: Node) -> None:
    """Marks an input that we added to a Dynamo graph. A parameter is marked static, so CUDA graphs do not copy it."""
    placeholder._dynamo_source = None  # type: ignore[attr-defined]
    if placeholder.meta["is_parameter"]:
        placeholder.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}


def guard_identity(placeholder: Node) -> None:
    """Adds a guard on the identity of this input tensor. Call it only from a Dynamo backend."""
    from torch._dynamo.guards import GuardBuilder, install_guard

    install_guard(placeholder._dynamo_source.make_guard(GuardBuilder.ID_MATCH))  # type: ignore[attr-defined]


def add_skipped_guards(gm: GraphModule, example_inputs: Sequence[Any]) -> None:
    """Adds the guards that `torch.compile` skips: on new hooks, and in torch 2.11 on a parameter's new dtype."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    if (context := torch._guards.TracingContext.try_get()) is None:
        return
    for guard in list(context.guards_context.dynamo_guards):
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    for node, given in zip(gm.graph.find_nodes(op="placeholder"), example_inputs, strict=True):
        source = getattr(node, "_dynamo_source", None)
        if source is not None and isinstance(given, torch.nn.Parameter) and torch.__version__ < "2.14":
            # Dynamo skips a tensor's guard while its dict is unchanged, unless one of its attributes has a guard too.
            install_guard(AttrSource(source, "requires_grad").make_guard(GuardBuilder.CONSTANT_MATCH))


def is_compiled_wrapper(model: torch.nn.Module) -> bool:
    return isinstance(model, find("torch._dynamo.OptimizedModule"))
