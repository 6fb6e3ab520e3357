"""Compiles one graph from Dynamo: the passes, then Inductor, then CUDA graphs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxfuse import private
from fxfuse.frontend.compile_log import CompileLog
from fxfuse.options import Options
from fxfuse.passes.assemble import assemble
from fxfuse.passes.buckets import cut_into_buckets, is_eager
from fxfuse.passes.capture import are_apart, rewrite_graph
from fxfuse.passes.checkpoints import run_eagerly
from fxfuse.passes.intermediates import watch_intermediates
from fxfuse.passes.pieces import blocks_per_piece, cut_into_pieces
from fxfuse.passes.pipeline import Outcome
from fxfuse.private import ddp, dynamo, factors, frames, subclasses
from fxfuse.reports.remarks import Remark
from fxfuse.reports.text import summary
from fxfuse.runtime.cuda_graphs.replayer import Replays, plan_replays
from fxfuse.runtime.program import Program
from fxfuse.weights.packing import pack
from fxfuse.weights.quantised import why_no_fp8

# A graph this small has only a few kernels, which compile sooner than Inductor's worker processes start. Its pointwise
# ones are bound by memory at either of the two block sizes that Inductor would compile and time.
_FEW_CALLS = 200
_SHARES_MEMORY = "its inputs share memory, which they did not when it was compiled"
_MAY_BREAK = "the padded outputs are computed, since a graph break may follow (for the backend, set fullgraph=True)"
_BREAKS = "the logits are kept, since a graph break follows"
_REPEATS_WRITES = "the graph runs without Inductor, which would not repeat a checkpoint's writes in the backward pass"


@dataclass(frozen=True)
class Built:
    """All that compiling one graph gave. It refers to no model, so another process can use it."""

    program: Program
    outcome: Outcome
    replays: Replays | None
    factors: dict[int, torch.device]  # the places of the inputs that arrive as floats
    pieces: int = 1
    inlines_overrides: bool = False  # whether Dynamo has inlined the `__torch_function__` of an input
    has_wrappers: bool = False  # whether the graph has a wrapper subclass, whose own must still run


@dataclass(eq=False)
class Compiler:
    """The Dynamo backend: fuses each graph, and hands the result to Inductor."""

    options: Options
    log: CompileLog
    inductor_settings: Mapping[str, Any] = field(default_factory=dict)
    entry: CodeType | None = None  # the code of the function through which `optimize` calls a model

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return self.finish(self.build(gm, example_inputs), gm)

    def build(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Built:
        buckets = ddp.take_over_buckets()
        options, remarks = options_for(gm, self.options, self.entry)
        with self.log.phase("fusing"):
            fused, outcome = rewrite_graph(gm, example_inputs, options, self.log.weights, guarded=True)
        outcome.remarks += remarks
        extra_inputs, inputs = outcome.extra_inputs, example_inputs
        if extra_inputs:
            added = [node.meta["val"] for node in fused.graph.find_nodes(op="placeholder")]
            inputs = [each for place, each in enumerate(example_inputs) if place not in extra_inputs.dropped]
            inputs += added[len(inputs) :]
        if self.options.precision and self.entry and not dynamo.is_whole_frame(gm, self.entry):
            # Without identity guards, all layers would share this graph, and so its choice of weights to quantise.
            for node, given in zip(gm.graph.find_nodes(op="placeholder"), example_inputs, strict=True):
                if isinstance(given, torch.nn.Parameter) and not node.meta.get("is_factor"):
                    dynamo.guard_identity(node)
        # A CUDA graph replay would overwrite the tensors that the last call saved for its backward pass.
        options = replace(self.options, cuda_graphs=False) if outcome.trains else self.options
        replays = plan_replays(gm, fused, options, self.entry)
        cut, pieces = fused, 1
        if buckets and dynamo.needs_gradients(gm):
            cut, pieces = cut_into_buckets(fused, inputs, *buckets, outcome.losses)
        if outcome.repeats_writes and self.options.compiler != "eager":
            outcome.remarks.append(Remark("declined", "checkpoint", "", "", _REPEATS_WRITES))
        if self.options.compiler == "eager" or dynamo.trains_dtensors(gm) or outcome.repeats_writes:
            program = Program.of(run_eagerly(cut))
        else:
            is_storable = self.entry is not None and not dynamo.needs_gradients(gm)
            try:
                with dynamo.storable() if is_storable else contextlib.nullcontext():
                    if pieces > 1:
                        program = Program.of(ddp.compile_pieces(cut, inputs, self._bucket))
                    else:
                        program = self._in_pieces(gm, fused, inputs, outcome)
            except Exception as error:
                if self.options.strict or dynamo.is_dynamo_signal(error):
                    raise
                failure = Remark("failed", "graph", "", "", f"Inductor raised {summary(error)}")
                program, outcome = Program.of(run_eagerly(gm)), Outcome([failure])
        if self.options.pack_weights and outcome.uses:
            specs = {use.op.overload: use.op.spec for use in outcome.uses}
            outcome.remarks += pack(fused, inputs, specs, self.log.weights.model, strict=self.options.strict)
        inlines = any(map(subclasses.overrides_functions, example_inputs))
        has_wrappers = any(map(subclasses.is_overriding_wrapper, subclasses.example_values(gm)))
        return Built(program, outcome, replays, factors.places_in(gm), pieces, inlines, has_wrappers)

    def finish(self, built: Built, original: GraphModule | Callable[..., Any]) -> Callable[..., Any]:
        """Logs the graph and returns its function, which runs `original` in a call that the graph cannot serve."""
        outcome, log = built.outcome, self.log
        compiled = log.with_decision_log(built.program.load())
        if built.has_wrappers and not outcome.uses:
            compiled = subclasses.with_overrides_of_wrappers(compiled)
        compiled = subclasses.without_overrides(compiled) if built.inlines_overrides else compiled
        # The graph is logged last, because Dynamo may abandon it and restart in any earlier step.
        log.add_graph(outcome.remarks, outcome.uses, built.pieces)
        if isinstance(original, GraphModule):
            compiled = watch_intermediates(original, compiled) if dynamo.needs_gradients(original) else compiled
            original = run_eagerly(original)
        if built.has_wrappers:  # in Dynamo's own graph, nothing turns a wrapper's `__torch_function__` on again
            original = subclasses.with_overrides_of_wrappers(original)
        if built.replays and outcome.uses:
            compiled = built.replays.wrap(compiled, log.note, self.options)
        with_extras = (lambda *args: compiled(*outcome.extra_inputs(args))) if outcome.extra_inputs else compiled
        whole, kept_apart = factors.with_tensors(with_extras, built.factors), outcome.kept_apart

        def run(*args: Any) -> Any:
            reason = frames.why_each_op_must_run()  # Dynamo guards neither of these
            if reason is None and (not kept_apart or are_apart(args, kept_apart)):
                return whole(*args)
            log.note([Remark("declined", "graph", "", "", reason or _SHARES_MEMORY)])
            return original(*args)

        return subclasses.without_overrides(run) if built.inlines_overrides else run

    def _inductor(self, gm: GraphModule, inputs: Sequence[Any]) -> dynamo.InductorCode:
        settings = dict(self.inductor_settings)
        if _is_on_gpu(inputs) and sum(node.op == "call_function" for node in gm.graph.nodes) <= _FEW_CALLS:
            settings = {"compile_threads": 1} | ({} if self.options.tune == "all" else dynamo.UNTUNED) | settings
        with self.log.phase("compiling with Inductor"):
            return dynamo.InductorCode(dynamo.inductor(gm, inputs, settings))

    def _bucket(self, gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return gm.forward if is_eager(gm) else self._inductor(gm, inputs).function

    def _in_pieces(self, gm: GraphModule, fused: GraphModule, inputs: Sequence[Any], outcome: Outcome) -> Program:
        if fused is gm or not dynamo.is_from_dynamo(gm) or dynamo.needs_whole_graph(self.inductor_settings):
            return Program.of(self._inductor(fused, inputs))
        kernels = {use.op.overload: use.op for use in outcome.uses if use.op.runs_kernel}
        if outcome.trains or private.is_any_autocast_enabled():  # Inductor's code runs with autocast off
            kernels = {}
        blocks = blocks_per_piece(outcome.uses) if outcome.trains and _is_on_gpu(inputs) else 1
        if pieces := cut_into_pieces(fused, inputs, kernels, blocks, outcome.losses):
            return assemble(fused, inputs, pieces, kernels, self._inductor)
        return Program.of(self._inductor(fused, inputs))


def options_for(gm: GraphModule, options: Options, entry: CodeType | None) -> tuple[Options, list[Remark]]:
    """Keeps the padded outputs and the logits of a graph after which the model itself may go on to read them.

    Zeros would pass unnoticed, so those need the whole call. None does not, so an earlier break keeps no logits.
    """
    remarks = []
    if not options.padded_outputs and not dynamo.is_whole_frame(gm, entry):
        options = replace(options, padded_outputs=True)
        remarks.append(Remark("declined", "padding", "", "", _MAY_BREAK))
    if not options.keep_logits and dynamo.ends_at_break(gm):
        options = replace(options, keep_logits=True)
        remarks += [Remark("declined", "loss", "", "", _BREAKS)] * any(map(_is_loss, gm.graph.nodes))
    return options, remarks


def _is_loss(node: Node) -> bool:
    return getattr(node.target, "__name__", "").startswith(("cross_entropy", "nll_loss"))


def _is_on_gpu(inputs: Sequence[Any]) -> bool:
    return any(getattr(each, "is_cuda", False) for each in inputs)


def check_precision(options: Options, tensors: Iterable[Any], *, has_model: bool) -> None:
    if not options.keep_weights and not has_model:
        raise ValueError("keep_weights=False replaces a model's weights, which only fxfuse.optimize can do")
    devices = {tensor.device for tensor in tensors if isinstance(tensor, torch.Tensor)}
    if options.uses_fp8 and (reason := why_no_fp8(devices)):
        raise RuntimeError(reason)
