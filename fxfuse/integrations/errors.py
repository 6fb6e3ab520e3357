"""The error for a model that cannot be had as the user named it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fxfuse.remarks import summary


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
        raise BadInput(f"{cause} ({summary(error)})", remedy) from error
