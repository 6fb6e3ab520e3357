"""The error for a model that cannot be had as the user named it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fxfuse.reports.text import summary


class BadInput(Exception):
    """The user's to fix: one line of cause, and one of remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


@contextlib.contextmanager
def as_bad_input(cause: str, remedy: str) -> Iterator[None]:
    """For calls into the user's code or files, which may raise anything, or even exit."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(f"{cause} ({summary(_unwrapped(error))})", remedy) from error


def _unwrapped(error: BaseException) -> BaseException:
    """Dynamo wraps a model's error in a page about its own state."""
    is_wrapped = type(error).__module__.startswith("torch._dynamo")
    while is_wrapped and (inner := error.__cause__ or error.__context__):
        error = inner
    return error
