"""How FP8 training chooses its scales."""

from __future__ import annotations

from dataclasses import dataclass

from fxfuse.compat import picklable

CHOICES = {
    "scaling": ("delayed", "current"),
    "format": ("HYBRID", "E4M3"),
    "amax_compute_algo": ("max", "most_recent"),
}
# A larger margin would leave e4m3 no precision, and a longer history only costs memory.
_RANGES = {"margin": (0, 16), "amax_history_len": (1, 65_536)}


@picklable
@dataclass(frozen=True)
class FP8Recipe:
    """Pass a recipe as `precision` to run the linears of a training step in FP8. The weights keep their own dtype.

    Each input, weight and gradient gets one scale, which maps its largest magnitude (amax) to the format's largest
    number over `2 ** margin`. With `scaling="current"` that is the tensor's own amax. With `"delayed"` it is the "max"
    or the "most_recent" of those in the last `amax_history_len` steps. The `format` "HYBRID" holds gradients in e5m2
    and the rest in e4m3, and "E4M3" all in e4m3. A call that needs no gradients runs in FP8 only with `in_eval`.
    """

    scaling: str = "delayed"
    format: str = "HYBRID"
    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"
    in_eval: bool = False

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            given = getattr(self, name)
            if not (found := [each for each in choices if isinstance(given, str) and each.lower() == given.lower()]):
                raise ValueError(f"{name}={given!r} is not valid; {name} is one of {', '.join(map(repr, choices))}")
            object.__setattr__(self, name, found[0])
        for name, (low, high) in _RANGES.items():
            if type(given := getattr(self, name)) is not int or not low <= given <= high:
                raise ValueError(f"{name}={given!r} is not valid; {name} is a whole number from {low} to {high:,}")
        if not isinstance(self.in_eval, bool):
            raise ValueError(f"in_eval={self.in_eval!r} is not valid; in_eval is True or False")
