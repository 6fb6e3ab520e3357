"""What torch knows about another library's op, beyond its schema and its tags."""

from __future__ import annotations

import inspect
from types import FunctionType
from typing import Any

from fxfuse.private.names import find

has_effects = find("torch._higher_order_ops.effects.has_effects")
_DEFINITIONS = find("torch._library.custom_ops.OPDEFS")


def python_kernels(op: Any) -> list[FunctionType]:
    """Returns the functions of an op from `torch.library.custom_op`. The dispatcher hides those of any other op."""
    wrappers = getattr(_DEFINITIONS.get(op.name()), "_backend_fns", {}).values()
    held = (cell.cell_contents for each in wrappers for cell in inspect.unwrap(each).__closure__ or ())
    return [each for each in held if isinstance(each, FunctionType)]
