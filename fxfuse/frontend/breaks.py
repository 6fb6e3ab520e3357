"""Records Dynamo's graph breaks, and the modules that they leave outside every graph."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fxfuse.frontend.compile_log import CompileLog
from fxfuse.private import checkpoints, dynamo
from fxfuse.reports.remarks import GraphBreak, Remark

_UNCAPTURED = "no captured graph holds it: it runs between graph breaks, or not at all"
_IN_CHECKPOINT = "an activation checkpoint has a graph break inside, so Dynamo compiles none of it"
_BRANCH = "Python branches on the value of a tensor"
_REASONS = {  # by the start of Dynamo's own reason
    "generic_jump": _BRANCH,
    "Data-dependent branching": _BRANCH,
    "step_unsupported": "Dynamo cannot trace this statement",
}
LIBRARY_FOLDERS = tuple(os.path.join(os.path.dirname(file), "") for file in (torch.__file__, os.path.dirname(__file__)))
_NEVER_FUSED = (nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass
class BreakRecorder:
    places: list[GraphBreak] = field(default_factory=list)
    _in_checkpoints: dict[str, None] = field(default_factory=dict)  # the `file:line` of each

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with checkpoints.breaks_inside() as stacks:
            try:
                with dynamo.graph_breaks() as found:
                    yield
            finally:
                # DDPOptimizer records its cuts as breaks.
                self.places += [_graph_break(*each) for each in found if not each[0].startswith("DDPOptimizer")]
                self._in_checkpoints |= dict.fromkeys(map(_source, stacks))

    def write_to(self, log: CompileLog) -> None:
        log.add_breaks(self.places)
        log.note(Remark("declined", "checkpoint", "", source, _IN_CHECKPOINT) for source in self._in_checkpoints)


def own_weights(module: nn.Module) -> dict[int, int]:
    """Maps the id of each of the module's own parameters that a kernel might read to its number of axes."""
    return {} if isinstance(module, _NEVER_FUSED) else {id(p): p.dim() for p in module.parameters(recurse=False)}


def uncaptured(weights: Mapping[str, Mapping[int, int]], captured: set[int]) -> list[Remark]:
    """Returns a remark on each module with no weight in `captured`. `weights` maps paths to `own_weights`."""
    return [
        Remark("declined", "projection" if max(own.values()) > 1 else "norm", path, "", _UNCAPTURED)
        for path, own in weights.items()
        if own and captured.isdisjoint(own)
    ]


def _graph_break(reason: str, stack: Sequence[Any]) -> GraphBreak:
    headline = re.split(r"\s*\n", reason.strip())[0]
    reworded = (ours for start, ours in _REASONS.items() if headline.startswith(start))
    return GraphBreak(_source(stack), next(reworded, headline))


def _source(stack: Sequence[Any]) -> str:
    own = [f"{frame.filename}:{frame.lineno}" for frame in stack if not frame.filename.startswith(LIBRARY_FOLDERS)]
    return own[-1] if own else ""
