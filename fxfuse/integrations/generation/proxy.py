"""A stand-in for a model, on which transformers' own methods run with a few of the others replaced."""

from __future__ import annotations

from typing import Any


class Proxy:
    """What a subclass does not define comes from the model, so a method found that way is bound to the model."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, /, **inputs: Any) -> Any:
        return self._model(**inputs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._model)
