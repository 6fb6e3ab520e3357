"""Saves a tiny Llama as transformers saves a quantised one, and damages the result."""

import json

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from testbed import models
from testbed.quantised import quantised

DOWN = "model.layers.0.mlp.down_proj"
FORMS = ("nf4", "llm-int8", "torchao-int8", "torchao-int4", "block-fp8")


def opened(folder, **settings):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **settings)


def save_all(root):
    from torchao.quantization import Int4WeightOnlyConfig, Int8WeightOnlyConfig

    models.build("llama", layers=1).bfloat16().save_pretrained(plain := root / "plain")
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.bfloat16}
    int8 = transformers.TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))
    made = {
        "nf4": opened(plain, quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)),
        "llm-int8": opened(plain, quantization_config=transformers.BitsAndBytesConfig(load_in_8bit=True)),
        "torchao-int8": opened(plain, quantization_config=int8),
        # The libraries' own quantisers for these two need a GPU.
        "torchao-int4": (int4 := quantised(opened(plain), "torchao-int4")),
        "block-fp8": (fp8 := quantised(opened(plain), "block-fp8")),
    }
    int4.hf_quantizer = made["torchao-int8"].hf_quantizer
    int4.config.quantization_config = transformers.TorchAoConfig(Int4WeightOnlyConfig(group_size=32))
    fp8.config.quantization_config = transformers.FineGrainedFP8Config(weight_block_size=(16, 32))
    for form, model in made.items():
        model.save_pretrained(root / form)


def damage(folder, key, *, drops):
    """Drops the tensor, or else its last row."""
    with safe_open(file := folder / "model.safetensors", "pt") as held:
        metadata = held.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    whole = tensors.pop(key)
    save_file(tensors if drops else tensors | {key: whole[:-1].clone()}, file, metadata)


def set_method(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))
