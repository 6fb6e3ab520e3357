"""How Inductor's code calls one of our ops."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from fxfuse.private import names, tree_leaves


def register(op: Any, function: Callable[..., Any]) -> None:
    """Makes Inductor's code call `function` directly for `op`, on tensors with the traced strides.

    Left alone, Inductor would call the op. torch 2.11 then formats the whole graph behind the op's inputs for a log
    message, in a time that grows exponentially with the model's depth. And at run time the dispatcher and the checks of
    each output take as long as a launch. Without those checks, `function` must get strides and alignment right.
    """
    if not all(map(names.exists, names.used_in(Path(__file__)))):  # then no graph goes to Inductor
        return
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    lowering.make_fallback(op, _as_traced, warn=False)
    stock = lowering.lowerings[op]
    op.overloadpacket.run, name = function, f"torch.ops.{op.overloadpacket}.run"

    def lower(*args: Any, **kwargs: Any) -> Any:
        before = len(V.graph.operations)
        outputs = stock(*args, **kwargs)
        for node in V.graph.operations[before:]:
            if isinstance(node, ir.MultiOutput):
                node.skip_size_stride_alignment_checks = True
            elif isinstance(node, ir.FallbackKernel) and node.op_overload is op:
                node.python_kernel_name = name
        return outputs

    lowering.lowerings[op] = lower


def _as_traced(node: Node, *args: Any, **kwargs: Any) -> Any:
    """Stores each input once, with its traced strides. The tag `needs_exact_strides` would recompute it per reader."""
    from torch._inductor.ir import TensorBox
    from torch._inductor.lowering import constrain_to_fake_tensors

    for leaf in tree_leaves((args, kwargs)):
        if isinstance(leaf, TensorBox):
            leaf.realize()
    traced = torch.fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    return constrain_to_fake_tensors(args, kwargs, *traced)
