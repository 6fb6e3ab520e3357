"""Loads a model straight onto several ranks, and generates with each rank's share of it fused.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py [MODEL]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fxfuse

MODEL = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
PROMPT = "The quickest way to the station is"

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
if on_gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if on_gpus else "gloo")
mesh = init_device_mesh("cuda" if on_gpus else "cpu", (dist.get_world_size(),))

with torch.device("meta"):  # no rank ever holds the whole model
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL)).eval()
whole = model.num_parameters()
fxfuse.shard(model, mesh)
fxfuse.optimize(model, compiler="inductor" if on_gpus else "eager")
fxfuse.load(model, MODEL)

tokenizer = AutoTokenizer.from_pretrained(MODEL)
inputs = tokenizer(PROMPT, return_tensors="pt").to(model.device)
(tokens,) = model.generate(**inputs, max_new_tokens=8, do_sample=False, pad_token_id=tokenizer.eos_token_id)

if dist.get_rank() == 0:
    print(f"Each of {mesh.size()} ranks holds {model.num_parameters():,} of {whole:,} parameters.")
    print(tokenizer.decode(tokens))
    print(fxfuse.report(model))
dist.destroy_process_group()
