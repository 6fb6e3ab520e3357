"""fxfuse as a torch.compile backend. The name is an entry point, so nothing of fxfuse's is imported."""

import torch
import transformers

device = "cuda" if torch.cuda.is_available() else "cpu"
config = transformers.BertConfig(
    vocab_size=100, hidden_size=64, num_hidden_layers=1, num_attention_heads=4, intermediate_size=128
)
model = transformers.BertModel(config).to(device).eval()

# The default, kernels="auto", runs generated kernels only on a GPU. "triton" runs them on a CPU too.
compiled = torch.compile(model, backend="fxfuse", dynamic=True, options={"kernels": "triton"})

with torch.no_grad():
    for batch, length in [(2, 9), (3, 14)]:
        tokens = torch.randint(config.vocab_size, (batch, length), device=device)
        difference = compiled(tokens).last_hidden_state - model(tokens).last_hidden_state
        print(f"{batch} x {length} tokens: largest difference from eager {difference.abs().max():.1e}")
