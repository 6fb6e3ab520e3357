"""Runs a model beside the untouched one, for `verify` and `bench`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from rich.table import Table
from rich.text import Text

from fxfuse.api import optimize
from fxfuse.cli.subject import Subject
from fxfuse.cli.terminal import Terminal
from fxfuse.integrations.dequantising import convertible, dequantising, read_in_place, shared
from fxfuse.integrations.errors import BadInput, as_bad_input
from fxfuse.options import Options
from fxfuse.reports.text import counted, escaped, printable, table
from fxfuse.runtime.accuracy import Comparison, compare, in_fp32, tensors_in


@dataclass(frozen=True)
class Baseline:
    """The untouched model's output and, in half precision, that of its fp32 copy."""

    untouched: Any
    exact: Any

    def compare(self, actual: Any) -> list[Comparison]:
        return compare(actual, self.untouched, self.exact)


def baseline_of(terminal: Terminal, subject: Subject, options: Options) -> Baseline:
    name = type(subject.model).__name__
    if linears := read_in_place(subject.model, options):
        terminal.notice(
            f"The reference for {counted(len(linears), 'quantised linear')} is an ordinary linear on the "
            "dequantised weight, not the library's own matmul."
        )
        subject = replace(subject, model=dequantising(subject.model, options))
    with (
        terminal.progress(f"Running the untouched {name}"),
        as_bad_input(f"the untouched {name} fails on its inputs", "Return inputs that suit it from a file.py:factory."),
    ):
        untouched = call(twin(subject.model), subject)
        is_half = any(dtype.itemsize < 4 for dtype in subject.dtypes)
        baseline = Baseline(untouched, in_fp32(convertible(subject.model), *_widened(subject)) if is_half else None)
    if not baseline.compare(untouched):
        raise BadInput(f"{name} returns no tensor to compare", "Return its results from forward.")
    return baseline


def _widened(subject: Subject) -> tuple[Any, Any]:
    """Returns a copy of the inputs in fp32, including the tensors inside a cache."""
    inputs = subject.args, subject.kwargs
    floats = (tensor for _, tensor in tensors_in(inputs) if tensor.is_floating_point())
    return copy.deepcopy(inputs, {id(tensor): tensor.to(torch.float32, copy=True) for tensor in floats})


def call(model: Callable[..., Any], subject: Subject) -> Any:
    """Calls `model` on copies of the inputs with a fixed seed, since it may write to a cache or draw random numbers."""
    args, kwargs = copy.deepcopy((subject.args, subject.kwargs))
    torch.manual_seed(0)
    with torch.no_grad():
        return model(*args, **kwargs)


def twin(model: torch.nn.Module) -> torch.nn.Module:
    """Returns a copy of `model` that shares its parameters, but has buffers of its own."""
    return copy.deepcopy(model, shared(model))


def optimised_twin(model: torch.nn.Module, options: Options) -> torch.nn.Module:
    return optimize(twin(model), **asdict(options))


def errors_table(comparisons: Iterable[Comparison]) -> Table:
    made = table("output", "error", "allowed", "verdict", numbers=("error", "allowed"))
    for one in comparisons:
        made.add_row(printable(one.name), *verdict_cells(one))
    return made


def verdict_cells(one: Comparison) -> tuple[str, str, Text]:
    verdict = "ok" if one.passed else f"MISMATCH: {one.mismatch}" if one.mismatch else "MISMATCH"
    return f"{one.error:.1e}", f"{one.allowed:.1e}", Text(escaped(verdict), "green" if one.passed else "red")
