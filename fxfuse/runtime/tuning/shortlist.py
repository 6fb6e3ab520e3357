"""Picks the few schedules that are worth compiling, by a simple model of the device and by what is already compiled."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from fxfuse.codegen.kernel import Call, Launcher, Schedule
from fxfuse.codegen.tiles import blocks
from fxfuse.runtime.devices import Gpu

# Estimates for one multiprocessor of a recent data-centre GPU, in each clock cycle. Only their ratios matter.
_LOADED_BYTES, _MEMORY_BYTES = 40.0, 14.0  # what it can load, and its share of what the memory delivers
_LATENCY, _RESIDENT = 800.0, 4  # the cycles that a load takes, and the programs that run side by side
_FLOPS_TALL, _FLOPS_SHORT, _FLOPS_SCALAR = 4096.0, 2048.0, 256.0  # in tiles of 64 rows, in lower ones, and in fp32

LENGTH = 3
_SHORT_CYCLES = 100_000  # a call that takes fewer has little to gain, and gets a shortlist of two
MARGIN = 1.3  # a schedule whose estimate is this many times the best one's is taken to be unable to win
REUSE_MARGIN = 2.0  # the same for one that is compiled already, and so saves the caller a pause


def cycles(call: Call, schedule: Schedule, multiprocessors: int) -> float:
    """Estimates the time of the busiest multiprocessor, or that of reading the call's tensors if that is longer."""
    assert schedule.tile is not None
    tile, work = schedule.tile, call.kernel.work(call.sizes, schedule.tile)
    if work is None:
        return 1.0
    is_scalar = tile.m == 1 or call.sizes.element_bytes == 4
    flops = _FLOPS_SCALAR if is_scalar else _FLOPS_TALL if tile.m >= 64 else _FLOPS_SHORT
    programs = blocks(call.programs(tile), multiprocessors)
    in_flight = min(programs, _RESIDENT) * max(tile.stages - 1, 1) * work.step
    busiest = programs * max(work.loaded / min(_LOADED_BYTES, in_flight / _LATENCY), work.flops / flops)
    merge = 2 * _LATENCY * (tile.splits > 1)
    return max(busiest, work.distinct / (_MEMORY_BYTES * multiprocessors)) + merge


def borrowable(device: Launcher, call: Call) -> list[Schedule]:
    """Returns the schedules of the same kernel at other numbers of rows. They are correct for this call too."""
    lists = (device.tiles(call.spec, replace(call.sizes, rows=rows)) for rows in (16, 32, 64, 128, 1024))
    tiles = dict.fromkeys(tile for tiles in lists for tile in tiles)
    return [schedule for tile in tiles for schedule in call.kernel.schedules(call, [tile])]


def shortlist(call: Call, own: Sequence[Schedule], earlier: Sequence[Schedule], gpu: Gpu) -> list[Schedule]:
    """Returns the few schedules to time. `earlier` are those that passed in like buckets, the nearest winner first.

    The first bucket gets the default and the most promising of `own`. A later one compiles at most one new kernel, and
    only if all that are compiled seem much slower.
    """
    offered = dict.fromkeys([*own, *borrowable(gpu, call)] if earlier else own)
    estimates = {schedule: cycles(call, schedule, gpu.hardware.multiprocessors) for schedule in offered}
    best = min(estimates[schedule] for schedule in own)
    promising = sorted((each for each in own[1:] if estimates[each] <= MARGIN * best), key=estimates.__getitem__)
    if not earlier:
        # The model does not know what a launch costs, so it cannot choose between one launch and several.
        other_kind = [schedule for schedule in promising if schedule.is_staged != own[0].is_staged]
        return list(dict.fromkeys([own[0], *other_kind[:1], *promising]))[: LENGTH - (best < _SHORT_CYCLES)]
    kernels = list(dict.fromkeys(map(_kernel, earlier)))
    if not any(_kernel(each) in kernels and estimates[each] <= REUSE_MARGIN * best for each in offered):
        kernels = [_kernel(own[0] if estimates[own[0]] <= MARGIN * best else promising[0])]
    usable = (each for kernel in kernels for each in offered if _kernel(each) == kernel)
    return [schedule for schedule in usable if estimates[schedule] <= REUSE_MARGIN * best][:LENGTH]


def _kernel(schedule: Schedule) -> Hashable:
    """Returns what Triton compiles a schedule for, which does not include the number of splits."""
    assert schedule.tile is not None
    return replace(schedule.tile, splits=min(schedule.tile.splits, 2)), schedule.is_staged
