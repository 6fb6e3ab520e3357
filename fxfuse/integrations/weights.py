"""What transformers does to a checkpoint's names, tensors and configs as it loads or saves them."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, conversion_mapping, core_model_loading
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

ReadConfig = Callable[[str], dict[str, Any] | None]  # returns a checkpoint's JSON file by name, or None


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
    """Returns the checkpoint's key for each of the model's names, and the conversions that build the other tensors."""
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


def unexpected(model: Any, keys: Iterable[str]) -> set[str]:
    """Returns the unused `keys` that the model does not declare harmless, as it does for masks in old checkpoints."""
    info = SimpleNamespace(missing_keys=set(), unexpected_keys=set(keys))
    model._adjust_missing_and_unexpected_keys(info)
    return set(info.unexpected_keys)


def missing(model: Any, keys: Iterable[str]) -> set[str]:
    """Returns the absent `keys` that the model does not declare optional."""
    info = SimpleNamespace(missing_keys=set(keys), unexpected_keys=set())
    model._adjust_missing_and_unexpected_keys(info)
    return set(info.missing_keys)


def loaded_dtype(model: Any, name: str, dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which transformers loads `name`. Modules that overflow in half, like T5's `wo`, get fp32."""
    if not (plan := model._get_dtype_plan(dtype)):
        return dtype
    pattern, globs, _ = core_model_loading.build_glob_alternation(list(plan))
    return plan[globs[str(match.lastgroup)]] if (match := pattern.search(name)) else dtype


def quantisation(model: Any, read: ReadConfig) -> str | None:
    """Returns the checkpoint's quantisation method, or None if it has none or the model was built for one."""
    fields = {} if _is_quantised(model) else read(CONFIG_NAME) or {}
    for config in (fields, *(each for each in fields.values() if isinstance(each, dict))):
        if settings := config.get("quantization_config"):
            return str(settings.get("quant_method", "an unnamed method") if isinstance(settings, dict) else settings)
    return None


def _is_quantised(model: Any) -> bool:
    return getattr(model, "hf_quantizer", None) is not None


def generation_config(model: Any, read: ReadConfig) -> GenerationConfig | None:
    """Returns the generation config that `from_pretrained` would choose. Unlike that, it accepts a byte order mark."""
    if not model.can_generate():
        return None
    if (fields := read(GENERATION_CONFIG_NAME)) is not None:
        new = GenerationConfig.from_dict(fields)
        new._original_object_hash = hash(new)
    elif (fields := read(CONFIG_NAME)) is not None:
        new = GenerationConfig.from_model_config(fields)
    else:
        return None
    old = model.generation_config
    if getattr(old, "_original_object_hash", None) != hash(old) and old not in (new, GenerationConfig()):
        warnings.warn(
            "the checkpoint's generation settings replace the changes to model.generation_config; "
            "make them after fxfuse.load",
            stacklevel=1,
        )
    return new


def as_saved(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return core_model_loading.revert_weight_conversion(model, dict(tensors))


def tied_copies(model: Any) -> dict[str, str]:
    """Returns the model's own mutable table from each name that checkpoints omit to the name that it is tied to."""
    return getattr(model, "all_tied_weights_keys", None) or {}


def save_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if not _is_quantised(model):  # the config may come from a quantised checkpoint, though the weights are plain
        vars(config).pop("quantization_config", None)
    config.save_pretrained(folder)
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        # `save_pretrained` refuses settings that many checkpoints have, such as a temperature without sampling.
        model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])


def fill_buffers(model: Any, module: torch.nn.Module) -> None:
    """Initialises the buffers that no checkpoint holds, such as a rotary table, in a copy of a submodule."""
    with torch.random.fork_rng([]), torch.no_grad():
        model._init_weights(module)
