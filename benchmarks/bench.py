"""Where the cases run, and what all those that run a model ask of it."""

from __future__ import annotations

import timeit
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import fxfuse
from fxfuse.codegen.kernel import kernel_for
from fxfuse.codegen.tiles import Sizes, Tile
from fxfuse.runtime.accuracy import compare
from fxfuse.runtime.devices import Device, Interpreter, device_for
from fxfuse.runtime.offline import TARGETS
from fxfuse.runtime.schedules import Launch
from testbed import models
from testbed.checks import require
from testbed.settings import DTYPES, default_dtype


@dataclass(frozen=True)
class Bench:
    """A GPU with models at their real widths, or the interpreter with tiny ones."""

    gpu: bool
    caches: Path = Path("gpu-check/caches")  # of the timed contenders

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", 0) if self.gpu else torch.device("cpu")

    @property
    def tiny(self) -> bool:
        """A simulated GPU computes on the CPU too."""
        return not self.gpu or torch.cuda.get_device_name(self.device).startswith("Simulated")

    @property
    def compiler(self) -> str:
        """Inductor takes a minute for each graph on a CPU."""
        return "inductor" if self.gpu else "eager"

    @property
    def keeps_times(self) -> bool:
        """The interpreter's times mean nothing, so they are not even stored."""
        return self.gpu

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize(self.device)

    @property
    def runner(self) -> Device:
        """Either way, it offers a GPU's tiles."""
        return device_for(self.device) if self.gpu else InterpretedH100()

    def kernel_ms(self, run: Callable[[], object]) -> float:
        """On a GPU, by the tuner's timer: inside a CUDA graph, and with L2 emptied before each run."""
        return self.runner.time(run) if self.gpu else 1e3 * timeit.timeit(run, number=1)

    def build(self, name: str, dtype: str, attention: str | None = None, layers: int | None = None) -> Any:
        """Made in `dtype` from the start, as `from_pretrained` does: GPT-J would take 24 GB in fp32."""
        with default_dtype(DTYPES[dtype]), self.device:
            return models.build(name, tiny=self.tiny, layers=1 if self.tiny else layers, attention=attention)


class InterpretedH100(Interpreter):
    def tiles(self, spec: Any, sizes: Sizes) -> list[Tile]:
        return kernel_for(spec).gpu_tiles(sizes, TARGETS["sm_90"])


def require_same(actual: Any, untouched: Any, exact: Any = None, *, who: str = "fxfuse") -> float:
    """Returns the largest error."""
    comparisons = compare(actual, untouched, exact)
    require(comparisons, "the output holds no tensor")
    for c in comparisons:
        require(c.passed, f"{who}, {c.name}: {c.mismatch or f'off by {c.error:.2e}, where {c.allowed:.2e} is allowed'}")
    return max(c.error for c in comparisons)


def require_generated(seen: Sequence[Launch], kernels: str) -> dict[str, int]:
    """Returns the launches by skeleton. Under "auto" the vendor's library may win any matmul or attention."""
    counts = Counter(launch.spec.skeleton for launch in seen)
    require(counts, "no generated kernel ran")
    for skeleton in ("matmul", "attention") if kernels == "triton" else ():
        require(counts[skeleton], f"no generated {skeleton} kernel ran")
    return dict(counts)


def require_no_setback(report: fxfuse.Report) -> None:
    for remark in report.remarks:
        lost_a_schedule = "was dropped" in remark.reason or "no memory to tune" in remark.reason
        require(remark.kind != "failed" and not lost_a_schedule, f"{remark.module}: {remark.reason}")
