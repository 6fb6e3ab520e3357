"""Picks the few schedules that are worth compiling, by a simple model of the device and by what is already compiled."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from fxfuse.codegen.kernel import Call, Launcher, Schedule
from fxfuse.codegen.tiles import blocks

# Estimates for one multiprocessor of a recent data-centre GPU, in each clock cycle. Only their ratios matter.
_LOADED_BYTES, _MEMORY_BYTES = 40.0, 14.0  # what it can load, and its share of what the memory delivers
_FLOPS_TALL, _FLOPS_SHORT, _FLOPS_SCALAR = 4096.0, 2048.0, 256.0  # in tiles of 64 rows, in lower ones, and in fp32

LENGTH = 3
MARGIN = 1.3  # a schedule whose estimate is this many times the best one's is taken to be unable to win


def cycles(call: Call, schedule: Schedule, multiprocessors: int) -> float:
    """Estimates the time of the busiest multiprocessor, or that of reading the call's tensors if that is longer."""
    assert schedule.tile is not None
    tile, work = schedule.tile, call.kernel.work(call.sizes, schedule.tile)
    if work is None:
        return 1.0
    is_scalar = tile.m == 1 or call.sizes.element_bytes == 4
    flops = _FLOPS_SCALAR if is_scalar else _FLOPS_TALL if tile.m >= 64 else _FLOPS_SHORT
    busiest = blocks(call.programs(tile), multiprocessors) * max(work.loaded / _LOADED_BYTES, work.flops / flops)
    return max(busiest, work.distinct / (_MEMORY_BYTES * multiprocessors))


def borrowable(device: Launcher, call: Call) -> list[Schedule]:
    """Returns the schedules of the same kernel at other numbers of rows. They are correct for this call too."""
    lists = (device.tiles(call.spec, replace(call.sizes, rows=rows)) for rows in (16, 32, 64, 128, 1024))
    tiles = dict.fromkeys(tile for tiles in lists for tile in tiles)
    return [schedule for tile in tiles for schedule in call.kernel.schedules(call, [tile])]


def shortlist(
    call: Call, own: Sequence[Schedule], compiled: Collection[Schedule], multiprocessors: int
) -> list[Schedule]:
    """Returns those of the `compiled` schedules that may win, or else the default and the most promising of `own`."""
    estimates = {schedule: cycles(call, schedule, multiprocessors) for schedule in (*own, *compiled)}
    limit = MARGIN * min(estimates.values())
    if reused := [schedule for schedule in compiled if estimates[schedule] <= limit]:
        return reused[:LENGTH]
    promising = sorted((schedule for schedule in own[1:] if estimates[schedule] <= limit), key=estimates.__getitem__)
    # The model does not know what a launch costs, so it cannot choose between one launch and several.
    other_kind = [schedule for schedule in promising if schedule.is_staged != own[0].is_staged]
    return list(dict.fromkeys([own[0], *other_kind[:1], *promising]))[:LENGTH]
