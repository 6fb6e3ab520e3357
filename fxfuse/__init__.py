"""Fuses a transformer's projections, attention, MLPs and norms into generated Triton kernels."""

from typing import TYPE_CHECKING, Any

from fxfuse import compat  # importing it also lets old pickles and exported graphs load
from fxfuse.compat import __version__ as __version__

if TYPE_CHECKING:
    from fxfuse.api import (
        explain,
        is_optimized,
        load,
        load_scaling_state,
        optimize,
        report,
        restore,
        rewrite,
        save,
        scaling_state,
        shard,
    )
    from fxfuse.ir.recipe import FP8Recipe
    from fxfuse.reports.remarks import Remark, UnfusedWarning
    from fxfuse.reports.report import Report

__all__ = ["Remark", "Report", "UnfusedWarning", "explain", "is_optimized", "optimize", "report", "restore", "rewrite"]
__all__ += ["FP8Recipe", "load", "load_scaling_state", "save", "scaling_state", "shard"]
_MODULES = {
    "FP8Recipe": "ir.recipe",
    "Remark": "reports.remarks",
    "Report": "reports.report",
    "UnfusedWarning": "reports.remarks",
}


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that `fxfuse --help` does not wait seconds for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'fxfuse' has no attribute {name!r}")
    return globals().setdefault(name, getattr(compat.own_module(_MODULES.get(name, "api")), name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
