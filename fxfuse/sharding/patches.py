"""Wraps the functions of other libraries that would mistake one rank's shards for a whole model.

Nothing is wrapped until a process has a sharded model, and for any other model each wrapper calls the stock function.
Classes are patched, and not instances, because a Trainer or a model around the sharded one is out of `shard`'s reach.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxfuse.frontend.optimized import before_each_call
from fxfuse.private.distributed import wrap_inf_check, wrap_total_norm
from fxfuse.sharding import gradients, trainer
from fxfuse.sharding.adapters import adopt_new_child
from fxfuse.sharding.call_checks import compare_inputs
from fxfuse.sharding.state import ranks_of
from fxfuse.sharding.state_checks import check_step, checking_planner, refuse_data_parallel
from fxfuse.sharding.whole_state import save_pretrained

_TRAINER: dict[str, Callable[..., Any]] = {
    "train": trainer.train,
    "evaluate": trainer.run_adapted,
    "predict": trainer.run_adapted,
    "get_total_train_batch_size": trainer.total_batch_size,
    "evaluation_loop": trainer.evaluation_loop,
    "save_model": trainer.save_model,
    "_save_checkpoint": trainer.save_checkpoint,
    "_save_optimizer_and_scheduler": trainer.save_optimizer,
    "_load_optimizer_and_scheduler": trainer.load_optimizer,
}


@functools.cache
def patch_libraries() -> None:
    wrap_total_norm(gradients.total_norm)
    wrap_inf_check(gradients.unscale_gradients)
    register_optimizer_step_pre_hook(check_step)
    before_each_call.append(compare_inputs)  # the model's hooks do not run inside a graph, or for `model.forward`
    for hook in (adopt_new_child, refuse_data_parallel):
        torch.nn.modules.module.register_module_module_registration_hook(hook)
    sys.meta_path.insert(0, _PatchOnImport())
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Patches a method to call `wrapper(stock, self, ranks, ...)` when `self` or `self.model` is sharded."""
    if (stock := getattr(owner, name, None)) is None:
        warnings.warn(
            f"{owner.__name__} has no {name} in this version, so it may mishandle a sharded model", stacklevel=1
        )
        return

    @functools.wraps(stock)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        model = self if isinstance(self, torch.nn.Module) else getattr(self, "model", None)
        ranks = ranks_of(model) if isinstance(model, torch.nn.Module) else None
        if ranks is None or ranks.size == 1:
            return stock(self, *args, **kwargs)
        return wrapper(stock, self, ranks, *args, **kwargs)

    setattr(owner, name, method)


def _patch_generation(module: Any) -> None:
    from fxfuse.sharding import generation

    _wrap(module.GenerationMixin, "_get_logits_processor", generation.logits_processors)
    _wrap(module.GenerationMixin, "_get_stopping_criteria", generation.stopping_criteria)


def _patch_trainer(module: Any) -> None:
    for name, wrapper in _TRAINER.items():
        _wrap(module.Trainer, name, wrapper)


def _patch_planners(module: Any) -> None:
    for planner in (module.DefaultSavePlanner, module.DefaultLoadPlanner):
        planner.set_up_planner = checking_planner(planner.set_up_planner)


def _patch_saving(class_name: str) -> Callable[[Any], None]:
    return lambda module: _wrap(getattr(module, class_name), "save_pretrained", save_pretrained)


_PATCHES = {
    "transformers.generation.utils": _patch_generation,
    "torch.distributed.checkpoint.default_planner": _patch_planners,
    "transformers.trainer": _patch_trainer,
    "transformers.modeling_utils": _patch_saving("PreTrainedModel"),
    "peft.peft_model": _patch_saving("PeftModel"),
    "diffusers.models.modeling_utils": _patch_saving("ModelMixin"),
    "huggingface_hub.hub_mixin": _patch_saving("PyTorchModelHubMixin"),
}


class _PatchOnImport:
    """An import hook that patches each library on import. They are slow to import, and may not be installed."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                _PATCHES[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec
