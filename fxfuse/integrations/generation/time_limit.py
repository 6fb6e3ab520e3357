"""Keeps compile and tuning time out of `max_time`, which would otherwise end a first call after one token."""

from __future__ import annotations

import copy
from typing import Any

from transformers import MaxTimeCriteria

from fxfuse.compat import picklable
from fxfuse.frontend.optimized import Attribute
from fxfuse.runtime.tuning.progress import compile_time


class TimeLimit:
    def __init__(self, stock: Any) -> None:
        self._stock, self._compile_time = stock, compile_time.seconds

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        later = copy.copy(self._stock)
        later.initial_timestamp += compile_time.seconds - self._compile_time
        return later(*args, **kwargs)


@picklable
class TimedCriteria(Attribute):
    """Overrides `_get_stopping_criteria`, which every loop calls, even that of a model's own `generate`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        criteria = copy.copy(self.__wrapped__(*args, **kwargs))
        criteria[:] = [TimeLimit(each) if type(each) is MaxTimeCriteria else each for each in criteria]
        return criteria
