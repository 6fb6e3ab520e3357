"""Architectures of transformers for which nothing in the planner was written."""

import pytest
import torch

import fxfuse
from testbed.architectures import build
from tests.distributed.checks import ON_TORCH, assert_same_gradients, assert_same_outputs, loss_of, own_part
from tests.distributed.test_checkpoints import on_meta

pytestmark = pytest.mark.sweep


def from_meta(mesh, name, folder, options):
    whole, inputs = build(name)
    model = fxfuse.load(fxfuse.shard(on_meta(whole), mesh), folder)
    output, expected = model(**inputs), whole(**inputs)
    assert_same_outputs(output, expected)
    for each in (output, expected):
        loss_of(each).backward()
    assert_same_gradients(model, whole, lambda name, gradient: own_part(model, name, gradient, mesh))
    remarks = {remark.module.rpartition(".")[2] for remark in fxfuse.report(model).remarks}
    if whole.can_generate():
        prompt = {"input_ids": inputs["input_ids"][:1, :5], "max_new_tokens": 6, "min_new_tokens": 6}
        prompt |= {"decoder_start_token_id": 0} if whole.config.is_encoder_decoder else {}
        assert torch.equal(model.generate(**prompt), whole.generate(**prompt))
    if options:
        with torch.no_grad():
            assert_same_outputs(fxfuse.optimize(model, **options)(**inputs), expected)
        assert fxfuse.report(model).graphs == 1
    return remarks


@pytest.mark.parametrize(
    ("name", "whole", "options"),
    [
        ("seq2seq/t5", set(), None),  # a learned bias for each head, which the first layer hands to the others
        ("causal/bloom", set(), ON_TORCH),  # ALiBi arrives whole, with the batch and the heads in one axis
        ("causal/phi3", set(), ON_TORCH),  # packed groups, sliced by numbers from the config
        ("causal/falcon", set(), None),  # one key head, and a parallel block
        ("causal/codegen", set(), None),  # q, v and k are packed in four slabs
        ("causal/gemma2", set(), None),  # a sliding cache
        ("causal/gpt_oss", {"experts"}, None),  # a sink for each head
        ("causal/olmo2", {"self_attn"}, None),  # a norm over all heads
        ("masked/albert", set(), None),  # one layer, called many times
        ("image/beit", set(), None),
    ],
)
def test_it_matches_from_meta_and_says_what_stays_whole(on_ranks, tmp_path, name, whole, options):
    build(name)[0].save_pretrained(tmp_path)
    assert on_ranks(2, from_meta, name, tmp_path, options) == [whole] * 2
