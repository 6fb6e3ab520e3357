"""Falls back to fewer features when a release of torch or Triton has moved a private name that fxfuse needs."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fxfuse.options import Options, has_triton
from fxfuse.private import names
from fxfuse.reports.remarks import Remark, UnfusedWarning

FILES = sorted(Path(names.__file__).parent.glob("*.py"))


@dataclass(frozen=True, eq=False)
class Ability:
    """A feature that depends on private names. `fallback` holds the option values that turn it off."""

    name: str
    fallback: Mapping[str, Any] = field(default_factory=dict)


FUSING = Ability("fuse a model")
SHARDING = Ability("shard a model")
INDUCTOR = Ability("compile with Inductor", {"compiler": "eager"})
KERNELS = Ability("run generated kernels", {"kernels": "torch"})
WEIGHTS = Ability("quantise or pack weights", {"precision": None, "keep_weights": True, "pack_weights": False})
QUICK_START = Ability("copy the trace of a layer or store a graph")
_BY_FILE = dict.fromkeys(("kernels", "launching", "triton_api"), KERNELS)
_BY_FILE |= {"distributed": SHARDING, "storages": WEIGHTS}
_BY_FILE |= dict.fromkeys(("layers", "layer_traces", "layer_copies", "layer_layouts", "layer_retraces"), QUICK_START)
_BY_FILE |= dict.fromkeys(("factors", "frame_records", "descriptions", "unguarded"), QUICK_START)
_warned: set[str] = set()


def ability_of(file: Path, name: str) -> Ability:
    return INDUCTOR if name.startswith("torch._inductor") else _BY_FILE.get(file.stem, FUSING)


def starts_quickly() -> bool:
    return why_not(QUICK_START) is None


@functools.cache
def why_not(ability: Ability) -> str | None:
    needed = [name for file in FILES for name in names.used_in(file) if ability_of(file, name) is ability]
    if missing := next((name for name in needed if not names.exists(name)), None):
        return f"{names.lack_of(missing)}, so fxfuse cannot {ability.name}"
    return None


def require(*abilities: Ability) -> None:
    if reason := next(filter(None, map(why_not, abilities)), None):
        raise names.MissingNameError(f"{reason}; upgrade fxfuse, or install an earlier release of that package")


def usable(options: Options, *, to_run: bool = True) -> tuple[Options | None, list[Remark]]:
    """Returns the options that this torch and Triton support, or None if nothing can be fused, and the remarks.

    Each missing feature gives one remark, and one warning per process. Under `strict` it raises instead.
    """
    wanted = {
        FUSING: True,
        QUICK_START: to_run,
        INDUCTOR: to_run and options.compiler == "inductor",
        KERNELS: to_run and options.kernels != "torch" and has_triton(),
        WEIGHTS: to_run and (isinstance(options.precision, str) or options.pack_weights),
    }
    remarks = []
    for ability in (each for each, is_wanted in wanted.items() if is_wanted and why_not(each)):
        if options.strict:
            require(ability)
        if ability is FUSING:
            return None, [_warn_once(f"{why_not(ability)}, and runs it as it is", "graph")]
        changes = {name: value for name, value in ability.fallback.items() if getattr(options, name) != value}
        settings = ", ".join(f"{name}={value!r}" for name, value in changes.items())
        outcome = f"runs with {settings}" if changes else "takes longer to start"
        remarks.append(_warn_once(f"{why_not(ability)}, and {outcome}", "device"))
        options = replace(options, **changes)
    return options, remarks


def _warn_once(reason: str, rule: str) -> Remark:
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(reason, UnfusedWarning, stacklevel=5)
    return Remark("declined", rule, "", "", reason)
