"""Compiles a model's graphs without running a kernel."""

from __future__ import annotations

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxfuse import private
from fxfuse.frontend import abilities
from fxfuse.frontend.breaks import BreakRecorder, own_weights, uncaptured
from fxfuse.frontend.compile_log import CompileLog
from fxfuse.frontend.compiler import options_for
from fxfuse.frontend.dispatch import new_entry
from fxfuse.frontend.optimized import OptimizedForward
from fxfuse.options import Options
from fxfuse.passes.capture import rewrite_graph
from fxfuse.passes.history import History
from fxfuse.private import dynamo, frames
from fxfuse.reports.remarks import Remark
from fxfuse.reports.text import counted, summary
from fxfuse.runtime.accuracy import tensors_in


class Analysis(CompileLog):
    """The result of `analyse`: the log of one traced call, with each graph's history and number of runs."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model, quiet=True)
        self.histories: list[History] = []
        self.runs: Counter[int] = Counter()  # by graph number


class _Finished(BaseException):
    """Aborts the model's call once it is traced. It is no `Exception`, so that the model cannot catch it."""


def analyse(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    *,
    dynamic: bool = True,
    keeps_history: bool = False,
    runner: Callable[[History], Callable[..., Any]] | None = None,
) -> Analysis:
    """Traces one call of `model` and runs the passes on its graphs. The model, inputs and random state are unchanged.

    A model that traces as one graph is not run at all. After a graph break Python needs values, so the pieces run on
    PyTorch's ops. A model on the meta device has none, so its report ends at the first break that needs one. If
    `runner` is given, each graph that the passes saw is run as `runner(history)`.
    """
    model, args, kwargs, mode = copies_for_tracing(model, args, kwargs)
    found, entry = Analysis(model), new_entry()
    keeps_history |= runner is not None
    named = [*tensors_in(args, "input"), *tensors_in(kwargs), *model.named_buffers(), *model.named_parameters()]
    names = {id(tensor): name for name, tensor in named}
    captured: set[int] = set()
    breaks = BreakRecorder()

    def record(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        own, remarks = options_for(gm, options, entry.__code__)
        _, outcome = rewrite_graph(gm, example_inputs, own, found.weights, guarded=True, keeps_history=keeps_history)
        found.add_graph(outcome.remarks + remarks, outcome.uses)
        graph = gm.forward
        if (history := outcome.history) is not None:
            ours, theirs = (each.find_nodes(op="placeholder") for each in (history.graphs["capture"], gm.graph))
            for node, original, example in zip(ours, theirs, example_inputs, strict=True):
                history.inputs[node.name] = names.get(id(example)) or original.name.removeprefix("l_").strip("_")
            found.histories.append(history)
            graph = runner(history) if runner else graph
        if runner is None and dynamo.is_whole_frame(gm, entry.__code__):
            captured.update(map(id, example_inputs))
            return _finish

        number = found.graphs

        def run(*inputs: Any) -> Any:
            found.runs[number] += 1
            captured.update(map(id, inputs))
            return graph(*inputs)

        return run

    forward = vars(model).get("forward")
    replaced = forward.replaced if isinstance(forward, OptimizedForward) else forward
    settings = {"dynamic": dynamic, "copies_layers": abilities.starts_quickly()}
    gpus = {p.device for p in model.parameters() if p.is_cuda and mode is None}
    try:
        with (
            breaks.recording(),
            torch.no_grad(),
            torch.random.fork_rng(gpus),
            mode or contextlib.nullcontext(),
        ):
            frames.run_once(record, entry, model, replaced, tuple(args), dict(kwargs), **settings)
        if breaks.places:
            captured |= _read_through_parts(model, captured)
            found.note(uncaptured({path: own_weights(module) for path, module in model.named_modules()}, captured))
    except _Finished:
        found.note(_untraced(model, captured | _read_through_parts(model, captured)))
    except Exception as error:
        if mode is None or not (found.graphs or breaks.places):
            raise
        reason = f"the report ends at a graph break that cannot be passed without weights ({summary(error)})"
        found.note([Remark("declined", "graph", "", "", reason)])
    breaks.write_to(found)
    return found


def _finish(*_: Any) -> None:
    raise _Finished


def _read_through_parts(model: torch.nn.Module, captured: set[int]) -> set[int]:
    """Returns the weights whose codes a graph reads, which a quantised weight or its module holds as attributes."""
    found = set()
    for module in model.modules():
        for weight in (each for each in module.parameters(recurse=False) if id(each) not in captured):
            own = [] if weight.is_floating_point() else [v for k, v in vars(module).items() if not k.startswith("_")]
            own += [v for k, v in vars(weight).items() if k != "fake_mode"]  # which leads to all other tensors
            if any(id(part) in captured for _, part in tensors_in(own)):
                found.add(id(weight))
    return found


def _untraced(module: torch.nn.Module, captured: set[int], path: str = "") -> Iterator[Remark]:
    """Yields a remark on each outermost module whose weights no graph reads, such as a vision tower with no image."""
    if (weights := list(module.parameters())) and captured.isdisjoint(map(id, weights)):
        size = counted(sum(weight.numel() for weight in weights), "parameter")
        yield Remark("declined", "untraced", path, "", f"the inputs do not reach its {size}, so it was not traced")
    else:
        for name, child in module.named_children():
            yield from _untraced(child, captured, f"{path}.{name}".removeprefix("."))


def copies_for_tracing(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], *, fake: bool = False
) -> tuple[Any, Any, Any, Any]:
    """Returns copies of `model`, `args` and `kwargs` that share the parameters, and their fake mode or None.

    If `fake` is set, or any tensor is a meta or fake one, all tensors in the copies are fake.
    """
    given = [leaf for leaf in private.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    held = [tensor for _, tensor in tensors_in((args, kwargs))]  # such as those inside a KV cache
    attributes = private.tree_leaves([vars(module) for module in model.modules()])
    # Such a parameter may keep its scales in objects of its own, or of its module.
    special = [(m, p) for m in model.modules() for p in m.parameters(recurse=False) if _has_attributes(p)]
    beside = [tensor for _, tensor in tensors_in([list(map(vars, pair)) for pair in special])]
    unregistered = [leaf for leaf in attributes if isinstance(leaf, torch.Tensor) and (fake or _has_no_values(leaf))]
    tensors = {id(t): t for t in (*model.parameters(), *model.buffers(), *unregistered, *given, *held)}.values()
    memo: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    if not (fake or any(map(_has_no_values, tensors))):
        memo.update((id(tensor), tensor.detach().clone()) for tensor in given)
        return (*copy.deepcopy((model, args, kwargs), memo), None)
    with (mode := private.new_fake_mode()):
        memo.update((id(tensor), _fake(tensor, keeps_class=not fake)) for tensor in (*tensors, *beside))
    copies = copy.deepcopy((model, args, kwargs), memo)
    for _, parameter in special:
        vars(memo[id(parameter)]).update(copy.deepcopy(vars(parameter), memo))
    return (*copies, mode)


def _fake(tensor: Any, *, keeps_class: bool) -> torch.Tensor:
    """With `keeps_class`, a subclass that wraps other tensors, as quantised weights do, wraps fake ones."""
    if keeps_class and hasattr(tensor, "__tensor_unflatten__"):
        names, context = tensor.__tensor_flatten__()
        inner = {name: _fake(getattr(tensor, name), keeps_class=True) for name in names}
        empty = type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
    else:
        empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return torch.nn.Parameter(empty, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else empty


def _has_attributes(parameter: torch.Tensor) -> bool:
    return type(parameter) is not torch.nn.Parameter and issubclass(type(parameter), torch.nn.Parameter)


def _has_no_values(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, private.FakeTensor)
