"""Compiles a model's graphs without running a kernel."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxfuse import torch_private
from fxfuse.journal import Journal
from fxfuse.optimized import OptimizedForward, own_entry
from fxfuse.options import Options
from fxfuse.passes.capture import rewrite_graph
from fxfuse.remarks import Remark, summary
from fxfuse.torch_private import frames


class _Finished(BaseException):
    """Leaves the model's call. Not an `Exception`, so that no handler in the model takes it."""


def survey(model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options) -> Journal:
    """A model that traces as one graph is not run at all. After a graph break, Python needs values to go on with, so
    the pieces run on PyTorch's ops. Either way the model, the inputs and the random state stay as they were.

    A model on the meta device has no values, so its report ends at the first graph break that needs one, and says so.
    """
    model, args, kwargs, mode = _stand_ins(model, args, kwargs)
    journal, entry = Journal(model, quiet=True), own_entry()

    def record(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        _, outcome = rewrite_graph(gm, example_inputs, options, journal, guarded=True)
        journal.add_graph(outcome.remarks, outcome.uses)
        return _finish if torch_private.is_whole_frame(gm, entry.__code__) else gm.forward

    forward = vars(model).get("forward")
    replaced = forward.replaced if isinstance(forward, OptimizedForward) else forward
    gpus = {p.device for p in model.parameters() if p.is_cuda and mode is None}
    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng(gpus),
            mode or contextlib.nullcontext(),
        ):
            frames.run_once(record, entry, model, replaced, tuple(args), dict(kwargs))
    except _Finished:
        pass
    except Exception as error:
        if mode is None or not journal.graphs:
            raise
        reason = f"the report ends at a graph break that cannot be passed without weights ({summary(error)})"
        journal.note([Remark("declined", "graph", "", "", reason)])
    return journal


def _finish(*_: Any) -> None:
    raise _Finished


def _stand_ins(model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any, Any, Any]:
    """Copies that share the parameters. Tensors on the meta device become fake ones, which Dynamo can trace."""
    given = [leaf for leaf in torch_private.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    attributes = torch_private.tree_leaves([vars(module) for module in model.modules()])
    unregistered = [leaf for leaf in attributes if isinstance(leaf, torch.Tensor) and leaf.is_meta]
    tensors = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers(), *unregistered, *given)}.values()
    memo: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    memo.update((id(tensor), tensor.detach().clone()) for tensor in given)
    mode = None
    if any(tensor.is_meta for tensor in tensors):
        with (mode := torch_private.new_fake_mode()):
            for tensor in tensors:
                fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                memo[id(tensor)] = torch.nn.Parameter(fake, requires_grad=False) if is_parameter else fake
    return (*copy.deepcopy((model, args, kwargs), memo), mode)
