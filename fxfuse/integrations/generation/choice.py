"""The choice of a token and the stop check, in a form that can be captured: fixed shapes, and no wait for a value.

End tokens, lengths and earlier tokens are the contents of buffers, which each call loads. Every other setting is
an argument of the captured launches, and so belongs to the `signature`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from fxfuse.integrations.generation.request import Request

_FOR_EVER = torch.iinfo(torch.long).max
# The tokens that a processor bans, and the length of the sequence from which it allows them.
_BANS: dict[type, Callable[[Any], tuple[Tensor, int]]] = {
    transformers.MinLengthLogitsProcessor: lambda p: (p.eos_token_id, p.min_length),
    transformers.MinNewTokensLengthLogitsProcessor: lambda p: (
        p.eos_token_id,
        p.prompt_length_to_skip + p.min_new_tokens,
    ),
    transformers.SuppressTokensLogitsProcessor: lambda p: (p.suppress_tokens, _FOR_EVER),
}
# These change the scores at one length of the sequence only. The loop chooses that token outside the graph.
_ACTS_ONCE: dict[type, Callable[[Any], int]] = {
    transformers.ForcedBOSTokenLogitsProcessor: lambda p: 1,
    transformers.ForcedEOSTokenLogitsProcessor: lambda p: p.max_length - 1,
    transformers.SuppressTokensAtBeginLogitsProcessor: lambda p: p.begin_index,
}
# These read nothing but the scores and their own numbers, and never make the host wait, so they are used as they are.
_STATELESS = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.TypicalLogitsWarper,
    transformers.EpsilonLogitsWarper,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.LogitNormalization,
)
_PENALTY = transformers.RepetitionPenaltyLogitsProcessor
_OUTPUTS = ("output_scores", "output_logits")


def obstacles(request: Request) -> Iterator[str]:
    """Yields the reasons why `Choice` cannot stand in for the call's processors and criteria."""
    lists = (transformers.LogitsProcessorList, transformers.StoppingCriteriaList)
    others = [each for each in (request.processors, request.criteria) if type(each) not in lists]
    others += [each for each in request.processors if not _has_fixed_form(each, request.input_ids.shape[1])]
    criteria = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)
    others += [each for each in request.criteria if type(each) not in criteria]
    yield from (f"the call has a {type(each).__name__}" for each in others)


def special_lengths(request: Request) -> list[int]:
    """Returns the lengths of the sequences at which `Choice` cannot choose the next token."""
    return [_ACTS_ONCE[type(each)](each) for each in request.processors if type(each) in _ACTS_ONCE]


def _has_fixed_form(processor: Any, prompt_length: int) -> bool:
    if type(processor) is _PENALTY:
        ignored = processor.prompt_ignore_length  # transformers 5.27 gives each row's padding
        ignores_only_prompt = ignored is None or 0 <= int(torch.as_tensor(ignored).max()) <= prompt_length
        return ignores_only_prompt and isinstance(processor.penalty, float)
    if type(processor) in _STATELESS:
        return all(isinstance(setting, int | float) for setting in vars(processor).values())
    return type(processor) in _BANS or type(processor) in _ACTS_ONCE


def signature(request: Request) -> tuple[Any, ...]:
    """Returns what two calls must have in common to share a `Choice`, apart from the shape and dtype of the logits."""
    stages = tuple((kind, kind.signature(processors)) for kind, processors in _stages(request))
    return stages, bool(request.config.do_sample), bool(_end_tokens(request)), *map(request.wants, _OUTPUTS)


class _Stage:
    """Stands in for a run of stateless processors. Its subclasses stand in for the other kinds."""

    def __init__(self, processors: list[Any], scores: Tensor) -> None:
        self.processors = processors

    @staticmethod
    def signature(processors: list[Any]) -> tuple[Any, ...]:
        return tuple((type(each), *vars(each).items()) for each in processors)

    def load(self, processors: list[Any], sequences: Tensor) -> None:
        self.processors = processors

    def __call__(self, scores: Tensor, last_tokens: Tensor, length: Tensor) -> Tensor:
        for processor in self.processors:
            scores = processor(None, scores)
        return scores


class _Bans(_Stage):
    def __init__(self, processors: list[Any], scores: Tensor) -> None:
        self.allowed_from = scores.new_zeros(scores.shape[1], dtype=torch.long)

    @staticmethod
    def signature(processors: list[Any]) -> tuple[Any, ...]:
        return ()

    def load(self, processors: list[Any], sequences: Tensor) -> None:
        self.allowed_from.zero_()
        for tokens, length in (_BANS[type(each)](each) for each in processors):
            self.allowed_from.clamp_(min=_members(tokens, like=self.allowed_from) * min(length, _FOR_EVER))

    def __call__(self, scores: Tensor, last_tokens: Tensor, length: Tensor) -> Tensor:
        return scores.masked_fill_(length < self.allowed_from, -math.inf)


class _Penalty(_Stage):
    def __init__(self, processors: list[Any], scores: Tensor) -> None:
        self.penalty, (batch, self.vocabulary) = processors[0].penalty, scores.shape
        # The last column takes the tokens that the model can read but has no score for.
        self.seen = scores.new_zeros((batch, self.vocabulary + 1), dtype=torch.bool)

    @staticmethod
    def signature(processors: list[Any]) -> tuple[Any, ...]:
        return (processors[0].penalty,)

    def load(self, processors: list[Any], sequences: Tensor) -> None:
        seen = self.seen[:, :-1]  # the processor itself shows which tokens count, by the scores that it changes
        seen.copy_(processors[0](sequences, seen.new_ones(seen.shape, dtype=torch.float64)) != 1)

    def __call__(self, scores: Tensor, last_tokens: Tensor, length: Tensor) -> Tensor:
        self.seen.scatter_(1, last_tokens.clamp(max=self.vocabulary), True)
        penalised = torch.where(scores < 0, scores * self.penalty, scores / self.penalty)
        return torch.where(self.seen[:, :-1], penalised, scores)


def _stages(request: Request) -> Iterator[tuple[type[_Stage], list[Any]]]:
    """Yields the processors in order. Bans in a row make one stage, so `min_new_tokens` costs two launches."""

    def kind_of(processor: Any) -> type[_Stage]:
        return _Bans if type(processor) in _BANS else _Penalty if type(processor) is _PENALTY else _Stage

    for kind, run in itertools.groupby((each for each in request.processors if type(each) not in _ACTS_ONCE), kind_of):
        processors = list(run)
        yield from ((kind, [each]) for each in processors) if kind is _Penalty else [(kind, processors)]


class Choice:
    """Turns a step's logits into `tokens`, which the next step reads, and into the flags of the `finished` rows."""

    def __init__(self, request: Request, logits: Tensor) -> None:
        scores = logits[:, -1]
        batch, vocabulary = scores.shape
        self._stages = [kind(processors, scores) for kind, processors in _stages(request)]
        self._noise = scores.new_ones(scores.shape, dtype=torch.float32) if request.config.do_sample else None
        self._is_end = scores.new_zeros(vocabulary, dtype=torch.bool) if _end_tokens(request) else None
        self._pad = scores.new_zeros(batch, dtype=torch.long) if _end_tokens(request) and batch > 1 else None
        self._scores, self._logits = (
            scores.new_empty(scores.shape, dtype=torch.float32) if request.wants(name) else None for name in _OUTPUTS
        )
        # Widening half precision changes neither a ban nor the argmax.
        only_bans = all(type(stage) is _Bans for stage in self._stages)
        self._casts = self._noise is not None or not only_bans or (bool(self._stages) and scores.dtype.itemsize > 4)
        # One copy takes all three rows to the host. A flag is one byte of its integer.
        self.outcome = scores.new_zeros((3, batch), dtype=torch.long)
        self.tokens = self.outcome[0].view(batch, 1)
        self.finished, self._is_invalid = self.outcome[1:].view(torch.bool)[:, ::8]
        self._offsets, self._draw_size = (0, 0), _FOR_EVER

    @property
    def held_bytes(self) -> int:
        buffers = [value for owner in (self, *self._stages) for value in vars(owner).values()]
        return sum(buffer.nbytes for buffer in buffers if isinstance(buffer, Tensor))

    def load(self, request: Request, sequences: Tensor, finished: Tensor) -> None:
        for stage, (_, processors) in zip(self._stages, _stages(request), strict=True):
            stage.load(processors, sequences)
        if self._is_end is not None:
            self._is_end.zero_()
            for tokens in _end_tokens(request):
                self._is_end |= _members(tokens, like=self._is_end)
        if self._pad is not None:
            self._pad.copy_(request.config._pad_token_tensor)
        self.tokens.copy_(sequences[:, -1:])
        self.finished.copy_(finished)

    def __call__(self, logits: Tensor, length: Tensor) -> None:
        """Chooses the tokens that follow sequences of `length`. It may overwrite `logits`."""
        scores, tokens = logits[:, -1].float() if self._casts else logits[:, -1], self.outcome[0]
        if self._logits is not None:
            self._logits.copy_(scores)
        for stage in self._stages:
            scores = stage(scores, self.tokens, length)
        if self._scores is not None:
            self._scores.copy_(scores)
        if self._noise is not None:
            probabilities = scores.softmax(-1)
            # A row of a softmax is either a distribution or all NaN.
            torch.ne(probabilities[:, 0], probabilities[:, 0], out=self._is_invalid)
            scores = probabilities.div_(self._noise)  # `multinomial` draws one sample as argmax(p / q), with q ~ Exp(1)
        chosen = torch.argmax(scores, -1, out=tokens if self._pad is None else None)
        if self._pad is not None:
            torch.where(self.finished, self._pad, chosen, out=tokens)
        if self._is_end is not None:
            self.finished |= self._is_end.gather(0, chosen)

    def outputs(self) -> list[Tensor | None]:
        """Returns copies of the last token's scores and logits, or None for those that the call does not want."""
        return [None if each is None else each.clone() for each in (self._scores, self._logits)]

    def draw(self) -> None:
        """Draws the next token's random numbers, as `multinomial` would. A capture must not include this."""
        if self._noise is not None:
            generator = torch.cuda.default_generators[self._noise.device.index]
            before = generator.get_offset()
            self._noise.exponential_()
            self._offsets = before, generator.get_offset()
            self._draw_size = min(self._draw_size, self._offsets[1] - before)

    def undo_draw(self) -> None:
        """Rewinds the generator by a needless draw, unless another thread has drawn too, whose numbers would repeat."""
        if self._noise is not None:
            generator, (before, after) = torch.cuda.default_generators[self._noise.device.index], self._offsets
            if generator.get_offset() == after == before + self._draw_size:
                generator.set_offset(before)

    @staticmethod
    def read(outcome: Tensor) -> tuple[list[int], bool]:
        """Returns the tokens in a copy of `outcome` on the host, and whether every row has finished."""
        tokens, finished, is_invalid = outcome.tolist()
        if any(is_invalid):
            raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
        return tokens, all(finished)


def _end_tokens(request: Request) -> list[Tensor]:
    return [each.eos_token_id for each in request.criteria if type(each) is transformers.EosTokenCriteria]


def _members(tokens: Tensor, like: Tensor) -> Tensor:
    """Returns a flag for each token of the vocabulary, which `like` spans. `tokens` may lie outside it."""
    return torch.isin(torch.arange(len(like), device=like.device), tokens.to(like.device))
