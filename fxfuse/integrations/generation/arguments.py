"""Builds the arguments of `forward` for a prompt and for the steps after it, and moves them onto a static cache."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fxfuse.integrations.generation.eligibility import has_own
from fxfuse.integrations.generation.request import Declined, Names, Request, cached_tokens
from fxfuse.integrations.generation.states import has_states

_PREPARE = "prepare_inputs_for_generation"
_PLAIN = {"attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep"}
_MAX_CHECKED_STEPS = 1 << 20
_POSITION_TABLES = ("max_position_embeddings", "max_target_positions", "max_decoder_position_embeddings")


@dataclasses.dataclass(frozen=True)
class Arguments:
    """The arguments of one call of `forward`, none of which is None."""

    values: dict[str, Any]
    names: Names

    @classmethod
    def of(cls, values: dict[str, Any], names: Names) -> Arguments:
        # Sorted, because Dynamo guards on their order.
        return cls({name: values[name] for name in sorted(values) if values[name] is not None}, names)

    @property
    def tokens(self) -> Any:
        """The new tokens, or else their embeddings."""
        return self.values.get(self.names.tokens, self.values.get("inputs_embeds"))

    @property
    def mask(self) -> Any:
        return self.values.get(self.names.mask)

    @property
    def positions(self) -> Any:
        return self.values.get(self.names.positions)

    @property
    def cache(self) -> Any:
        return self.values.get(self.names.cache)

    def replace(self, **changes: Any) -> Arguments:
        """Replaces arguments by their name in `Names`, or else by their own."""
        changes = {getattr(self.names, name, name): value for name, value in changes.items()}
        return Arguments.of(self.values | changes, self.names)

    def on_static_cache(self, cache: Any, length: int, filled: int) -> Arguments:
        """Returns the arguments for a `cache` of `length` slots, with a mask that shows at most the first `filled`."""
        # The mask is two-dimensional, so that the causal mask is built inside the graph. It is passed even with no
        # padding, and no input is a view, because Dynamo would recompile for each of those cases.
        batch, positions = len(self.tokens), self.positions
        mask = self.tokens.new_zeros((batch, length), dtype=torch.bool)
        mask[:, :filled] = True if self.mask is None else self.mask[:, :filled]
        if positions is not None:
            positions = _dense(positions.expand(*positions.shape[:-2], batch, -1))
        tokens = {"tokens" if self.names.tokens in self.values else "inputs_embeds": _dense(self.tokens)}
        return self.replace(**tokens, mask=mask, positions=positions, cache=cache, return_dict=True)

    def check_sizes(self, filled: int) -> None:
        """Raises `Declined` unless these are the arguments for new tokens after `filled` cached ones."""
        tokens, mask, positions = self.tokens, self.mask, self.positions
        if not isinstance(tokens, Tensor) or tokens.dim() < 2 or not tokens.numel():
            raise Declined("a step gets no plain tokens")
        batch, count = tokens.shape[:2]
        if mask is not None and (getattr(mask, "shape", ()) != (batch, filled + count) or mask.device != tokens.device):
            raise Declined(f"{self.names.mask} does not match the tokens and the cache")
        shapes = ((batch, count), (1, count))
        if positions is not None and (positions.shape[-2:] not in shapes or positions.device != tokens.device):
            raise Declined(f"{self.names.positions} does not match the tokens")


def plain_prompt(model: Any, request: Request) -> Arguments | None:
    """Returns the arguments for a prompt of text that can run on a static cache, or None if it must not.

    Any other prompt is left to transformers, which runs it on a dynamic cache.
    """
    # transformers 5.27 gives an empty dict for a prompt without images.
    given = {name: v for name, v in request.model_kwargs.items() if v is not None and (type(v) is not dict or v)}
    config, names = request.config, request.names
    is_plain = {"attention_mask", "position_ids"} <= given.keys() - {names.cache} <= _PLAIN
    if not is_plain or model.config.is_encoder_decoder or config.prefill_chunk_size is not None:
        return None
    has_own_inputs = has_own(model, _PREPARE) or has_own(model, "create_masks_for_generate")
    if has_own_inputs or not model._can_compile_fullgraph or has_states(request.stock_cache):
        return None
    mask, positions, cached = given["attention_mask"], given["position_ids"], cached_tokens(request.stock_cache)
    name = "inputs_embeds" if "inputs_embeds" in given and not config.is_assistant else "input_ids"
    prompt = given.pop("inputs_embeds", None) if name == "inputs_embeds" else request.input_ids
    if mask.dim() != 2 or positions.dim() != 2 or "inputs_embeds" in given:
        return None
    # A mask that is longer than the tokens means that they leave out those in the cache.
    first = cached if name == "inputs_embeds" or mask.shape[1] == prompt.shape[1] else 0
    if (count := prompt.shape[1] - first) <= 0:
        return None
    # Under an additive mask, a fully masked row is the mean over all cache slots, including the empty ones.
    visible_rows = mask if request.returns_cache else mask[:, -1:]
    is_additive = model.config._attn_implementation == "eager" or getattr(model.config, "alibi", False)
    if is_additive and not visible_rows.all():
        return None
    return Arguments.of(given | {name: prompt[:, first:], "position_ids": positions[:, -count:]}, names)


def step_after_prompt(prompt: Arguments) -> Arguments:
    """Returns the arguments of the step after a `plain_prompt`. Its tokens are yet to be chosen."""
    positions = prompt.positions[:, -1:] + 1
    tokens = positions.new_zeros((len(prompt.tokens), 1), dtype=torch.long)
    return prompt.replace(tokens=tokens, positions=positions, inputs_embeds=None)


def step_after_prefill(model: Any, request: Request, outputs: Any) -> Arguments:
    """Returns the arguments that transformers' loop would give its first step. Its tokens are yet to be chosen."""
    if outputs.get(request.names.cache) is not request.stock_cache:
        raise Declined("the model replaces the cache that it is given")
    first = _prepared(model, request, outputs, count=1)
    if first.cache is not request.stock_cache or getattr(first.tokens, "shape", ())[1:] != (1,):
        raise Declined("a step does not get one token and the cache")
    first.check_sizes(filled := cached_tokens(request.stock_cache))
    if filled >= (known_positions(model, first) or filled + 1):  # a trial step could index beyond a table
        raise Declined("the prompt takes all of the model's positions")
    # A model's own method may depend on the length, as Phi-3's does, which drops the cache beyond one.
    assert request.max_length is not None
    steps = request.max_length - request.input_ids.shape[1] - 1 if has_own(model, _PREPARE) else 0
    if steps > _MAX_CHECKED_STEPS:
        raise Declined(f"the model has its own {_PREPARE}, and the length is too large to check it")
    if steps > 1 and not _is_later(_prepared(model, request, outputs, steps), first, steps - 1):
        raise Declined(f"the model's own {_PREPARE} treats later steps differently")
    return first


def known_positions(model: Any, step: Arguments) -> int | None:
    """Returns how many tokens surely fit the model's table of positions, or None if its config gives no size."""
    config = model.config.get_text_config(decoder=True)
    sizes = [size for name in _POSITION_TABLES if (size := getattr(config, name, None))]
    reserved = 2 if step.positions is None else 0  # a model that counts for itself may start at 2, as RoBERTa does
    return min(sizes) - reserved if sizes else None


def _prepared(model: Any, request: Request, outputs: Any, count: int) -> Arguments:
    """Returns the arguments that the model asks for after `count` new tokens."""
    settings = {"is_encoder_decoder": model.config.is_encoder_decoder, "num_new_tokens": count}
    kwargs = model._update_model_kwargs_for_generation(outputs, dict(request.model_kwargs), **settings)
    sequences = torch.nn.functional.pad(request.input_ids, (0, count)).long()
    values = dict(model.prepare_inputs_for_generation(sequences, next_sequence_length=1, **kwargs))
    if (kinds := values.get("mm_token_type_ids")) is not None:  # transformers 5.17 passes those of all tokens
        values["mm_token_type_ids"] = _dense(kinds[..., -1:])
    return Arguments.of(values, request.names)


def _is_later(last: Arguments, first: Arguments, steps: int) -> bool:
    """Returns whether `last` is what the fast loop makes of `first` in so many steps."""
    expected = first.replace(
        mask=None if first.mask is None else torch.nn.functional.pad(first.mask, (0, steps), value=1),
        positions=None if first.positions is None else first.positions + steps,
    ).values
    return expected.keys() == last.values.keys() and all(_is_same(last.values[n], v) for n, v in expected.items())


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    return isinstance(first, int | float | str) and first == second


def _dense(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)
