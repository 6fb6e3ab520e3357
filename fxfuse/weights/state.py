"""What all graphs of one model must know about its weights."""

from __future__ import annotations

import weakref

from torch import Tensor
from torch.nn import Module

from fxfuse.ir.recipe import FP8Recipe
from fxfuse.weights.scaling import Histories


class WeightState:
    """Tracks a model's weights by name across its graphs. For `rewrite` and the backend, `model` is None."""

    def __init__(self, model: Module | None = None) -> None:
        # Dynamo's caches keep the backend, and so this object, alive. They must not keep the model alive.
        self._model = None if model is None else weakref.ref(model)
        self._names: dict[int, tuple[str, weakref.ref[Tensor]]] = {}
        self._histories: Histories | None = None
        self.first_linear: str | None = None
        # The weights that only quantised linears read, and that are not freed yet, with the axis of their channels.
        self.unfreed: dict[str, int] = {}

    @property
    def model(self) -> Module | None:
        return None if self._model is None else self._model()

    def module_paths(self) -> dict[int, str]:
        model = self.model
        return {} if model is None else {id(module): path for path, module in model.named_modules()}

    def name_of(self, parameter: Tensor) -> str:
        """Returns the parameter's name in the model, or its id if the model does not hold it."""
        if id(parameter) not in self._names or self._names[id(parameter)][1]() is not parameter:
            named = [(str(id(parameter)), parameter), *(self.model.named_parameters() if self.model else ())]
            self._names = {id(each): (name, weakref.ref(each)) for name, each in named}
        return self._names[id(parameter)][0]

    def histories_for(self, recipe: FP8Recipe) -> Histories:
        self._histories = self._histories or Histories(recipe)
        return self._histories
