"""A GPU for the tuner to talk to: kernels run in the interpreter, and the test says what they cost."""

import torch

from fxfuse.codegen.tiles import Tile
from fxfuse.runtime.devices import Interpreter

DEFAULT, SECOND, THIRD = TILES = Tile(16, 32, 32), Tile(32, 32, 32), Tile(64, 32, 32)


class StandIn:
    """`costs` are in milliseconds by tile, and under None for a run that launches no tile of `TILES`."""

    def __init__(self):
        self.costs = {DEFAULT: 3.0, SECOND: 1.0, THIRD: 2.0, None: 9.0}
        self.name = "Stand-in"
        self.offered = list(TILES)
        self.faults = {}
        self.capturing = False
        self.launched = []
        self.timed = []

    def tiles(self, spec, sizes):
        return Interpreter().tiles(spec, sizes) if spec.skeleton == "row" else self.offered

    def launch(self, source, call, tile):
        self.launched.append(tile)
        self.faults.get(tile, Interpreter().launch)(source, call, tile)

    def identity(self):
        return self.name

    def can_time(self):
        return not self.capturing

    def time(self, run):
        assert not self.capturing
        before = len(self.launched)
        run()
        tile = next((tile for tile in self.launched[before:] if tile in TILES), None)
        self.timed.append(tile)
        return self.costs[tile]


def refuses_to_compile(source, call, tile):
    raise RuntimeError("out of resource: shared memory")


def runs_out_of_memory(source, call, tile):
    raise torch.OutOfMemoryError("out of memory")


def stores_nothing(source, call, tile):
    pass


def swaps_rows(source, call, tile):
    Interpreter().launch(source, call, tile)
    call.outputs[0].copy_(call.outputs[0].flip(-2))
