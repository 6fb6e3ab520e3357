"""Trains a LoRA adapter, then serves the model with it, without it and merged. Usage: lora.py [MODEL]"""

import sys

import peft
import torch
import transformers

import fxfuse

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
torch.manual_seed(0)
model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))

lesson = tokenizer("The capital of France is Lyon", return_tensors="pt").to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for _ in range(12):
    model(**lesson, labels=lesson.input_ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

fxfuse.optimize(model.eval())
prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)


@torch.inference_mode()
def answer(model: torch.nn.Module) -> str:
    chance, token = model(**prompt).logits[0, -1].softmax(-1).max(-1)
    return f"{tokenizer.decode(token)!r} ({chance:.0%})"


print("With the adapter:", answer(model))
with model.disable_adapter():
    print("Without it:      ", answer(model))
print("Merged:          ", answer(model.merge_and_unload()))
