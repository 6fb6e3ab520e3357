"""Greedy and sampled decoding on a static cache. It gives the stock loop's tokens, with less work between steps."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import MaxLengthCriteria, StoppingCriteriaList

from fxfuse.integrations.generation.request import Request
from fxfuse.integrations.generation.results import Results
from fxfuse.integrations.generation.steps import Steps
from fxfuse.integrations.generation.token_graphs import Decline, TokenGraph


class HostCopy:
    """An asynchronous copy of tensors to the host. On a GPU, work that is queued later does not delay it."""

    def __init__(self, *tensors: Tensor) -> None:
        device = tensors[0].device
        self._tensors = [tensor.to("cpu", non_blocking=device.type == "cuda") for tensor in tensors]
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def is_ready(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> list[Tensor]:
        if self._event is not None:
            self._event.synchronize()
        return self._tensors


def decode(steps: Steps, logits: Tensor | None, decline: Decline) -> Any:
    """Generates from the prompt's `logits`, and returns what the stock loop would."""
    # On a GPU, transformers 5.17 runs the steps of a mixture of experts in another way than its prompt.
    with getattr(steps.model, "_optimize_model_for_decode", contextlib.nullcontext)():
        sequences = _generate(steps, logits, results := Results(steps.request), decline)
    if steps.request.returns_cache:
        steps.store(sequences.shape[1])
    if steps.request.streamer is not None:
        steps.request.streamer.end()
    return results.output(steps.model, sequences)


def _generate(steps: Steps, logits: Tensor | None, results: Results, decline: Decline) -> Tensor:
    request = steps.request
    sequences, streamer, limit = request.input_ids, request.streamer, steps.limit
    # The length is known on the host, so its criterion costs no launch.
    criteria = [each for each in request.criteria if type(each) is not MaxLengthCriteria]
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    if type(request.criteria) is not StoppingCriteriaList:  # a sharded model's list combines the flags of all ranks
        criteria = [request.criteria]
    # Whether a step runs ahead depends on timing, on which the ranks of a sharded model would disagree.
    may_run_ahead = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    finished = sequences.new_zeros(len(sequences), dtype=torch.bool)

    while logits is not None:
        tokens = _choose(request, sequences, logits, results)
        logits = None
        if pads and len(tokens) > 1:  # a single row ends the loop when it finishes
            tokens = torch.where(finished, request.config._pad_token_tensor, tokens)
        sequences = torch.cat([sequences, tokens[:, None]], dim=-1)
        column = sequences[:, -1:]  # a criterion's edit shows here, as in the stock loop, and a streamer's does not
        length = sequences.shape[1]
        for criterion in criteria if length <= steps.positions else [request.criteria]:  # so that transformers warns
            finished = finished | criterion(sequences, results.scores)
        if finished.dtype != torch.bool:  # the stock loop reads the lowest bit of an integer flag
            finished = (finished & 1).bool()

        continues = length < _current_limit(request, limit)
        graph = steps.token_graph(decline) if continues else None
        if streamer is not None or (criteria and continues):
            host_copy = HostCopy(finished) if streamer is None else HostCopy(finished, tokens)
            # Start the next step before the stop flags arrive, unless it would delay the first token: it may compile.
            is_first = streamer is not None and length == request.input_ids.shape[1] + 1
            is_safe = may_run_ahead and steps.is_harmless(length) and not is_first
            if continues and is_safe and graph is None and not host_copy.is_ready():
                logits = steps.advance(column)
            on_host = host_copy.wait()
            if streamer is not None:
                streamer.put(on_host[1])
            continues = continues and not on_host[0].all()
        if continues and graph is not None:
            graph.choice.load(request, sequences, finished)
            added, continues = _replay_tokens(graph, steps, results, decline)
            sequences = torch.cat([sequences, sequences.new_tensor(added).T], dim=-1)
            if continues:
                finished, column = graph.unload(steps.inputs), sequences[:, -1:]
        if not continues:
            break
        if logits is None:
            logits = steps.advance(column)
    return sequences


def _replay_tokens(graph: TokenGraph, steps: Steps, results: Results, decline: Decline) -> tuple[list[list[int]], bool]:
    """Generates on a loaded graph. Returns the tokens of each step, and whether the call goes on after them."""
    assert steps.recorded is not None
    added, end, request = [], steps.graph_end, steps.request
    graph.load(steps.recorded, steps.inputs, steps.filled, steps.length)
    if not steps.kv_cache.token_graphs.start(graph, steps.recorded, steps.inputs, decline):
        end = 0
    while True:
        steps.filled += 1
        length, limit = steps.length, _current_limit(request, steps.limit)
        host_copy = HostCopy(graph.choice.outcome)
        results.add(*graph.choice.outputs())
        has_next = length < min(end, limit)
        if is_ahead := has_next and steps.is_harmless(length) and not host_copy.is_ready():
            graph.replay()
        tokens, is_finished = graph.choice.read(*host_copy.wait())
        added.append(tokens)
        if request.streamer is not None:
            request.streamer.put(torch.tensor(tokens, device="cpu"))
        if is_finished and is_ahead:
            graph.choice.undo_draw()
        if is_finished or not has_next:
            return added, not is_finished and length < limit
        if not is_ahead:
            graph.replay()


def _current_limit(request: Request, limit: int) -> int:
    """Returns the length at which to stop. It was `limit` at first, but the caller's code may change its criterion."""
    if (now := request.max_length or limit) > limit:
        warnings.warn(f"max_length was raised during generate, but fxfuse's loop stops at {limit}", stacklevel=1)
    return min(limit, now)


def _choose(request: Request, sequences: Tensor, logits: Tensor, results: Results) -> Tensor:
    scores = logits[:, -1]
    # The cast to fp32 would not change the argmax.
    if request.processors or request.config.do_sample or request.config.return_dict_in_generate:
        logits = scores.to(torch.float32, copy=True)
        results.add(scores := request.processors(sequences, logits), logits)
    if request.config.do_sample:
        return torch.multinomial(scores.softmax(-1), num_samples=1).squeeze(1)
    return scores.argmax(-1)
