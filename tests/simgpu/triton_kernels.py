"""Gives values to Triton's launches, Inductor's included: the kernel's source runs in the interpreter."""

import functools

from tests.simgpu import DRY
from tests.simgpu.streams import enqueue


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
    """What the compiled code sees: an address for a tensor, and the constants that it was specialised on."""
    seen = {}
    for index, (name, argument) in enumerate(zip(source.fn.arg_names, arguments, strict=False)):
        value = argument.data_ptr() if hasattr(argument, "data_ptr") else argument
        for attribute, divisor in source.attrs.get((index,), ()):
            if attribute == "tt.divisibility" and (index,) not in source.constants and value % divisor:
                raise RuntimeError(f"{source.name} was compiled for a {name} that {divisor} divides, and got {value}")
        seen[name] = value
    return seen | {source.fn.arg_names[index]: value for (index,), value in source.constants.items()}
