"""Makes transformers' Trainer treat the ranks of a sharded model as one process.

Left alone it takes each rank for a replica: it splits the batches, wraps the model in DDP, scales the loss, and saves
the first rank's parts. Its own tensor parallelism needs DTensor parameters, so it does not apply.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fxfuse.private import tree_leaves
from fxfuse.sharding.coordination import all_or_none, barrier, gather_objects, gather_whole
from fxfuse.sharding.plan import Split
from fxfuse.sharding.state import Ranks, find_shards, parameters_of
from fxfuse.sharding.whole_state import with_whole_state

_ADAPTED = "_fxfuse_adapted"


def train(stock: Callable[..., Any], trainer: Any, ranks: Ranks, *args: Any, **kwargs: Any) -> Any:
    output = run_adapted(stock, trainer, ranks, *args, **kwargs)
    barrier(ranks)  # callbacks may keep the first rank busy for longer than a save would wait
    return output


def run_adapted(stock: Callable[..., Any], trainer: Any, ranks: Ranks, *args: Any, **kwargs: Any) -> Any:
    """Runs a Trainer method, adapting the Trainer on first use: the model may be sharded after the Trainer is made."""
    if _ADAPTED not in vars(trainer.accelerator):
        _check_settings(trainer, ranks)
        _adapt(trainer, ranks)
    return stock(trainer, *args, **kwargs)


def _check_settings(trainer: Any, ranks: Ranks) -> None:
    args, processes = trainer.args, trainer.accelerator.num_processes
    refused = {
        "fsdp": trainer.is_fsdp_enabled,
        "deepspeed": trainer.is_deepspeed_enabled,
        "parallelism_config": trainer.accelerator.parallelism_config is not None,
        "save_on_each_node": args.save_on_each_node,
        "train_sampling_strategy='batch_rebalance'": args.train_sampling_strategy == "batch_rebalance",
        "DataParallel (start the ranks with torchrun)": args.n_gpu > 1,
        f"{processes} processes for a mesh of {ranks.size} ranks": processes not in (1, ranks.size),
    }
    for setting in (setting for setting, is_set in refused.items() if is_set):
        raise ValueError(f"Trainer cannot run a model that fxfuse.shard has split with {setting}")


def _adapt(trainer: Any, ranks: Ranks) -> None:
    """Makes the Trainer act as one process. It changes copies of accelerate's states, since those are global."""
    accelerator, args = trainer.accelerator, trainer.args
    # Batches, the model and the loss are handled as in one process.
    accelerator.state = copy.copy(accelerator.state)
    vars(accelerator.state).update(num_processes=1, distributed_type=type(accelerator.distributed_type).NO)
    accelerator.dataloader_config.dispatch_batches = False
    accelerator.gather = lambda data: data
    accelerator.gather_for_metrics = functools.partial(_own_results, accelerator.gather_for_metrics)
    trainer.gather_function = accelerator.gather_for_metrics
    accelerator.prepare_data_loader = functools.partial(_with_same_worker_seeds, accelerator.prepare_data_loader)
    # Only the first rank logs and writes. On a CPU without `use_cpu`, each rank would take itself for the first.
    args.distributed_state = copy.copy(args.distributed_state)
    if args.world_size == 1:
        indices = {"process_index": ranks.rank, "local_process_index": ranks.rank}
        vars(args.distributed_state).update(indices, num_processes=ranks.size)
    vars(accelerator)[_ADAPTED] = True


def _own_results(gather_for_metrics: Callable[[Any], Any], data: Any, use_gather_object: bool = False) -> Any:
    """Trims the last batch with `gather_for_metrics`, but only for tensors: it would all-gather other data."""
    return gather_for_metrics(data) if all(isinstance(each, Tensor) for each in tree_leaves(data)) else data


def _with_same_worker_seeds(prepare: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Prepares a loader with the same worker seeds on all ranks, or a random collator would vary their batches."""
    if "rank" in getattr(loader.worker_init_fn, "keywords", ()):
        loader.worker_init_fn = functools.partial(loader.worker_init_fn, rank=0)
    return prepare(loader, *args, **kwargs)


def total_batch_size(stock: Callable[..., int], trainer: Any, ranks: Ranks, args: Any) -> int:
    return stock(trainer, args) // args.world_size


def evaluation_loop(stock: Callable[..., Any], trainer: Any, ranks: Ranks, *args: Any, **kwargs: Any) -> Any:
    """Gives all ranks rank 0's metrics. Rounding could otherwise make them stop apart or pick different checkpoints."""
    output = stock(trainer, *args, **kwargs)
    return output._replace(metrics=gather_objects(output.metrics, ranks)[0])


def save_model(stock: Callable[..., Any], trainer: Any, ranks: Ranks, *args: Any, **kwargs: Any) -> None:
    write = functools.partial(run_adapted, stock, trainer, ranks, *args, **kwargs)
    with_whole_state(trainer.model, trainer.model.state_dict(), ranks, lambda _: write())


def save_checkpoint(stock: Callable[..., Any], trainer: Any, ranks: Ranks, *args: Any, **kwargs: Any) -> None:
    barrier(ranks)  # callbacks may have kept the first rank busy
    stock(trainer, *args, **kwargs)
    barrier(ranks)  # any rank may read the checkpoint next


def save_optimizer(stock: Callable[..., Any], trainer: Any, ranks: Ranks, *args: Any, **kwargs: Any) -> None:
    """Saves the gathered optimiser state, as one process would, so that any number of ranks can resume from it."""
    optimizer = _unwrapped(trainer.optimizer)
    whole = _map_split_state(optimizer, optimizer.state_dict(), _gathered)
    with all_or_none(ranks), optimizer.register_state_dict_post_hook(lambda *_: whole):
        stock(trainer, *args, **kwargs)


def load_optimizer(stock: Callable[..., Any], trainer: Any, ranks: Ranks, *args: Any, **kwargs: Any) -> None:
    optimizer, state = _unwrapped(trainer.optimizer), trainer.args.distributed_state
    state.num_processes = 1  # or Trainer reads the file onto the rank's device, which has room only for its parts
    try:
        with optimizer.register_load_state_dict_pre_hook(functools.partial(_map_split_state, convert=_own_part)):
            stock(trainer, *args, **kwargs)
    finally:
        state.num_processes = ranks.size


def _unwrapped(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _map_split_state(optimizer: Any, saved: dict[str, Any], convert: Callable[..., Any]) -> dict[str, Any]:
    """Returns a copy of the optimiser's `saved` state, with `convert` applied to each sharded parameter's tensors."""
    state = dict(saved["state"])
    for index, part in find_shards(parameters_of(optimizer)).items():
        if index in state:
            tensors = {name: t for name, t in state[index].items() if isinstance(t, Tensor) and t.dim()}
            state[index] = state[index] | {name: convert(t, *part) for name, t in tensors.items()}
    return saved | {"state": state}


def _gathered(tensor: Tensor, split: Split, ranks: Ranks) -> Tensor | None:
    if tensor.shape != split.local_shape:
        raise ValueError(
            "the optimiser's state is not shaped like the weights, so it cannot be gathered from a sharded model; "
            "pass save_only_model=True, or use an optimiser such as AdamW"
        )
    return gather_whole(tensor, split, ranks)


def _own_part(tensor: Tensor, split: Split, ranks: Ranks) -> Tensor:
    if tensor.shape != split.shape:
        raise ValueError("the checkpoint's optimiser state is not shaped like the whole weights, so it cannot be split")
    return split.take(tensor, ranks.rank)
