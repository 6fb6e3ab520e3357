"""`fxfuse kernels`: each distinct kernel of a model, compiled for a GPU that need not be there."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rich.table import Table

from fxfuse.cli.flags import Request, check_choice
from fxfuse.cli.inspect import traced
from fxfuse.cli.subject import META, load_subject
from fxfuse.cli.terminal import Terminal, counted, table
from fxfuse.codegen.launch import Call
from fxfuse.codegen.tiles import Sizes, Tile
from fxfuse.integrations.errors import BadInput
from fxfuse.ir.specs import KernelSpec
from fxfuse.journal import Use
from fxfuse.options import Options, has_triton
from fxfuse.remarks import printable
from fxfuse.runtime.offline import SHARED_BYTES, Absent, Compiled, compile_launch


@dataclass(frozen=True)
class Kernel:
    """One spec at one set of sizes, with the calls that it serves."""

    compiled: Compiled
    sizes: Sizes
    uses: list[Use]

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(remark.module for use in self.uses for remark in use.remarks))


def show_kernels(
    terminal: Terminal, request: Request, options: Options, target: str, *, as_json: bool, with_source: bool
) -> None:
    check_choice("--target", target, SHARED_BYTES)
    if not has_triton():
        raise BadInput(
            "compiling kernels needs Triton, which is not installed",
            "Install it (Linux only). `fxfuse inspect` works without it.",
        )
    subject = load_subject(terminal, request, META)
    journal = traced(terminal, subject, options)
    for remark in journal.report().remarks:
        if remark.kind == "failed" or remark.rule == "graph":
            terminal.notice(f"A part of the model has no kernels here: {remark.reason}")
    kernels = _compile(terminal, journal.uses, target)
    if as_json:
        terminal.json(model=request.model, target=target, kernels=[_record(kernel) for kernel in kernels])
        return
    if with_source:
        for source in dict.fromkeys(kernel.compiled.source for kernel in kernels):
            served = [module for kernel in kernels if kernel.compiled.source == source for module in kernel.modules]
            terminal.result(f"# Serves {_folded(served)}")
            terminal.source(source)
    terminal.result(str(subject))
    terminal.result()
    if not kernels:
        terminal.result("Nothing is fused, so there are no kernels.")
        return
    terminal.result(_table(kernels))
    terminal.result()
    terminal.result(
        f"{counted(len(kernels), 'kernel')} for {target}, with default tiles. Spills and shared memory are in bytes; "
        f"a block may use {SHARED_BYTES[target]:,}."
    )


def _compile(terminal: Terminal, uses: Iterable[Use], target: str) -> list[Kernel]:
    alike: dict[tuple[KernelSpec, Sizes], tuple[Call, Tile, list[Use]]] = {}
    gpu = Absent(target)
    for use in uses:
        if all(tensor.numel() for tensor in use.tensors):  # an empty call launches nothing
            for call, tile in gpu.launches(use.op.spec, use.tensors):
                alike.setdefault((call.spec, call.sizes), (call, tile, []))[2].append(use)
    kernels = []
    for number, (call, tile, served) in enumerate(alike.values(), 1):
        with terminal.progress(f"Compiling kernel {number} of {len(alike)} for {target}"):
            kernels.append(Kernel(compile_launch(call, tile, target), call.sizes, served))
    return kernels


def _record(kernel: Kernel) -> dict[str, Any]:
    compiled, sizes = kernel.compiled, kernel.sizes
    return {
        "name": compiled.name,
        "modules": kernel.modules,
        "calls": len(kernel.uses),
        "sizes": {"batches": sizes.batches, "rows": sizes.rows, "columns": sizes.columns, "depth": sizes.depth},
        "tile": str(compiled.tile),
        "registers": compiled.registers,
        "spill_bytes": compiled.spill_bytes,
        "shared_bytes": compiled.shared_bytes,
        "tensor_cores": compiled.tensor_cores,
        "source": compiled.source,
    }


def _table(kernels: Iterable[Kernel]) -> Table:
    numbers = ("calls", "registers", "spills", "shared")
    made = table("kernel", "sizes", "tile", *numbers, "tensor cores", "modules", numbers=numbers)
    for kernel in kernels:
        compiled = kernel.compiled
        counts = (len(kernel.uses), compiled.registers, compiled.spill_bytes, compiled.shared_bytes)
        made.add_row(
            compiled.name,
            _extent(kernel.sizes),
            str(compiled.tile),
            *(f"{count:,}" for count in counts),
            "yes" if compiled.tensor_cores else "no",
            printable(_folded(kernel.modules)),
        )
    return made


def _extent(sizes: Sizes) -> str:
    return "x".join(",".join(map(str, axis)) for axis in ((sizes.rows,), sizes.columns, sizes.depth) if axis)


def _folded(modules: Iterable[str]) -> str:
    """Like layers as one path with a `*`."""
    alike: dict[str, set[str]] = defaultdict(set)
    for module in modules:
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", module)].add(module)
    return ", ".join(pattern if len(paths) > 1 else paths.pop() or "the model" for pattern, paths in alike.items())
