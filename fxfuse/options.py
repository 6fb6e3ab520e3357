"""The options that every entry point takes."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from fxfuse.compat import picklable
from fxfuse.ir.recipe import FP8Recipe

RULES = (
    *("norm", "projection", "rotary", "attention", "cache", "mlp", "router", "experts", "indexer", "convolution"),
    "loss",
)
CAN_DISABLE = (*RULES, "recompute")  # which has no remarks
PRECISIONS = ("int8", "fp8", "int4")
_CHOICES: dict[str, tuple[Any, ...]] = {
    "kernels": ("auto", "triton", "torch"),
    "compiler": ("inductor", "eager"),
    "cuda_graphs": (True, False),
    "tune": (True, False, "all"),
    "keep_weights": (True, False),
    "pack_weights": (False, True),
    "keep_logits": (True, False),
    "padded_outputs": (True, False),
    "strict": (False, True),
}


@picklable
@dataclass(frozen=True)
class Options:
    kernels: Literal["auto", "triton", "torch"] = "auto"
    compiler: Literal["inductor", "eager"] = "inductor"
    cuda_graphs: bool = True
    tune: bool | Literal["all"] = True
    precision: Literal["int8", "int4", "fp8"] | FP8Recipe | None = None
    exclude: tuple[str, ...] = ()
    keep_weights: bool = True
    pack_weights: bool = False
    disable: frozenset[str] = frozenset()
    strict: bool = False
    padded_outputs: bool = True
    keep_logits: bool = True

    @classmethod
    def parse(cls, given: Mapping[str, Any], *, to_run: bool = True) -> Options:
        """Validates a user's options. If `to_run` is false, they may ask for kernels that this machine cannot run."""
        known = [field.name for field in fields(cls)]
        for name, value in given.items():
            if name not in known:
                raise TypeError(f"unknown fxfuse option {name!r}; the options are {_listed(known)}")
            choices = _CHOICES.get(name)
            if choices and not any(isinstance(value, type(choice)) and value == choice for choice in choices):
                raise ValueError(f"{name}={value!r} is not valid; {name} is one of {_listed(choices)}")
        options = cls(**{**given, "disable": _rules(given.get("disable")), "exclude": _globs(given.get("exclude"))})
        if not isinstance(options.precision, FP8Recipe) and options.precision not in (None, *PRECISIONS):
            raise ValueError(
                f"precision={options.precision!r} is not valid; it is None, {_listed(PRECISIONS)} or an FP8Recipe"
            )
        if not options.keep_weights and not isinstance(options.precision, str):
            raise ValueError("keep_weights=False needs precision='int8' or 'fp8' or 'int4', to replace the originals")
        if to_run and options.kernels == "triton" and not has_triton():
            raise ImportError("kernels='triton' needs Triton, which is not installed; kernels='torch' runs without it")
        return options

    @property
    def uses_fp8(self) -> bool:
        return self.precision == "fp8" or isinstance(self.precision, FP8Recipe)

    def key(self) -> str:
        """Returns text that is equal for equal options, in any process."""
        return repr(vars(self) | {"disable": sorted(self.disable)})


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _rules(value: Any) -> frozenset[str]:
    if value is None:
        return frozenset()
    for name in (names := _several(value)):
        if name not in CAN_DISABLE:
            raise ValueError(f"disable names {name!r}, which is not a rule; the rules are {_listed(CAN_DISABLE)}")
    return frozenset(names)


def _globs(value: Any) -> tuple[str, ...]:
    globs = () if value is None else tuple(_several(value))
    if not all(isinstance(glob, str) and glob for glob in globs):
        raise ValueError(f"exclude={value!r} is not valid; it takes globs of module paths, such as '*.down_proj'")
    return globs


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _listed(values: Iterable[Any]) -> str:
    return ", ".join(map(repr, values))
