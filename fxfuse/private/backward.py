"""Wraps Inductor's backward graphs, and looks at the backward pass that is running."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fxfuse.private import tree_leaves
from fxfuse.private.batching import for_each_sample, is_batched
from fxfuse.private.frames import computes_tangents


def compile_graph(gm: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Compiles one graph with Inductor. A backward graph then takes batched gradients, and returns unshared ones."""
    from torch._inductor.compile_fx import compile_fx_inner

    gradients = [i for i, node in enumerate(gm.graph.find_nodes(op="placeholder")) if node.name.startswith("tangents")]
    compiled: Any = compile_fx_inner(gm, *args, **kwargs)
    if kwargs.get("is_backward") and hasattr(compiled, "current_callable"):
        compiled.current_callable = functools.partial(_run_backward, compiled.current_callable, gradients)
    return compiled


def _run_backward(run: Callable[[list[Any]], Any], gradients: Sequence[int], inputs: list[Any]) -> Any:
    refuse_tangents([inputs[place] for place in gradients])
    if not any(is_batched(inputs[place]) for place in gradients):
        return _unshared(run(inputs))
    # The graph may overwrite its inputs, and under CUDA graphs the next run overwrites its results.
    return for_each_sample(lambda sample: _copies(run(_copies(sample))), inputs)


def _unshared(gradients: Sequence[Any]) -> list[Any]:
    """Copies each gradient that starts where an earlier one does. Inductor may drop the copies that kept them apart."""
    seen, own = set(), list(gradients)
    for place, gradient in enumerate(own):
        if type(gradient) is Tensor and gradient.layout == torch.strided:
            if (address := gradient.data_ptr()) in seen:
                own[place] = gradient.clone()
            seen.add(address)
    return own


def _copies(values: Sequence[Any]) -> list[Any]:
    from torch._inductor.utils import clone_preserve_strides

    return [clone_preserve_strides(value) if isinstance(value, Tensor) else value for value in values]


def refuse_tangents(gradients: Sequence[Tensor | None]) -> None:
    """Raises if a gradient is a dual tensor, since a kernel would drop its tangent."""
    if computes_tangents() and any(
        gradient is not None and forward_ad.unpack_dual(gradient).tangent is not None for gradient in gradients
    ):
        raise RuntimeError(
            "forward-mode AD cannot pass through the backward pass of fxfuse's kernels; run the forward pass inside "
            "the dual level too, or call fxfuse.restore(model) first"
        )


def is_gradient_requested(tensor: Tensor) -> bool:
    """Returns whether `tensor` is among the `inputs` of a running `torch.autograd.grad`. Call it from a hook."""
    # The engine does not tell which gradients it captures, and runs a GPU's hooks on a thread of its own.
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    calls = (frame.f_locals for frame in frames if frame.f_code is torch.autograd.grad.__code__)
    return any(each is tensor for call in calls for each in tree_leaves(call.get("inputs_tuple", call.get("inputs"))))
