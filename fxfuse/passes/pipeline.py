"""The sequence of passes that turns a captured graph into one that calls generated kernels."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch.fx import Graph, GraphModule, Node

from fxfuse.codegen.kernel import Spec
from fxfuse.options import Options
from fxfuse.passes.canonicalise import canonicalise
from fxfuse.passes.checkpoints import in_checkpoints
from fxfuse.passes.counters import batch_counters
from fxfuse.passes.describe import describe, remark
from fxfuse.passes.edit import Builder, remove_dead
from fxfuse.passes.group import group
from fxfuse.passes.hand_over import call_op, hand_over
from fxfuse.passes.history import History, OpCall
from fxfuse.passes.leftovers import left_to_torch
from fxfuse.passes.logits import drop_logits
from fxfuse.passes.lookups import batch_tables, embedding_sums, per_layer_tables
from fxfuse.passes.lower import lower
from fxfuse.passes.lower.loss import call_with_labels
from fxfuse.passes.modes import reattach_views
from fxfuse.passes.padding import skip_padding
from fxfuse.passes.precision import Precision
from fxfuse.passes.recognise import recognise
from fxfuse.passes.summarise import summarise
from fxfuse.patterns.loss import find_losses
from fxfuse.patterns.nodes import first_input, is_returned, value
from fxfuse.patterns.projections import Linear
from fxfuse.private import hint
from fxfuse.reports.remarks import Remark
from fxfuse.reports.text import counted, summary
from fxfuse.runtime.garbage_collector import collection_paused
from fxfuse.runtime.ops import Op, Policy, kernels_on, op_for, why_too_old
from fxfuse.weights.extra_inputs import ExtraInputs
from fxfuse.weights.state import WeightState


@dataclass
class Outcome:
    remarks: list[Remark] = field(default_factory=list)
    uses: list[OpCall] = field(default_factory=list)
    kept_apart: list[int] = field(default_factory=list)  # indices of the inputs that are assumed not to alias
    history: History | None = None
    trains: bool = False
    repeats_writes: bool = False  # whether the backward pass must recompute a checkpoint's writes
    extra_inputs: ExtraInputs = field(default_factory=ExtraInputs)  # inputs added by the passes

    @property
    def losses(self) -> set[Any]:
        """The ops of the heads that are fused with their loss."""
        return {use.op.overload for use in self.uses if getattr(use.op.spec, "loss", None)}


@dataclass
class _Calls:
    """Adds one fusion group's ops to the graph, and records them in `uses`."""

    policy: Policy
    remarks: tuple[Remark, ...]
    uses: dict[Node, OpCall] = field(default_factory=dict)

    def __call__(
        self, spec: Spec, tensors: list[Node], new: Builder, extras: Sequence[Node] | None = None
    ) -> list[Node]:
        """Adds the op for `spec` and returns its outputs. `extras` are the amaxes of an op that trains in FP8."""
        op = op_for(spec, self.policy if extras is None else replace(self.policy, differentiable=True))
        outputs = call_op(op, tensors, new, extras or ())
        self.uses[outputs[0] if spec.writes_cache else first_input(outputs[0])] = _use(op, self.remarks, tensors)
        return outputs


# With a deep model's trace in memory, one full garbage collection takes as long as all the passes.
@collection_paused()
def fuse(
    gm: GraphModule,
    options: Options,
    weights: WeightState,
    inputs: Sequence[Any],
    *,
    grad_mode: bool | None,
    trains: bool,
    keeps_history: bool = False,
) -> Outcome:
    """Fuses an ATen graph in place. `grad_mode` is its initial grad mode, or None if it needs no gradients."""
    graph, paths = gm.graph, weights.module_paths()
    history = History(gm, paths, wanted=keeps_history)
    outcome = Outcome(history=history if history.wanted else None, trains=trains)

    history.record_graph("capture")
    canonicalise(graph, weights.model, grad_mode, routes="experts" not in options.disable)
    history.record_graph("canonicalise")
    position = {node: index for index, node in enumerate(graph.nodes)}
    found = recognise(graph, position, options.disable, trains=grad_mode is not None)
    heads = {match.root for match in found.rules if isinstance(match, Linear)}
    for each_loss in find_losses(graph, heads) if trains else ():  # without gradients, Inductor copies no logits
        found.add(each_loss, "loss", options.disable)
    if options.compiler == "inductor":
        found.reserved |= embedding_sums(graph)
    tables = per_layer_tables(found.attention_inputs.values()) if options.compiler == "inductor" else set()
    precision = Precision(graph, inputs, options, weights, trains=trains)
    precision.choose(found, paths)
    groups = group(graph, position, found)
    found.misses += left_to_torch(graph, groups, found, paths)
    if not options.keep_logits:
        drop_logits(graph, groups)
    history.record_graph("group")

    current: dict[Node, Node] = {}
    uses: dict[Node, OpCall] = {}
    summary_of = functools.cache(lambda mask: summarise(mask, current, trains=grad_mode is not None))
    checkpointed = set(in_checkpoints(graph))
    for each in groups:
        root = each.parts[0].root
        policy = Policy(_kernels(options, value(root).device), options.strict, grad_mode is not None, options.tune)
        if trains and "recompute" not in options.disable and root not in checkpointed:  # which keeps nothing anyway
            policy = replace(policy, recomputes=True, is_returned=any(map(is_returned, each.nodes)))
        attention = found.attention_inputs.get(each.parts[0].matches[0])
        mask = attention.mask if attention else None
        try:
            remarks = tuple(
                remark("fused", found.rules[match], match.root, describe(each, part, match, mask), paths)
                for part in each.all_parts
                for match in part.matches
            )
            # PyTorch's own ops cannot skip keys, so they keep the mask as it is.
            lowered = lower(each, position, summary_of(mask) if mask and policy.kernels != "torch" else None)
            calls, linears = _Calls(policy, remarks), [match for match in each.matches if isinstance(match, Linear)]
            call = functools.partial(precision.call, calls, linears) if "precision" in root.meta else calls
            call = functools.partial(call_with_labels, call, loss) if (loss := each.parts[0].loss) else call
            hand_over(lowered, call, each.nodes, current, trains=grad_mode is not None)
            uses |= calls.uses
            history.record_rewrite([*calls.uses.values()][-1], each, current)
        except Exception as error:
            if options.strict:
                raise
            remarks = tuple(remark("failed", found.rules[m], m.root, summary(error), paths) for m in each.matches)
        outcome.remarks.extend(remarks)
    outcome.remarks.extend(remark(miss.kind, miss.rule, miss.node, miss.reason, paths) for miss in found.misses)
    history.record_remarks(
        [*(m.root for each in groups for m in each.matches), *(m.node for m in found.misses)], outcome.remarks
    )
    history.record_graph("hand-over")
    if options.kernels == "auto":
        reasons = map(why_too_old, dict.fromkeys(value(each.parts[0].root).device for each in groups))
        outcome.remarks += [Remark("declined", "device", "", "", reason) for reason in reasons if reason]

    if grad_mode is not None:
        reattach_views(graph, enabled=grad_mode)
    remove_dead(graph)
    if grad_mode is None:
        outcome.remarks += _skip_padding(graph, uses, options)
        batch_counters(graph)
        batch_tables(graph, tables)
    outcome.uses = list(uses.values())
    outcome.extra_inputs = precision.finish()
    history.record_graph("clean-up")
    graph.lint()
    gm.recompile()
    return outcome


def _skip_padding(graph: Graph, uses: dict[Node, OpCall], options: Options) -> list[Remark]:
    """Also updates `uses`."""
    ops = {node: use.op for node, use in uses.items() if use.op.runs_kernel}
    changed = skip_padding(graph, ops, outputs_wanted=options.padded_outputs)
    for node, op in changed.items():
        uses[node] = _use(op, uses[node].remarks, node.args[0])  # type: ignore[arg-type]
    specs: list[Any] = [op.spec for op in changed.values()]
    if count := sum(len(spec.skips_rows) == len(spec.branches) for spec in specs):
        return [Remark("fused", "padding", "", "", f"{counted(count, 'matmul')} may skip the padded rows")]
    reason = "the padded outputs are computed: there is no padding mask, or an op that mixes the tokens reads them"
    return [Remark("declined", "padding", "", "", reason)] if ops and not options.padded_outputs else []


def _use(op: Op, remarks: tuple[Remark, ...], tensors: Sequence[Node]) -> OpCall:
    return OpCall(op, remarks, tuple(_example(value(node)) for node in tensors))


def _kernels(options: Options, device: torch.device) -> Literal["auto", "triton", "torch"]:
    return kernels_on(device, options.kernels)


def _example(fake: torch.Tensor) -> torch.Tensor:
    sizes, strides = ([hint(n) for n in numbers] for numbers in (fake.shape, fake.stride()))
    return torch.empty_strided(sizes, strides, dtype=fake.dtype, device="meta")
