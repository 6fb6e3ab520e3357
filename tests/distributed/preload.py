"""What every rank needs, imported once. A first compilation imports much more."""

import peft  # noqa: F401
import torch.distributed.fsdp
import torch.distributed.pipelining
import transformers

import fxfuse.integrations.generation.entry
import fxfuse.integrations.inputs
import fxfuse.integrations.weights
from tests.distributed.checks import ON_TORCH

for name in ("GPT2LMHeadModel", "GPTJForCausalLM", "CLIPModel", "BertModel", "LlamaModel", "GPTNeoXModel", "Trainer"):
    getattr(transformers, name)

torch.set_num_threads(1)
with torch.no_grad():
    fxfuse.optimize(torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Linear(4, 4)), **ON_TORCH)(torch.ones(2, 4))
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
    torch.compiler.reset()
