"""Asks torch how many tensors share a storage, and whether anything has requested a writable pointer to it."""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from fxfuse.private import storage_of
from fxfuse.private.names import exists, find, used_in

_MARK = "_fxfuse_mark"
_is_copy_on_write = find("torch._C._is_cow_tensor")
_ATTRIBUTES = (find("torch.UntypedStorage._cdata"),)  # read from an instance below


def count_sharers(tensor: Tensor) -> int:
    """Counts the tensors on this tensor's storage, itself included. A NumPy array or a DLPack capsule counts as one."""
    storage = tensor.untyped_storage()  # this object holds a reference too
    return torch._C._storage_Use_Count(storage._cdata) - 1


def with_aliases(tensors: Iterable[Tensor]) -> set[int]:
    """Returns the ids of those `tensors` whose storage some other Python tensor shares.

    The views that autograd has saved for a backward pass do not count, since they are not Python objects.
    """
    given = {id(each): each for each in tensors if _is_plain(each)}
    known = Counter(map(storage_of, given.values()))
    shared = [each for each in given.values() if count_sharers(each) > known[storage_of(each)]]
    others = set()
    for each in gc.get_objects() if shared else ():
        if _is_plain(each) and id(each) not in given:
            with contextlib.suppress(RuntimeError):  # a tensor inside a function transform has no storage
                others.add(storage_of(each))
    return {id(each) for each in shared if storage_of(each) in others}


def _is_plain(value: Any) -> bool:
    return (type(value) is Tensor or type(value) is torch.nn.Parameter) and value.layout == torch.strided


@functools.cache
def can_mark() -> bool:
    return all(map(exists, used_in(Path(__file__))))


def mark(tensor: Tensor) -> object | None:
    """Returns a token that `mark_of` gives until anything asks for a writable pointer to the tensor's storage.

    The storage becomes copy-on-write. With the clone gone, a write ends that state and neither copies nor moves it.
    Returns None for memory that torch did not allocate, such as a mapped file's.
    """
    if not _is_copy_on_write(tensor):
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:
            return None
        storage = tensor.untyped_storage()
        vars(storage).update({_MARK: object(), "resize_": functools.partial(_resize, weakref.ref(storage))})
    return mark_of(tensor)


def mark_of(tensor: Tensor) -> object | None:
    return vars(tensor.untyped_storage()).get(_MARK) if _is_copy_on_write(tensor) else None


def _resize(reference: weakref.ref[UntypedStorage], size: int) -> UntypedStorage:
    """Resizes a storage, as FSDP does, after ending copy-on-write. Otherwise torch 2.14 fails on every later write."""
    storage = reference()
    assert storage is not None
    storage.data_ptr()
    return UntypedStorage.resize_(storage, size)
