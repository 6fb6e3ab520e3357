"""Greedy and sampled decoding on a static cache. It gives the stock loop's tokens, with less work between steps."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MaxLengthCriteria, PrefixConstrainedLogitsProcessor, StoppingCriteriaList

from fxfuse.integrations.generation.caches import ReusableCache
from fxfuse.integrations.generation.request import Request
from fxfuse.integrations.generation.time_limit import TimeLimit
from fxfuse.integrations.generation.token_graphs import Decline, TokenGraph
from fxfuse.integrations.parts import is_stock
from fxfuse.runtime.cuda_graphs.shortcut import GuardlessStep, SettledStep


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


class Steps:
    """Runs the prefill and the decode steps. The steps' inputs keep their shapes, so one CUDA graph serves them all."""

    def __init__(self, model: Any, request: Request, kv_cache: ReusableCache, limit: int) -> None:
        self.model, self.kv_cache, self.limit = model, kv_cache, limit
        self.positions = getattr(model.config, "max_position_embeddings", None) or limit
        given, prompt = request.model_kwargs, request.input_ids
        batch, self.filled = prompt.shape
        # The mask is two-dimensional, so that the causal mask is built inside the graph. It is passed even with no
        # padding, and no input is a view, because Dynamo would recompile for each of those cases.
        mask = prompt.new_zeros((batch, kv_cache.length), dtype=torch.bool)
        mask[:, : self.filled] = given.get("attention_mask", True)
        self.inputs: dict[str, Any] = given | {
            "input_ids": _dense(prompt),
            "attention_mask": mask,
            "position_ids": _dense(given["position_ids"].expand(batch, -1)),
            request.cache_name: kv_cache.cache,
            "return_dict": True,
        }

        # The caller's code might change the model between steps, which only Dynamo's guards would notice.
        self._runs_user_code = any(
            not (is_stock(each) or type(each) is TimeLimit) or isinstance(each, PrefixConstrainedLogitsProcessor)
            for each in (*request.processors, *request.criteria, request.streamer)
            if each is not None
        )
        self._step, self._may_use_graph = self._new_step(), True

    def prefill(self) -> Tensor:
        logits = self.model(**self.inputs).logits
        self.inputs["position_ids"] = _dense(self.inputs["position_ids"][:, -1:])
        self.inputs["input_ids"] = torch.empty_like(self.inputs["position_ids"], dtype=torch.long)
        return logits

    def advance(self, tokens: Tensor) -> Tensor:
        """Runs one decode step on `tokens`, of shape [batch, 1], and returns the logits."""
        inputs = self.inputs
        if self.filled == self.kv_cache.length:
            self._step = self._new_step()  # first, because the old step holds the old cache's memory
            self.kv_cache.grow(self.limit)
            inputs["attention_mask"] = F.pad(inputs["attention_mask"], (0, self.kv_cache.length - self.filled))
        inputs["input_ids"].copy_(tokens)
        inputs["position_ids"].add_(1)
        inputs["attention_mask"].select(1, self.filled).fill_(True)
        self.filled += 1
        return self._step()

    @property
    def settled(self) -> SettledStep | None:
        return self._step.settled if isinstance(self._step, GuardlessStep) else None

    @property
    def graph_end(self) -> int:
        """The length that a token graph can reach. It neither grows the cache nor warns that the positions run out."""
        return min(self.kv_cache.length + 1, self.positions if self.filled < self.positions else self.limit)

    def token_graph(self, request: Request, decline: Decline) -> TokenGraph | None:
        """Returns a graph that can take over from here, which runs each step and chooses its token, or None."""
        if not self._may_use_graph or self.settled is None or self.filled + 1 >= self.graph_end:
            return None
        graph = self.kv_cache.token_graphs.get(self.settled, self.inputs, request, decline)
        self._may_use_graph = graph is not None
        return graph

    def _new_step(self) -> Callable[[], Tensor]:
        model, inputs = self.model, self.inputs  # not `self`: a cycle would keep the tensors until a collection

        def step() -> Tensor:
            return model(**inputs).logits

        return step if self._runs_user_code else GuardlessStep(step)


def decode(model: Any, request: Request, kv_cache: ReusableCache, decline: Decline) -> Tensor:
    sequences, streamer, limit = request.input_ids, request.streamer, request.max_length
    assert limit is not None
    # The length is known on the host, so its criterion costs no launch.
    criteria = [each for each in request.criteria if type(each) is not MaxLengthCriteria]
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    if type(request.criteria) is not StoppingCriteriaList:  # a sharded model's list combines the flags of all ranks
        criteria = [request.criteria]
    # Whether a step runs ahead depends on timing, on which the ranks of a sharded model would disagree.
    may_run_ahead = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    finished = sequences.new_zeros(len(sequences), dtype=torch.bool)

    steps = Steps(model, request, kv_cache, limit)
    logits: Tensor | None = steps.prefill()
    while logits is not None:
        tokens = _choose(request, sequences, logits)
        logits = None
        if pads and len(tokens) > 1:  # a single row ends the loop when it finishes
            tokens = torch.where(finished, request.config._pad_token_tensor, tokens)
        sequences = torch.cat([sequences, tokens[:, None]], dim=-1)
        column = sequences[:, -1:]  # a criterion's edit shows here, as in the stock loop, and a streamer's does not
        length = sequences.shape[1]
        for criterion in criteria if length <= steps.positions else [request.criteria]:  # so that transformers warns
            finished = finished | criterion(sequences, None)
        if finished.dtype != torch.bool:  # the stock loop reads the lowest bit of an integer flag
            finished = (finished & 1).bool()

        continues = length < _current_limit(request, limit)
        graph = steps.token_graph(request, decline) if continues else None
        if streamer is not None or (criteria and continues):
            host_copy = HostCopy(finished) if streamer is None else HostCopy(finished, tokens)
            # Start the next step before the stop flags arrive: a needless step changes only our cache. But it must not
            # index beyond a position table, nor delay the first token, since that step may compile.
            is_first = streamer is not None and length == request.input_ids.shape[1] + 1
            is_safe = may_run_ahead and length <= steps.positions and not is_first
            if continues and is_safe and graph is None and not host_copy.is_ready():
                logits = steps.advance(column)
            on_host = host_copy.wait()
            if streamer is not None:
                streamer.put(on_host[1])
            continues = continues and not on_host[0].all()
        if continues and graph is not None:
            graph.load(steps.inputs, request, sequences, finished)
            added, continues = _replay_tokens(graph, steps, request, decline)
            sequences = torch.cat([sequences, sequences.new_tensor(added).T], dim=-1)
            if continues:
                finished, column = graph.unload(steps.inputs), sequences[:, -1:]
        if not continues:
            break
        if logits is None:
            logits = steps.advance(column)
    if streamer is not None:
        streamer.end()
    return sequences


def _replay_tokens(graph: TokenGraph, steps: Steps, request: Request, decline: Decline) -> tuple[list[list[int]], bool]:
    """Generates on a loaded graph. Returns the tokens of each step, and whether the call goes on after them."""
    assert steps.settled is not None
    added, end = [], steps.graph_end
    if not steps.kv_cache.token_graphs.start(graph, steps.settled, steps.inputs, decline):
        end = 0
    while True:
        steps.filled += 1
        length, limit = steps.filled + 1, _current_limit(request, steps.limit)
        host_copy = HostCopy(graph.choice.outcome)
        has_next = length < min(end, limit)
        if is_ahead := has_next and length <= steps.positions and not host_copy.is_ready():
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


def _choose(request: Request, sequences: Tensor, logits: Tensor) -> Tensor:
    scores = logits[:, -1]
    if request.processors or request.config.do_sample:  # the cast to fp32 would not change the argmax
        scores = request.processors(sequences, scores.to(torch.float32, copy=True))
    if request.config.do_sample:
        return torch.multinomial(scores.softmax(-1), num_samples=1).squeeze(1)
    return scores.argmax(-1)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)
