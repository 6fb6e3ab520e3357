"""Gives values to Triton's launches, Inductor's included: the kernel's source runs in the interpreter."""

import functools
import itertools
from dataclasses import dataclass

from tests.simgpu import DRY
from tests.simgpu.streams import enqueue


@dataclass(frozen=True)
class Argument:
    value: object
    kind: str


def install():
    if DRY:
        return
    from triton.backends.nvidia.driver import CudaLauncher

    build, launch = CudaLauncher.__init__, CudaLauncher.__call__

    def remember_source(self, source, metadata):
        build(self, source, metadata)
        self.source = source

    def launch_and_interpret(self, *args):
        from tests.simgpu import interpreter  # which imports fxfuse, and so cannot be imported along with torch

        launch(self, *args)  # the real launcher checks the arguments and the grid
        grid, stream, arguments = args[:3], args[3], _as_compiled(self.source, args[9:])
        enqueue(functools.partial(interpreter.run, self.source, grid, arguments), stream)

    CudaLauncher.__init__, CudaLauncher.__call__ = remember_source, launch_and_interpret


def _as_compiled(source, arguments):
    """What the compiled code sees: each value with its type, and the constants that it was specialised on.

    A pointer's value is its address. The types of a tuple's items are a tuple of the same class.
    """

    def seen(path, argument, kind):
        if path in source.constants:
            return Argument(source.constants[path], "constexpr")
        if isinstance(kind, tuple):
            items = [seen((*path, place), *pair) for place, pair in enumerate(zip(argument, kind, strict=True))]
            return getattr(kind, "_make", tuple)(items)
        value = argument.data_ptr() if hasattr(argument, "data_ptr") else argument
        for attribute, divisor in source.attrs.get(path, ()):
            if attribute == "tt.divisibility" and value % divisor:
                name = source.fn.arg_names[path[0]]
                raise RuntimeError(f"{source.name} was compiled for a {name} that {divisor} divides, and got {value}")
        return Argument(value, kind)

    pairs = enumerate(itertools.zip_longest(source.fn.arg_names, arguments[: len(source.fn.arg_names)]))
    return {name: seen((index,), given, source.signature.get(name, "constexpr")) for index, (name, given) in pairs}
