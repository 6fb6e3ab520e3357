"""Compiles one graph from Dynamo: the passes, then Inductor, then CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule

from fxfuse import private
from fxfuse.frontend.compile_log import CompileLog
from fxfuse.options import Options
from fxfuse.passes.assemble import Compile, assemble
from fxfuse.passes.buckets import cut_into_buckets
from fxfuse.passes.capture import are_apart, rewrite_graph
from fxfuse.passes.checkpoints import run_eagerly
from fxfuse.passes.intermediates import watch_intermediates
from fxfuse.passes.pieces import cut_into_pieces
from fxfuse.passes.pipeline import Outcome
from fxfuse.private import ddp, dynamo, frames
from fxfuse.reports.remarks import Remark
from fxfuse.reports.text import summary
from fxfuse.runtime.cuda_graphs.replayer import with_cuda_graphs
from fxfuse.runtime.program import Program
from fxfuse.weights.packing import pack
from fxfuse.weights.quantised import why_no_fp8

# A graph this small has only a few kernels, which compile sooner than Inductor's worker processes start.
_FEW_CALLS = 200
_SHARES_MEMORY = "its inputs share memory, which they did not when it was compiled"
_REPEATS_WRITES = "the graph runs without Inductor, which would not repeat a checkpoint's writes in the backward pass"


@dataclass(eq=False)
class Compiler:
    """The Dynamo backend: fuses each graph, and hands the result to Inductor."""

    options: Options
    log: CompileLog
    inductor_settings: Mapping[str, Any] = field(default_factory=dict)
    entry: CodeType | None = None  # the code of the function through which `optimize` calls a model

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        buckets = ddp.take_over_buckets()
        with self.log.phase("fusing"):
            fused, outcome = rewrite_graph(gm, example_inputs, self.options, self.log.weights, guarded=True)
        extra_inputs, inputs = outcome.extra_inputs, example_inputs
        if extra_inputs:
            added = [node.meta["val"] for node in fused.graph.find_nodes(op="placeholder")]
            inputs = [each for place, each in enumerate(example_inputs) if place not in extra_inputs.dropped]
            inputs += added[len(inputs) :]
        if self.options.precision and self.entry and not dynamo.is_whole_frame(gm, self.entry):
            # Without identity guards, all layers would share this graph, and so its choice of weights to quantise.
            for node, given in zip(gm.graph.find_nodes(op="placeholder"), example_inputs, strict=True):
                if isinstance(given, torch.nn.Parameter):
                    dynamo.guard_identity(node)
        # A CUDA graph replay would overwrite the tensors that the last call saved for its backward pass.
        options = replace(self.options, cuda_graphs=False) if outcome.trains else self.options
        replayed = with_cuda_graphs(gm, fused, options, self.log.note, self.entry)
        cut, pieces = fused, 1
        if buckets and dynamo.needs_gradients(gm):
            cut, pieces = cut_into_buckets(fused, inputs, *buckets)
        if outcome.repeats_writes and self.options.compiler != "eager":
            outcome.remarks.append(Remark("declined", "checkpoint", "", "", _REPEATS_WRITES))
        if self.options.compiler == "eager" or dynamo.trains_dtensors(gm) or outcome.repeats_writes:
            compiled = run_eagerly(cut)
        else:
            inductor = self._inductor
            try:
                if pieces > 1:
                    compiled = ddp.compile_pieces(cut, inputs, inductor)
                elif (program := self._in_pieces(gm, fused, inputs, outcome, inductor)) is not None:
                    compiled = program.load()
                else:
                    compiled = inductor(fused, inputs)
            except Exception as error:
                if self.options.strict or dynamo.is_dynamo_signal(error):
                    raise
                failure = Remark("failed", "graph", "", "", f"Inductor raised {summary(error)}")
                compiled, outcome.remarks, outcome.uses = run_eagerly(gm), [failure], []
        if self.options.pack_weights and outcome.uses:
            specs = {use.op.overload: use.op.spec for use in outcome.uses}
            outcome.remarks += pack(fused, inputs, specs, self.log.weights.model, strict=self.options.strict)
        # The graph is logged last, because Dynamo may abandon it and restart in any step above.
        self.log.add_graph(outcome.remarks, outcome.uses, pieces)
        compiled = self.log.with_decision_log(compiled)
        if dynamo.needs_gradients(gm):
            compiled = watch_intermediates(gm, compiled)
        if not outcome.uses:
            return self._with_fallback(compiled, gm, kept_apart=())
        compiled = replayed(compiled)
        with_extras = (lambda *args: compiled(*extra_inputs(args))) if extra_inputs else compiled
        return self._with_fallback(with_extras, gm, outcome.kept_apart)

    def _inductor(self, gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        settings = dict(self.inductor_settings)
        is_on_gpu = any(getattr(each, "is_cuda", False) for each in inputs)
        if is_on_gpu and sum(node.op == "call_function" for node in gm.graph.nodes) <= _FEW_CALLS:
            settings = {"compile_threads": 1, "triton.autotune_pointwise": self.options.tune} | settings
        with self.log.phase("compiling with Inductor"):
            return dynamo.inductor(gm, inputs, settings)

    def _in_pieces(
        self, gm: GraphModule, fused: GraphModule, inputs: Sequence[Any], outcome: Outcome, inductor: Compile
    ) -> Program | None:
        if fused is gm or not dynamo.is_from_dynamo(gm) or dynamo.needs_whole_graph(self.inductor_settings):
            return None
        kernels = {use.op.overload: use.op.function for use in outcome.uses if use.op.runs_kernel}
        if outcome.trains or private.is_any_autocast_enabled():  # Inductor's code runs with autocast off
            kernels = {}
        pieces = cut_into_pieces(fused, kernels)
        return assemble(fused, inputs, pieces, kernels, inductor) if pieces else None

    def _with_fallback(
        self, compiled: Callable[..., Any], gm: GraphModule, kept_apart: Sequence[int]
    ) -> Callable[..., Any]:
        """Wraps `compiled`, to fall back to `gm` in a call that breaks an assumption which Dynamo does not guard."""
        log, original = self.log, run_eagerly(gm)

        def run(*args: Any) -> Any:
            reason = frames.why_each_op_must_run()
            if reason is None and (not kept_apart or are_apart(args, kept_apart)):
                return compiled(*args)
            log.note([Remark("declined", "graph", "", "", reason or _SHARES_MEMORY)])
            return original(*args)

        return run


def check_precision(options: Options, tensors: Iterable[Any], *, has_model: bool) -> None:
    if not options.keep_weights and not has_model:
        raise ValueError("keep_weights=False replaces a model's weights, which only fxfuse.optimize can do")
    devices = {tensor.device for tensor in tensors if isinstance(tensor, torch.Tensor)}
    if options.precision not in (None, "int8") and (reason := why_no_fp8(devices)):
        raise RuntimeError(reason)
