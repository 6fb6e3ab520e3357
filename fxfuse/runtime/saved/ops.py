"""The ops whose names and schemas never change, so that a graph from `rewrite` can be exported and saved.

Each, such as `matmul_fused`, carries its spec as text, and calls the op of `runtime/ops.py` that this process has.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxfuse.codegen.kernel import Spec
from fxfuse.codegen.matmul.spec import MatmulSpec
from fxfuse.compat import SAVED_OPS
from fxfuse.ir.limits import FLOATS
from fxfuse.private import exporting, tree_leaves
from fxfuse.runtime import spans
from fxfuse.runtime.ops import Op, kernels_on, op_for
from fxfuse.runtime.saved.checks import check_call, check_spec
from fxfuse.runtime.saved.codec import damaged
from fxfuse.runtime.saved.records import CODEC, SavedCall

_SCHEMA = "(Tensor[] tensors, str spec) -> Tensor[]"
_WRITING_SCHEMA = "(Tensor q, Tensor(a!) k, Tensor(b!) v, Tensor[] others, str spec) -> Tensor"


class _Parsed:
    def __init__(self, call: SavedCall) -> None:
        self.call, self._ops = call, dict[torch.device, Op]()

    def op_on(self, device: torch.device) -> Op:
        if (op := self._ops.get(device)) is None:
            kernels = kernels_on(device, self.call.policy.kernels)
            op = self._ops[device] = op_for(self.call.spec, replace(self.call.policy, kernels=kernels))
        return op


@functools.cache
def text_of(call: SavedCall) -> str:
    """Returns the `spec` argument of an op."""
    text = CODEC.write(call)
    _parsed.setdefault(text, _Parsed(call))
    return text


def _checked(text: str, tensors: Sequence[Tensor], writes: bool) -> _Parsed:
    if (parsed := _parsed.get(text)) is None:
        check_spec(call := CODEC.read(text, SavedCall))
        parsed = _parsed.setdefault(text, _Parsed(call))
    if parsed.call.spec.writes_cache != writes:
        raise damaged("an op and its data disagree on whether it writes a cache")
    check_call(parsed.call, tensors)
    return parsed


def _run(tensors: Sequence[Tensor], text: str, writes: bool) -> list[Tensor]:
    parsed = _checked(text, tensors, writes)
    _warn_of_autocast(parsed.call.spec, tensors[0].device.type)
    overload = parsed.op_on(tensors[0].device).overload
    # AOTAutograd's cache would know this op by its name, which says nothing of the code or of the ops that it defines.
    exporting.bypass_autograd_cache_here()
    return [overload(*tensors[:3], tensors[3:])] if writes else overload(tensors)


def _warn_of_autocast(spec: Spec, device_type: str) -> None:
    """An exported graph has no guard on autocast, and a fused linear keeps the dtype that it was rewritten with."""
    if isinstance(spec, MatmulSpec) and spec.dtype in FLOATS and device_type in ("cpu", "cuda"):
        asked = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
        if asked and asked != spec.dtype:
            warnings.warn(
                f"this graph's fused linears compute in {spec.dtype}, and do not follow autocast to {asked}; rewrite "
                "and export the graph under that autocast",
                stacklevel=1,
            )


def _run_or_keep(tensors: Sequence[Tensor], text: str, writes: bool) -> list[Tensor]:
    """Under `run_decompositions`, becomes an op that export keeps. The ops behind `_run` exist only in this process."""
    if not torch.compiler.is_exporting() or _checked(text, tensors, writes).call.policy.kernels == "torch":
        return _run(tensors, text, writes)
    return _call_opaque(tensors, text, writes)


def _call_opaque(tensors: Sequence[Tensor], text: str, writes: bool) -> list[Tensor]:
    return [_OPAQUE_WRITING(*tensors[:3], tensors[3:], text)] if writes else _OPAQUE(tensors, text)


def _opaque_under_autograd(tensors: Sequence[Tensor], text: str, writes: bool) -> list[Tensor]:
    if not torch.compiler.is_exporting():
        return _run(tensors, text, writes)
    with exporting.below_autograd():
        return _call_opaque(tensors, text, writes)


def _allocate(tensors: Sequence[Tensor], text: str, writes: bool) -> list[Tensor]:
    return _checked(text, tensors, writes).call.spec.allocate(tensors)


def _spans(*args: Any) -> Tensor:
    """Takes the device from the tensors, since `move_to_device_pass` leaves a positional argument as it is."""
    tensors = (each for each in tree_leaves(args) if isinstance(each, Tensor) and each.dim())
    device = next((each.device for each in tensors), None)
    moved: list[Any] = [device or each if isinstance(each, torch.device) else each for each in args]
    return spans.spans(*moved)


def _in_schema(run: Callable[[Sequence[Tensor], str, bool], list[Tensor]], writes: bool) -> Callable[..., Any]:
    if writes:
        return lambda q, k, v, others, spec: run([q, k, v, *others], spec, True)[0]
    return lambda tensors, spec: run(tensors, spec, False)


def _define(name: str, schema: str, **by_key: Callable[..., Any]) -> Any:
    # Whether a CUDA graph can hold the op depends on its spec. Inductor sees the ops behind it, and decides from those.
    _library.define(name + schema, tags=[torch.Tag.cudagraph_unsafe])
    for key, function in by_key.items():
        _library.impl(name, function, key)
    return getattr(torch.ops.fxfuse, name).default


def _define_opaque(name: str, schema: str, *, writes: bool) -> Any:
    opaque = _define(
        name,
        schema,
        Autograd=_in_schema(_opaque_under_autograd, writes),
        CompositeExplicitAutograd=_in_schema(_run, writes),
    )
    torch.library.register_fake(opaque, _in_schema(_allocate, writes), lib=_library)
    return opaque


def overload_for(spec: Spec) -> Any:
    """Returns the op that carries `spec`. All kinds work alike, but a name of its own keeps a graph readable."""
    return _BY_KIND[f"{spec.skeleton}_fused" + "_writing" * spec.writes_cache]


_library = torch.library.Library("fxfuse", "FRAGMENT")
_parsed: dict[str, _Parsed] = {}
_OPAQUE = _define_opaque("opaque_fused", _SCHEMA, writes=False)
_OPAQUE_WRITING = _define_opaque("opaque_fused_writing", _WRITING_SCHEMA, writes=True)
_BY_KIND = {
    name: _define(name, schema, CompositeImplicitAutograd=_in_schema(_run_or_keep, writes))
    for ending, schema, writes in (("_fused", _SCHEMA, False), ("_fused_writing", _WRITING_SCHEMA, True))
    for name in SAVED_OPS["runtime.saved.ops"]
    if name.endswith(ending) and not name.startswith("opaque")
}
# For each op whose name holds the code's fingerprint, the same op under a name that does not.
LASTING = {
    spans.SPANS: _define("spans", spans.SPANS_SCHEMA, CompositeImplicitAutograd=_spans),
    spans.RENUMBERED: _define("renumbered", spans.RENUMBERED_SCHEMA, CompositeImplicitAutograd=spans.renumbered),
}
