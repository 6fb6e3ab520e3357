"""Pretrained models from outside the reference five, and timm's ViT."""

import pytest
import torch
import transformers

from fxfuse.integrations.inputs import made_up_inputs
from testbed.models import randomise
from testbed.trial import judge

PRETRAINED = {
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "google/vit-base-patch16-224": transformers.AutoModelForImageClassification,
    "facebook/dinov2-small": transformers.AutoModel,
    "openai/whisper-tiny": transformers.AutoModelForSpeechSeq2Seq,
    "EleutherAI/pythia-70m": transformers.AutoModelForCausalLM,
    "FacebookAI/roberta-base": transformers.AutoModelForMaskedLM,
}


def assert_fully_fused(verdict):
    assert (verdict.status, verdict.reasons, verdict.graphs) == ("right", [], 1)
    assert verdict.launches


@pytest.mark.sweep
@pytest.mark.parametrize("name", PRETRAINED)
def test_a_pretrained_model_is_fully_fused_and_within_tolerance(name):
    model = PRETRAINED[name].from_pretrained(name, dtype=torch.float32)
    inputs = made_up_inputs(model, 2 if model.main_input_name == "input_ids" else 1, 8)
    if "pixel_values" in inputs:
        inputs["pixel_values"] = inputs["pixel_values"][..., :224, :224].clone()
    assert_fully_fused(judge(model, inputs))


@pytest.mark.parametrize("sdpa", [True, False])
def test_timms_vit(sdpa):
    from timm.models.vision_transformer import VisionTransformer  # which the oldest stack does not install

    model = VisionTransformer(16, 8, num_classes=5, embed_dim=32, depth=1, num_heads=2, qk_norm=True, init_values=0.5)
    model.blocks[0].attn.fused_attn = sdpa
    assert_fully_fused(judge(randomise(model, gain=5.0).eval(), {"x": torch.randn(2, 3, 16, 16)}))
