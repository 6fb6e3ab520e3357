"""What the ops of a saved graph need while torch traces them."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import torch
from torch.fx import Node


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowAutograd()


def bypass_autograd_cache_here() -> None:
    """If Dynamo is tracing the calling op, keeps the graph that it is building out of AOTAutograd's cache."""
    if (node := _being_traced()) is not None:
        from fxfuse.private.dynamo import bypass_autograd_cache

        if not node.graph.find_nodes(op="call_function", target=bypass_autograd_cache):
            with node.graph.inserting_before(node):
                node.graph.call_function(bypass_autograd_cache)


def refuse_to_trace(op: Any) -> None:
    """Raises what makes Dynamo end its graph at `op`, and call that on real tensors."""
    raise torch._subclasses.fake_tensor.UnsupportedOperatorException(op)


def _being_traced() -> Node | None:
    if "torch._dynamo.utils" not in sys.modules or torch.compiler.is_exporting():
        return None
    return torch._dynamo.utils.get_current_node()
