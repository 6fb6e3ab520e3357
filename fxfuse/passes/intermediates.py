"""Warns if the caller asks for the gradient of a returned intermediate, such as a hidden state.

A hook, `retain_grad` or `torch.autograd.grad` gets only part of that gradient: the compiled backward pass does not
expose the part that comes from the tensor's uses inside the graph.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxfuse.private.backward import is_gradient_requested


def watch_intermediates(gm: GraphModule, compiled: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
    """Wraps `compiled`, which runs the Dynamo graph `gm`, to watch the outputs that the graph also uses itself."""
    outputs: Any = gm.graph.output_node().args[0]
    leads_to_output, reused = set(filter(_needs_gradient, outputs)), set()
    for node in reversed(gm.graph.nodes):
        if node in leads_to_output:
            reused.update(node.all_input_nodes)
            leads_to_output.update(node.all_input_nodes)
    places = [
        i for i, node in enumerate(outputs) if _needs_gradient(node) and node in reused and node.op != "placeholder"
    ]

    def run(*inputs: Any) -> Any:
        results = compiled(*inputs)
        for place in places:
            if results[place] is not None:  # dropped logits
                _watch(results[place])
        return results

    return run if places else compiled


def _needs_gradient(node: Node) -> bool:
    return getattr(node.meta.get("example_value"), "requires_grad", False)


def _watch(tensor: Tensor) -> None:
    reference = weakref.ref(tensor)

    @torch.utils.hooks.unserializable_hook
    def check(_: Tensor | None) -> None:
        later = [hook for key, hook in (handle.hooks_dict_ref() or {}).items() if key > handle.id]
        is_asked = (own := reference()) is not None and (own.retains_grad or is_gradient_requested(own))
        if is_asked or any(map(_is_user_hook, later)):
            warnings.warn(
                "a hook, retain_grad or torch.autograd.grad was used on a returned tensor that the compiled graph also "
                "uses itself, and it misses the gradient from those uses; register a hook in forward, or call "
                "fxfuse.restore first",
                stacklevel=1,
            )

    if tensor.grad_fn is not None:
        handle = tensor.register_hook(check)


def _is_user_hook(hook: Callable[..., Any]) -> bool:
    """Returns whether the user added the hook. FSDP hooks every output, but only to learn when backward starts."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return not str(getattr(function, "__module__", "")).startswith(("torch.distributed.", "fxfuse."))
