"""Writes a model as an ordinary checkpoint. The first rank gathers and writes one file's worth at a time."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module

from fxfuse.checkpoints.checks import check_scales_are_tensors
from fxfuse.checkpoints.files import INDEX, SINGLE
from fxfuse.checkpoints.loading import KEYS, ModelTensor, tensors_of
from fxfuse.integrations.parts import derives_from
from fxfuse.sharding.coordination import all_or_none, gather_whole
from fxfuse.sharding.state import Ranks, ranks_of, saved_tensors
from fxfuse.sharding.whole_state import gather_shards, is_peft_model, shards_in
from fxfuse.weights.meta_device import check_loaded
from fxfuse.weights.quantised import Quantised

MAX_FILE_BYTES = 5 * 10**9
_MIN_FILE_BYTES = 2**25
_ROUNDED = "keep_weights=False freed the original weights, so their quantised values are saved, in the original dtype"
_HOLDS_ADAPTER = (
    "the model holds a PEFT adapter, so only fxfuse.load into a model with that adapter can open this checkpoint; "
    "for from_pretrained, call model.save_pretrained, or merge the adapter first"
)
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def save(model: Module, path: str | os.PathLike[str]) -> None:
    ranks, target = ranks_of(model), Path(path).expanduser()
    writes, is_file = ranks is None or ranks.rank == 0, target.suffix == ".safetensors"
    is_adapted = is_peft_model(model)
    folder, scratch = target.parent if is_file else target, None
    try:
        with all_or_none(ranks):
            check_loaded(model)
            if not is_adapted:
                check_scales_are_tensors(model, "call save_pretrained, or torch.save on its state_dict")
            tensors = [entry for entry in tensors_of(model) if entry.is_saved]
            if not is_adapted and any(isinstance(entry.tensor, Quantised) for entry in tensors):
                warnings.warn(_ROUNDED, stacklevel=3)
            if not is_adapted and hasattr(model, "peft_config") and any(".base_layer." in e.names[0] for e in tensors):
                warnings.warn(_HOLDS_ADAPTER, stacklevel=3)
            if writes:
                folder.mkdir(parents=True, exist_ok=True)
                scratch = tempfile.TemporaryDirectory(prefix=".fxfuse-", dir=folder)
        staged = None if scratch is None else Path(scratch.name)
        if is_adapted:
            _write_adapter(model, ranks, staged)
        else:
            batches = [tensors] if is_file else list(_batches(tensors, ranks.size if ranks else 1))
            _write(model, batches, ranks, staged, target.name if is_file else None)
        with all_or_none(ranks):
            if staged is not None:
                _move_in(staged, folder, clears=not (is_file or is_adapted))
    finally:
        if scratch is not None:
            scratch.cleanup()


def _write(
    model: Any, batches: Sequence[Sequence[ModelTensor]], ranks: Ranks | None, folder: Path | None, name: str | None
) -> None:
    places, total = dict[str, str](), 0
    for number, batch in enumerate(batches, 1):
        file = name or (SINGLE if len(batches) == 1 else f"model-{number:05}-of-{len(batches):05}.safetensors")
        whole = [(entry, _gathered(entry, ranks)) for entry in batch]
        with all_or_none(ranks):
            if folder is not None:
                named = _named(model, whole)
                save_file(named, folder / file, metadata={"format": "pt"})
                places |= dict.fromkeys(named, file)
                total += sum(tensor.nbytes for tensor in named.values())
                del named
        del whole
    with all_or_none(ranks):
        if folder is not None and len(batches) > 1:
            index = {"metadata": {"total_size": total}, "weight_map": places}
            (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        if folder is not None and name is None and derives_from(model, "PreTrainedModel"):
            from fxfuse.integrations.weights import save_configs

            save_configs(model, folder)


def _write_adapter(model: Any, ranks: Ranks | None, folder: Path | None) -> None:
    state = saved_tensors(model)
    if ranks is not None:
        state = gather_shards(state, shards_in(model, state), ranks)
    with all_or_none(ranks):
        if folder is not None:
            model.save_pretrained(str(folder), state_dict=state)


def _named(model: Module, whole: Sequence[tuple[ModelTensor, Any]]) -> dict[str, Tensor]:
    keys: Mapping[str, str] = vars(model).get(KEYS, {})
    if not derives_from(model, "PreTrainedModel"):  # `load_state_dict` expects every name of a tied weight
        saved = saved_tensors(model)
        return {n: t if n is entry.names[0] else t.clone() for entry, t in whole for n in entry.names if n in saved}
    from fxfuse.integrations.weights import as_saved, tied_copies

    copies = tied_copies(model)
    named = {min(entry.names, key=lambda name: (name not in keys, name in copies)): tensor for entry, tensor in whole}
    named = {keys[name]: t for name, t in named.items() if name in keys} | as_saved(
        model, {name: tensor for name, tensor in named.items() if name not in keys}
    )
    return {name: tensor.contiguous() for name, tensor in named.items()}


def _gathered(entry: ModelTensor, ranks: Ranks | None) -> Tensor | None:
    """Returns the whole tensor on the CPU of rank 0, and None on the other ranks."""
    own = entry.tensor.dequantised() if isinstance(entry.tensor, Quantised) else entry.tensor.detach()
    if entry.split is None or ranks is None:
        return own.cpu().contiguous() if ranks is None or ranks.rank == 0 else None
    return gather_whole(own, entry.split, ranks)


def _batches(tensors: Sequence[ModelTensor], ranks: int) -> Iterator[list[ModelTensor]]:
    """Groups the tensors into files of whole layers, since transformers may join the tensors of a layer."""
    # With several ranks, gathering one file should add at most half to the memory that a rank holds.

    def size(entry: ModelTensor) -> int:
        return math.prod(entry.shape) * entry.tensor.element_size()

    limit = MAX_FILE_BYTES
    if ranks > 1:
        limit = min(limit, max(sum(size(entry) for entry in tensors if entry.split) // (2 * ranks), _MIN_FILE_BYTES))
    batch: list[ModelTensor] = []
    for _, found in itertools.groupby(tensors, key=lambda entry: re.sub(r"(\.\d+)\..*", r"\1", entry.names[0])):
        layer = list(found)
        if batch and sum(map(size, batch + layer)) > limit:
            yield batch
            batch = []
        batch += layer
    yield batch


def _move_in(staged: Path, folder: Path, *, clears: bool) -> None:
    """Moves the staged files into `folder`. With `clears`, deletes older weight files, which might be read instead."""
    files = [file.relative_to(staged) for file in staged.rglob("*") if file.is_file()]
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
        os.replace(staged / file, folder / file)
    for old in folder.iterdir() if clears else ():
        if _WEIGHT_FILE.fullmatch(old.name) and Path(old.name) not in files:
            old.unlink(missing_ok=True)
