"""The error for a model, file or flag that the user has to correct."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fxfuse.reports.text import summary


class BadInput(Exception):
    """An error that the user can fix, with one line for its `cause` and one for its `remedy`."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


@contextlib.contextmanager
def as_bad_input(cause: str, remedy: str) -> Iterator[None]:
    """Turns any exception or exit inside into `BadInput`. It wraps calls into the user's code or files."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(f"{cause} ({summary(_unwrapped(error))})", remedy) from error


def _unwrapped(error: BaseException) -> BaseException:
    """Returns the model's own error from inside Dynamo's, which adds a page about Dynamo's state."""
    is_wrapped = type(error).__module__.startswith("torch._dynamo")
    while is_wrapped and (inner := error.__cause__ or error.__context__):
        error = inner
    return error
