"""Keeps compile and tuning time out of `max_time`, which would otherwise end a first call after one token."""

from __future__ import annotations

import copy
from typing import Any

from transformers import MaxTimeCriteria

from fxfuse.runtime.tuning.progress import compile_time


class TimeLimit:
    def __init__(self, stock: Any) -> None:
        self._stock, self._start = copy.copy(stock), stock.initial_timestamp - compile_time.seconds

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._stock.initial_timestamp = self._start + compile_time.seconds
        return self._stock(*args, **kwargs)


def excluding_compile_time(criteria: Any) -> Any:
    criteria = copy.copy(criteria)
    criteria[:] = [TimeLimit(each) if type(each) is MaxTimeCriteria else each for each in criteria]
    return criteria
