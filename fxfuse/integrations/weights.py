"""What transformers does to a checkpoint's names and tensors as it loads or saves them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import conversion_mapping, core_model_loading


@dataclass(eq=False)
class Conversion:
    """Makes tensors of the model from several whole ones in the checkpoint, as for experts that are stacked."""

    model: Any
    converter: Any
    name: str
    sources: list[tuple[str, str]]  # each key, with the pattern that it matched

    def __call__(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.sources:
            converter.add_tensor(self.name, key, pattern, functools.partial(read, key))
        made = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def renamed(model: Any, keys: Iterable[str], state: Mapping[str, Tensor]) -> tuple[dict[str, str], list[Conversion]]:
    """The key for each of the model's names, and the conversions that make the others."""
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found, conversions = {}, dict[str, Conversion]()
    for key in sorted(keys, key=core_model_loading.dot_natural_key):
        name, pattern = core_model_loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if pattern is None:
            found[name] = key
        elif name in state:
            conversions.setdefault(name, Conversion(model, by_pattern[pattern], name, [])).sources.append(
                (key, pattern)
            )
    return found, list(conversions.values())


def as_saved(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return core_model_loading.revert_weight_conversion(model, dict(tensors))


def tied_copies(model: Any) -> set[str]:
    """The names that a checkpoint leaves out."""
    return set(getattr(model, "all_tied_weights_keys", None) or ())


def save_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        model.generation_config.save_pretrained(folder)


def fill_buffers(model: Any, module: torch.nn.Module) -> None:
    """`module` is a stand-in for one of the model's, whose buffers no checkpoint holds, such as a rotary table."""
    with torch.random.fork_rng([]), torch.no_grad():
        model._init_weights(module)
