"""A part of a mask that provably hides nothing is dropped, and no other part is."""

import pytest
import torch

from fxfuse.codegen.kernel import bind
from fxfuse.frontend.analysis import analyse
from fxfuse.options import Options
from fxfuse.runtime.schedules import launches
from testbed import models
from tests.codegen.real_kernels import Kernel, in_training
from tests.patterns.test_mask import APPLIED
from tests.support import Block, check, swept

LENGTH = 6


def same_sequence(positions, before=1, step=1, change=lambda ends: ends):
    """As transformers finds packed sequences."""
    positions = positions[None].expand(2, -1)
    ends = change(torch.diff(positions, prepend=positions[:, :1] - before) != step).cumsum(-1)
    batch, index = torch.arange(2)[:, None, None, None], torch.arange(positions.shape[1])
    return ends[batch, index[:, None]] == ends[batch, index]


def ended_in_place(ends):
    ends[:, 3] = True
    return ends


# Each takes the keys' indices. The flag says whether the term is proven to hold everywhere.
TERMS = {
    "one sequence": (lambda k: same_sequence(k + 0), True),
    "one sequence, from 5": (lambda k: same_sequence(k + 5), True),
    "no index is negative": (lambda k: k[None] >= 0, True),
    "steps of two": (lambda k: same_sequence(torch.arange(0, 2 * len(k), 2), before=2), False),
    "another step is expected": (lambda k: same_sequence(k, step=2), False),
    "the first starts a sequence": (lambda k: same_sequence(k, before=0), False),
    "positions restart": (lambda k: same_sequence(k % 4), False),
    "an end is written": (lambda k: same_sequence(k, change=ended_in_place), False),
    "the first key is hidden": (lambda k: (k[None] >= 1) | (k[:, None] == 0), False),
    "indices fall": (lambda k: torch.arange(3, 3 - len(k), -1)[None] >= 0, False),
    "one index": (lambda k: k[None] != 2, False),
}


def attentions(model, *args, **kwargs):
    with launches() as seen:
        check(model, *args, **kwargs)
    return {(each.spec.causal, each.spec.solid_score is None) for each in seen if each.spec.skeleton == "attention"}


@pytest.mark.parametrize(
    ("term", "applied", "causal"),
    [
        *((term, "sdpa", True) for term in TERMS),
        *(("one sequence", applied, False) for applied in ("sdpa", "added")),
        *(swept(term, applied, False) for term in TERMS for applied in ("filled", "selected")),
    ],
)
def test_only_a_term_that_holds_everywhere_is_dropped(term, applied, causal):
    built, is_proven = TERMS[term]

    def forward(self, q, k, v):
        keys = torch.arange(k.shape[2])
        seen = built(keys).expand(2, 1, len(keys), len(keys))
        return APPLIED[applied](q, k, v, seen & (keys <= keys[:, None]) if causal else seen)

    assert attentions(Block(forward), *torch.randn(3, 2, 1, LENGTH, 16)) == {(causal and is_proven, is_proven)}


@pytest.mark.parametrize(
    ("positions", "shift", "ahead", "is_causal"),
    [
        (lambda k: k + 3, 0, 0, True),
        (lambda k: k + 3, 0, 1, False),
        (lambda k: k, 2, 0, False),
        (lambda k: k % 4, 0, 0, False),
        (lambda k: torch.arange(0, -len(k), -1), 0, 0, False),
    ],
    ids=["counting", "one ahead", "negative indices", "restarting", "falling"],
)
def test_positions_that_count_up_compare_as_their_indices_do(positions, shift, ahead, is_causal):
    def forward(self, q, k, v):
        index, batch = torch.arange(k.shape[2]), torch.arange(2)[:, None, None, None]
        table, index = positions(index)[None].expand(2, -1), index - shift
        return APPLIED["sdpa"](q, k, v, table[batch, index] <= table[batch, index[:, None]] + ahead)

    assert attentions(Block(forward), *torch.randn(3, 2, 1, LENGTH, 16)) == {(is_causal, is_causal)}


@pytest.mark.oldest
@pytest.mark.parametrize(("name", "causal"), [("llama", True), swept("gpt2", True), ("bert", False)])
def test_a_call_with_no_mask_needs_no_summary(name, causal):
    model = models.build(name, layers=1)
    inputs = {"input_ids": models.padded_batch(model)["input_ids"]} | ({"use_cache": False} if causal else {})
    assert attentions(model, **inputs) == {(causal, True)}


def test_so_training_without_a_cache_may_use_the_vendors_attention():
    model = models.build("llama", layers=1)
    inputs = {"input_ids": models.padded_batch(model)["input_ids"], "use_cache": False}
    uses = analyse(model, (), inputs, Options(kernels="triton", strict=True)).uses
    kernels = in_training([Kernel(use.op.spec, use.tensors) for use in uses])
    forward, backward = (kernel for kernel in kernels if kernel.spec.skeleton.startswith("attention"))
    assert (forward.spec.causal, forward.spec.operands) == (True, ())
    for kernel in (forward, backward):
        call = bind(kernel.spec, [torch.empty_like(tensor, device="cpu") for tensor in kernel.tensors])
        assert call.kernel.vendor_schedules(call)


def test_positions_from_the_caller_still_separate_packed_sequences():
    model, positions = models.build("llama", layers=1), torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
    assert attentions(model, input_ids=positions + 2, position_ids=positions, use_cache=False) == {(False, False)}
