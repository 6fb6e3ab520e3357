"""Limits, or warns of, the effects that Dynamo's compilation in one thread has on the others."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch


class _TrueInOneThread:
    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() == self._thread


@contextlib.contextmanager
def compiling_here_only() -> Iterator[None]:
    """Makes `is_compiling()` true in this thread only. Hold Dynamo's lock.

    torch 2.14 makes it true in every thread, and transformers then mixes all threads' hidden states in one global.
    """
    compiler = vars(torch.compiler)
    with contextlib.ExitStack() as stack:
        if "_compile_session_context" in compiler:
            session = lambda: _replaced(compiler, "_is_compiling_flag", _TrueInOneThread())  # noqa: E731
            stack.enter_context(_replaced(compiler, "_compile_session_context", session))
        yield


@contextlib.contextmanager
def _replaced(scope: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    before, scope[name] = scope.get(name), value
    try:
        yield
    finally:
        scope[name] = before


class RandomDraws:
    """Detects other threads' random draws during a compilation, which Dynamo undoes by restoring the generators."""

    def start(self) -> None:
        self._before, self._were_made = _generator_states(), False

    def check(self) -> None:
        """Checks whether the generators have advanced since `start`. Call it as late in the compilation as possible."""
        is_same = all(old == new for old, new in zip(self._before, _generator_states(), strict=False))
        self._were_made |= threading.active_count() > 1 and not is_same

    def warn_if_undone(self) -> None:
        if self._were_made:
            warnings.warn(
                "torch's global generator advanced while fxfuse compiled, and Dynamo has put it back, so the random "
                "numbers that another thread drew meanwhile will repeat; warm the model up before other threads start",
                stacklevel=1,
            )


def _generator_states() -> list[bytes]:
    """Returns the states of the global generators, without letting a current trace record the ops."""
    with torch.utils._python_dispatch._disable_current_modes():
        states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
        return [state.numpy().tobytes() for state in states]
