"""What the GPU check is made of. Cases are pickled, because other processes run them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """What a case that passed has measured, and the further cases that it found."""

    details: dict[str, Any] = field(default_factory=dict)
    cases: tuple[Case, ...] = ()


@dataclass(frozen=True)
class Case:
    """`run` raises to fail."""

    name: str
    run: Callable[[], Outcome]
    finds_cases: bool = False  # then a resumed run needs it again
    alone: bool = False  # it has a new process, all the cores and the whole GPU


@dataclass(frozen=True)
class Part:
    """`cases` come most valuable first, since the time may run out."""

    name: str
    about: str
    cases: list[Case]

    @property
    def group(self) -> str:
        return self.name.partition(".")[0]
