"""Lets other threads go on sampling while a CUDA graph is captured."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxfuse.private.names import find

TorchDispatchMode: Any = find("torch.utils._python_dispatch.TorchDispatchMode")


@contextlib.contextmanager
def capture_on_copy(generator: torch.Generator) -> Iterator[None]:
    """Makes a capture that begins in the block take a copy of the generator's state.

    torch 2.11 forbids other uses of the state that a capture has taken, and for good if the capture fails. It takes the
    state, allocates two tensors and then marks the state as captured, all without the GIL. The original must be back
    before that mark, so it is put back in the first allocation. Later releases keep a state for each capture.
    """
    if torch.__version__ >= (2, 12):  # type: ignore[operator]
        yield
        return
    original, waiting = generator.graphsafe_get_state(), [generator.clone_state()]

    def put_back() -> None:
        if waiting:
            copy = waiting.pop()
            original.set_state(copy.get_state())  # another thread may have drawn from the copy
            generator.graphsafe_set_state(original)

    generator.graphsafe_set_state(waiting[0])
    try:
        with _BeforeEachOp(put_back):
            yield
    finally:
        put_back()


class _BeforeEachOp(TorchDispatchMode):
    def __init__(self, step: Callable[[], None]) -> None:
        super().__init__()
        self._step = step

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._step()
        return op(*args, **(kwargs or {}))
