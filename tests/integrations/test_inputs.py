import pytest
import torch

from fxfuse.integrations.checkpoints import open_checkpoint
from fxfuse.integrations.errors import BadInput
from fxfuse.integrations.inputs import decode_inputs, made_up_inputs
from tests.integrations.configs import config_folder

TEXT = {"input_ids": (3, 7), "attention_mask": (3, 7)}
IMAGE = {"pixel_values": (3, 3, 16, 16)}
DECODER = {"decoder_input_ids": (3, 7)}


def model_of(folder, model_type, dtype=None, **changes):
    return open_checkpoint(config_folder(folder, model_type, **changes)).build(torch.device("cpu"), dtype, None)


@pytest.mark.parametrize(
    ("model_type", "shapes"),
    [
        ("gpt2", TEXT),
        ("llama", TEXT),
        ("bert", TEXT),
        ("vit", IMAGE),
        ("clip", TEXT | IMAGE),
        ("t5", TEXT | DECODER),
        ("bart", TEXT | DECODER),
        ("whisper", {"input_features": (3, 8, 20)} | DECODER),
        ("wav2vec2", {"input_values": (3, 80)}),
        ("audio-spectrogram-transformer", {"input_values": (3, 26, 16)}),
    ],
)
def test_the_model_runs_on_its_made_up_inputs(tmp_path, model_type, shapes):
    model = model_of(tmp_path, model_type, torch.bfloat16)
    inputs = made_up_inputs(model, batch=3, length=7)
    assert {name: tensor.shape for name, tensor in inputs.items()} == shapes
    assert model(**inputs)[0].isfinite().all()


@pytest.mark.parametrize(("model_type", "last_row"), [("gpt2", [0, 0, 1, 1]), ("bert", [1, 1, 0, 0])])
def test_rows_are_padded_on_the_side_that_the_model_expects(tmp_path, model_type, last_row):
    assert made_up_inputs(model_of(tmp_path, model_type), 2, 4)["attention_mask"].tolist() == [[1] * 4, last_row]


@pytest.mark.parametrize(("model_type", "limit"), [("gpt2", 24), ("roberta", 10), ("whisper", 20)])
def test_the_longest_length_runs_and_one_more_is_refused(tmp_path, model_type, limit):
    model = model_of(tmp_path, model_type)
    assert model(**made_up_inputs(model, length=limit))[0].shape[1] == limit
    with pytest.raises(BadInput, match=f"past the model's {limit} positions"):
        made_up_inputs(model, length=limit + 1)


def test_the_default_length_shrinks_to_fit(tmp_path):
    assert made_up_inputs(model_of(tmp_path, "roberta"))["input_ids"].shape == (2, 10)


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "t5", "whisper"])
def test_a_decode_step_gives_the_logits_of_the_prompts_last_token(tmp_path, model_type):
    model = model_of(tmp_path, model_type)
    prompt = made_up_inputs(model, batch=1, length=7)
    with torch.no_grad():
        torch.testing.assert_close(model(**decode_inputs(model, prompt)).logits, model(**prompt).logits[:, -1:])
