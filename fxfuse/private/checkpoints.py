"""Watches Dynamo trace activation checkpoints. It keeps no record of a failure, and ignores `use_reentrant`."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from fxfuse.private import frames


@contextlib.contextmanager
def breaks_inside() -> Iterator[list[Sequence[Any]]]:
    """Yields a list that collects the user's stack for each graph break inside an activation checkpoint."""
    found: list[Sequence[Any]] = []
    variable = getattr(torch._dynamo.variables.higher_order_ops, "CheckpointHigherOrderVariable", None)
    if not hasattr(variable, "_call_function"):
        yield found
        return

    def trace(*args: Any, **kwargs: Any) -> Any:
        try:
            return _as_reentrant(stock, *args, **kwargs)
        except torch._dynamo.exc.Unsupported as error:
            found.append(error.real_stack)
            raise

    with frames.compile_lock:  # so that no other thread's trace is seen
        stock = variable._call_function  # type: ignore[union-attr]
        with mock.patch.object(variable, "_call_function", trace):
            yield found


def _as_reentrant(stock: Callable[..., Any], variable: Any, tx: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Detaches what leaves a reentrant checkpoint by a side effect, as a router's logits do. It has no gradient."""
    is_reentrant = "use_reentrant" not in kwargs or kwargs["use_reentrant"].as_python_constant() is not False
    result, graph, returned = stock(variable, tx, args, kwargs), tx.output.current_tracer.graph, set[Any]()
    if not is_reentrant:
        return result
    type(variable).visit(lambda each: returned.add(getattr(getattr(each, "proxy", None), "node", None)), result)
    call = next(node for node in reversed(graph.nodes) if node.target is variable.value)
    places = {user.args[1] for user in call.users if user.target is operator.getitem and user in returned}
    body = tx.output.nn_modules[call.args[0].target]
    output = body.graph.output_node()

    def detached(node: Any) -> Any:
        if not getattr(node.meta.get("example_value"), "requires_grad", False):
            return node
        (copy := body.graph.call_method("detach", (node,))).meta.update(node.meta)
        return copy

    with body.graph.inserting_before(output):
        output.args = (tuple(node if place in places else detached(node) for place, node in enumerate(output.args[0])),)
    body.recompile()
    return result
