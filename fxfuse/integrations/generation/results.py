"""Collects what `return_dict_in_generate` asks for."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from fxfuse.integrations.generation.request import Request


class Results:
    """`scores` and `logits` have a tensor for each token, or are None if the call does not want them."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.scores: tuple[Tensor, ...] | None = () if request.wants("output_scores") else None
        self.logits: tuple[Tensor, ...] | None = () if request.wants("output_logits") else None

    def add(self, scores: Any, logits: Any) -> None:
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)

    def output(self, model: Any, sequences: Tensor) -> Any:
        request = self._request
        if not request.config.return_dict_in_generate:
            return sequences
        kind: Any = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
        cache = {request.names.cache: request.stock_cache}
        return kind(sequences=sequences, scores=self.scores, logits=self.logits, **cache)
