"""`fxfuse inspect --ranks`: what `shard` would do, and what each rank would then hold and send."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from rich.console import RenderableType

from fxfuse.cli.subject import Subject
from fxfuse.cli.terminal import Terminal
from fxfuse.integrations.errors import BadInput
from fxfuse.integrations.quantised_tensors import quantised_parameters
from fxfuse.reports.remarks import Remark
from fxfuse.reports.report import Report
from fxfuse.reports.text import counted, folded_paths, printable, table, unnumbered
from fxfuse.sharding.plan import Block
from fxfuse.sharding.planner import make_plan

_UNITS = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


@dataclass(frozen=True)
class Costs:
    """The memory and traffic of a sharding plan, for one forward call in which a token passes every block."""

    ranks: int
    blocks: list[Block]
    splits: dict[str, dict[str, object]]
    remarks: list[Remark]
    weight_bytes: int
    weight_bytes_per_rank: int
    cache_bytes_per_token: int
    cache_bytes_per_token_per_rank: int
    all_reduces: int
    all_reduce_bytes_per_token: int
    sent_bytes_per_token_per_rank: int  # in a ring, which sends 2(n - 1)/n of what it reduces


def plan_costs(terminal: Terminal, subject: Subject, ranks: int, *, own_inputs: bool) -> Costs:
    model = subject.model
    if found := next(quantised_parameters(model), None):
        raise BadInput(f"{found[0]} is quantised by {found[1]}, so it cannot be sharded", "Leave out --ranks.")
    with terminal.progress(f"Planning for {counted(ranks, 'rank')}"):
        try:
            plan = make_plan(model, ranks, *((subject.args, subject.kwargs) if own_inputs else ((), {})))
        except ValueError as error:
            raise BadInput(str(error), "Pass another number of --ranks, or leave it out.") from error
    own = {
        name: math.prod(plan.splits[name].local_shape) * p.element_size() if name in plan.splits else p.nbytes
        for name, p in model.named_parameters()
    }
    reduced = sum(block.reduced_bytes * block.calls for block in plan.blocks)
    return Costs(
        ranks=ranks,
        blocks=plan.blocks,
        splits={
            name: {"axis": split.axis, "shape": split.shape, "shape_per_rank": split.local_shape}
            for name, split in sorted(plan.splits.items())
        },
        remarks=plan.remarks,
        weight_bytes=sum(parameter.nbytes for parameter in model.parameters()),
        weight_bytes_per_rank=sum(own.values()),
        cache_bytes_per_token=plan.cache_bytes[0],
        cache_bytes_per_token_per_rank=plan.cache_bytes[1],
        all_reduces=sum(block.calls for block in plan.blocks if block.reduced_bytes),
        all_reduce_bytes_per_token=reduced,
        sent_bytes_per_token_per_rank=2 * (ranks - 1) * reduced // ranks,
    )


def described(costs: Costs) -> list[RenderableType | list[str]]:
    alike = defaultdict(list)
    for block in costs.blocks:
        alike[replace(block, module=unnumbered(block.module))].append(block.module)
    titles = (f"plan for {counted(costs.ranks, 'rank')}", "module", "count", "each rank has", "all-reduce per token")
    blocks = table(*titles, numbers=("count",))
    for block, paths in alike.items():
        reduced = _amount(block.reduced_bytes) if block.reduced_bytes else "joins the next"
        blocks.add_row(block.kind, printable(folded_paths(paths)), str(len(paths)), block.detail, reduced)
    lines = [
        f"Memory per rank: {_amount(costs.weight_bytes_per_rank)} of the {_amount(costs.weight_bytes)} of weights."
    ]
    if costs.cache_bytes_per_token:
        own, whole = map(_amount, (costs.cache_bytes_per_token_per_rank, costs.cache_bytes_per_token))
        lines.append(f"KV cache per rank: {own} of {whole} per token.")
    all_reduces = counted(costs.all_reduces, "all-reduce")
    lines.append(
        f"Exchanged per token: {costs.all_reduce_bytes_per_token:,} bytes in {all_reduces}, "
        f"for which a rank in a ring sends {costs.sent_bytes_per_token_per_rank:,} bytes."
    )
    lines.append("These are counts, not measurements. Activations come on top.")
    return [*([blocks] if alike else []), *([Report(costs.remarks)] if costs.remarks else []), lines]


def _amount(count: int) -> str:
    return next((f"{count / size:,.1f} {unit}" for unit, size in _UNITS if count >= size), f"{count} bytes")
