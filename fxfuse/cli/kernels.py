"""`fxfuse kernels`: each distinct kernel of a model, compiled for a GPU that need not be there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.table import Table

from fxfuse.cli.files import write
from fxfuse.cli.flags import Request, check_choice
from fxfuse.cli.subject import load_subject, traced
from fxfuse.cli.terminal import Terminal
from fxfuse.codegen.kernel import Call, Spec
from fxfuse.codegen.tiles import Sizes, Tile
from fxfuse.frontend import abilities
from fxfuse.inspection.launches import launches_of
from fxfuse.inspection.standalone import as_script
from fxfuse.integrations.checkpoints import META
from fxfuse.integrations.errors import BadInput
from fxfuse.options import Options, has_triton
from fxfuse.passes.history import OpCall
from fxfuse.reports.text import counted, folded_paths, printable, table
from fxfuse.runtime.offline import TARGETS, Compiled, compile_launch


@dataclass(frozen=True)
class Kernel:
    """One spec at one set of sizes, with the calls that it serves."""

    compiled: Compiled
    call: Call
    uses: list[OpCall]

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(remark.module for use in self.uses for remark in use.remarks))


def show_kernels(
    terminal: Terminal,
    request: Request,
    options: Options,
    target: str,
    folder: Path | None,
    *,
    as_json: bool,
    with_source: bool,
) -> None:
    check_choice("--target", target, TARGETS)
    if not has_triton():
        raise BadInput(
            "compiling kernels needs Triton, which is not installed",
            "Install it (Linux only). `fxfuse inspect` works without it.",
        )
    abilities.require(abilities.KERNELS)
    subject = load_subject(terminal, request, META)
    found = traced(terminal, subject, options, dynamic=request.dynamic)
    terminal.note_unfused(found.report().remarks)
    kernels = _compile(terminal, found.uses, target)
    by_name: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        by_name[kernel.compiled.name].append(kernel)
    if folder is not None:
        for name, same in by_name.items():
            write(folder / f"{name}.py", as_script([(each.call, each.compiled.tile) for each in same], _served(same)))
        terminal.notice(f"Wrote {counted(len(by_name), 'file')} to {folder}")
    if as_json:
        terminal.json(model=request.model, target=target, kernels=[_record(kernel) for kernel in kernels])
        return
    for same in by_name.values() if with_source else ():
        terminal.result(f"# Serves {_served(same)}")
        terminal.source(same[0].compiled.source)
    ending = (
        f"{counted(len(kernels), 'kernel')} for {target}, with default tiles. Spills and shared memory are in bytes; "
        f"a block may use {TARGETS[target].shared_bytes:,}."
    )
    terminal.paragraphs(
        str(subject), *([_table(kernels), ending] if kernels else ["Nothing is fused, so there are no kernels."])
    )


def _compile(terminal: Terminal, uses: Iterable[OpCall], target: str) -> list[Kernel]:
    alike: dict[tuple[Spec, Sizes], tuple[Call, Tile, list[OpCall]]] = {}
    for use in uses:
        for call, tile in launches_of(use, target):
            alike.setdefault((call.spec, call.sizes), (call, tile, []))[2].append(use)
    with terminal.progress(f"Compiling {counted(len(alike), 'kernel')} for {target}"):
        return [Kernel(compile_launch(call, tile, target), call, served) for call, tile, served in alike.values()]


def _record(kernel: Kernel) -> dict[str, Any]:
    compiled, sizes = kernel.compiled, kernel.call.sizes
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
            _extent(kernel.call.sizes),
            str(compiled.tile),
            *(f"{count:,}" for count in counts),
            "yes" if compiled.tensor_cores else "no",
            printable(_served([kernel])),
        )
    return made


def _extent(sizes: Sizes) -> str:
    return "x".join(",".join(map(str, axis)) for axis in ((sizes.rows,), sizes.columns, sizes.depth) if axis)


def _served(kernels: Iterable[Kernel]) -> str:
    return folded_paths(module or "the model" for kernel in kernels for module in kernel.modules)
