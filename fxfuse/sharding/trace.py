"""Chooses the calls from which a sharding plan is made, and traces them on a copy of the model."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import Module

from fxfuse.frontend.analysis import copies_for_tracing
from fxfuse.frontend.optimized import unfused
from fxfuse.integrations.parts import derives_from
from fxfuse.private.distributed import below_autograd, fake_errors_unlogged
from fxfuse.reports.text import summary
from fxfuse.runtime.accuracy import tensors_in
from fxfuse.sharding.tracing import Call, Recorder, stored


@dataclass(frozen=True)
class Scenario:
    """One call to trace. `next_step` makes a second call's inputs from the first's inputs and output, or gives None."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    is_training: bool = False
    next_step: Callable[[Any, Mapping[str, Any], Any], Mapping[str, Any] | None] | None = None


@dataclass(frozen=True)
class Trace:
    """The traced calls. The graph outputs all that outlives a call, and its `meta["cached"]` lists the KV caches."""

    model: Module
    scenarios: Sequence[Scenario]
    is_fake: bool
    graph: Graph
    calls: Sequence[Call]


class ScenarioFailed(Exception):
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario


def trace(model: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
    """Traces the model on fake tensors, or on its real weights if that fails, as when the code branches on values.

    The given call must work. Other likely calls, such as a decode step, are traced too unless they fail.
    """
    first, *others = _scenarios(model, args, kwargs)
    is_fake = True
    while True:
        recorder = Recorder()
        try:
            run_scenarios(model, [first, *others], recorder, is_fake=is_fake)
            return Trace(model, [first, *others], is_fake, recorder.graph, recorder.calls)
        except ScenarioFailed as failure:
            if failure.scenario is not first:
                others = [each for each in others if each is not failure.scenario]
            elif is_fake and not any(tensor.is_meta for _, tensor in stored(model)):
                is_fake = False
            else:
                cause, where = failure.__cause__ or failure, recorder.calls[-1].path if recorder.calls else ""
                how = " without its weights" * is_fake
                raise ValueError(
                    f"cannot trace {type(model).__name__}{how} on these inputs, at {where or 'its start'} "
                    f"({summary(cause)})"
                ) from cause


def run_scenarios(
    model: Module,
    scenarios: Sequence[Scenario],
    recorder: Recorder,
    *,
    is_fake: bool,
    prepare: Callable[[Module, Mapping[Hashable, Tensor]], None] | None = None,
) -> None:
    """Runs `scenarios` on a copy of `model` under `recorder`. `prepare` may first change the copy and its inputs."""
    gpus = {p.device for p in model.parameters() if p.is_cuda and not is_fake}
    model, given, _, mode = copies_for_tracing(
        model, [(each.args, each.kwargs) for each in scenarios], {}, fake=is_fake
    )
    inputs: dict[Hashable, Tensor] = dict(tensors_in(given, depth=10))
    outputs: list[Node] = []
    cached: set[Node] = set()
    with (
        unfused(),
        fake_errors_unlogged(),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(gpus),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu") if is_fake and torch.get_default_device().type != "cpu" else contextlib.nullcontext(),
        mode or contextlib.nullcontext(),
    ):
        if prepare is not None:
            prepare(model, inputs)
        recorder.inputs = {id(tensor): name for name, tensor in inputs.items()}
        recorder.watch(model)
        for scenario, (args, kwargs) in zip(scenarios, given, strict=True):
            try:
                with below_autograd(), recorder:
                    model.train(scenario.is_training)
                    results = [model(*args, **kwargs)]
                    if scenario.next_step and (step := scenario.next_step(model, kwargs, results[0])):
                        results.append(model(**step))
            except Exception as error:
                raise ScenarioFailed(scenario) from error
            kept = [results, args, kwargs, [list(vars(module).values()) for module in model.modules()]]
            found = {id(t): t for _, t in tensors_in(kept, depth=12) if not isinstance(t, torch.nn.Parameter)}
            nodes = [recorder.node_of(tensor) for tensor in found.values()]
            outputs += [node for node in nodes if node.op != "placeholder"]
            cached.update(recorder.node_of(t) for cache in _caches(kept[:3]) for _, t in tensors_in(cache))
    recorder.graph.output(outputs).meta.update(cached=cached, calls=(), source="", shape=())


def _caches(value: Any) -> Iterator[Any]:
    if derives_from(value, "Cache"):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _caches(each)


def _scenarios(model: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Scenario]:
    """Returns the calls to trace. A padded batch, a decode step and training each take their own code path."""
    given = [Scenario(args, kwargs)] if args or kwargs else []
    if any(derives_from(module, "PreTrainedModel") for module in model.modules()) and hasattr(model, "config"):
        from fxfuse.integrations.inputs import made_up_inputs, next_step

        with contextlib.suppress(Exception):
            device = next((p.device for p in model.parameters() if not p.is_meta), "cpu")
            inner = getattr(model, "get_base_model", lambda: model)()  # PEFT's wrapper passes its inputs on
            with torch.device("cpu"):
                made_up = {name: tensor.to(device) for name, tensor in made_up_inputs(inner).items()}
            given.append(Scenario((), made_up, next_step=next_step))
    if not given:
        raise ValueError(f"cannot make up inputs for {type(model).__name__}; pass some as args or kwargs")
    return [*given, replace(given[0], is_training=True, next_step=None)]
