"""Warms every bucket before serving, so that no request waits for compiling or tuning.

Run it once with FXFUSE_CACHE_DIR set and ship that folder: a process that finds it there times nothing.
"""

import itertools

import torch
import transformers

import fxfuse

device = "cuda" if torch.cuda.is_available() else "cpu"
# What the service accepts. Without a GPU the kernels are interpreted, which is slow.
MAX_BATCH, MAX_LENGTH = (8, 128) if device == "cuda" else (2, 8)

config = transformers.BertConfig(
    vocab_size=100, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, intermediate_size=128
)
model = transformers.BertModel(config).to(device).eval()
fxfuse.optimize(model, **({} if device == "cuda" else {"kernels": "triton", "compiler": "eager"}))


@torch.inference_mode()
def serve(batch: int, length: int) -> torch.Tensor:
    tokens = torch.randint(config.vocab_size, (batch, length), device=device)
    return model(input_ids=tokens, attention_mask=torch.ones_like(tokens)).last_hidden_state


def edges(smallest: int, largest: int) -> list[int]:
    """Both ends of each bucket, because attention goes by the length and also by a multiple of it."""
    ends = [1 << exponent for exponent in range(largest.bit_length())]
    return sorted(
        {size for size in (smallest, *ends, *(end + 1 for end in ends), largest) if smallest <= size <= largest}
    )


# Requests hold at least the two tokens that mark their start and end.
for batch, length in itertools.product(edges(1, MAX_BATCH), edges(2, MAX_LENGTH)):
    serve(batch, length)
warm = fxfuse.report(model)
print(warm)

for _ in range(5):
    serve(int(torch.randint(1, MAX_BATCH + 1, ())), int(torch.randint(2, MAX_LENGTH + 1, ())))
served = fxfuse.report(model)
print(f"\nWarmed {len(warm.choices)} buckets in {warm.graphs} graphs.")
print(f"Serving added {len(served.choices) - len(warm.choices)} buckets and {served.graphs - warm.graphs} graphs.")
