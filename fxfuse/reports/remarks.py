"""The records of what fxfuse did and did not do. The API, the CLI, the logs and the tests all read them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from fxfuse.compat import picklable

Kind = Literal["fused", "missed", "declined", "failed"]
Origin = Literal["measured", "stored", "default"]


class UnfusedWarning(UserWarning):
    """Warns that something runs unfused, and so slower than it could. Its results are still right."""


@picklable
@dataclass(frozen=True)
class Remark:
    """One fact about one place in the model.

    `kind` is `fused`, `missed` (looks like the pattern, but is not), `declined` (matched, but unsupported) or
    `failed`. `module` is the submodule's path, and `source` the model's `file:line`; either is empty if unknown.
    """

    kind: Kind
    rule: str
    module: str
    source: str
    reason: str


@dataclass(frozen=True)
class GraphBreak:
    """Where Dynamo ended a graph, as the model's `file:line`, and why."""

    source: str
    reason: str


@dataclass(frozen=True)
class Choice:
    """The `schedule` that a `kernel` runs with in one `bucket` of sizes.

    `origin` is `measured` (by this process), `stored` (read from disk) or `default` (not timed). `milliseconds` has
    the time of each candidate that passed, the fastest first.
    """

    kernel: str
    bucket: str
    schedule: str
    origin: Origin
    milliseconds: dict[str, float]

    @property
    def times(self) -> str:
        return ", ".join(f"{name}: {1e3 * time:.1f}" for name, time in self.milliseconds.items())

    def __str__(self) -> str:
        detail = f"{self.origin}; microseconds for {self.times}" if self.milliseconds else self.origin
        return f"{self.kernel} at {self.bucket} runs with {self.schedule} ({detail})"
