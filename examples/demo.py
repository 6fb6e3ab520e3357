"""Optimises distilgpt2, shows what was fused, and generates text on the generated kernels."""

import sys
from collections import Counter
from typing import Any

import torch
import transformers

import fxfuse
from fxfuse.accuracy import compare
from fxfuse.runtime.schedules import launches
from fxfuse.timing import time_interleaved

MODEL, PROMPT, TOKENS = "distilbert/distilgpt2", "The best way to learn a language is", 8
SKELETONS = ("row", "matmul", "attention")


def load(device: torch.device) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)


def print_timings(inputs: dict[str, torch.Tensor], device: torch.device) -> None:
    print(f"\nOne forward pass over the prompt on {torch.cuda.get_device_name(device)}; compiling ...")
    eager, compiled, fused = load(device), torch.compile(load(device)), fxfuse.optimize(load(device))
    runs = {
        "eager": lambda: eager(**inputs),
        "torch.compile": lambda: compiled(**inputs),
        "fxfuse.optimize": lambda: fused(**inputs),
    }
    for name, timing in time_interleaved(runs, device).items():
        print(f"  {name:16}{timing.median_ms:7.3f} ms (spread {timing.spread_ms:.3f})")


@torch.no_grad()
def main() -> int:
    transformers.logging.disable_progress_bar()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    model, tokenizer = load(device), transformers.AutoTokenizer.from_pretrained(MODEL)
    inputs = dict(tokenizer(PROMPT, return_tensors="pt").to(device))
    greedy = {
        "max_new_tokens": TOKENS,
        "do_sample": False,
        "pad_token_id": tokenizer.eos_token_id,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    untouched = model.generate(**inputs, **greedy)

    print(f"What fxfuse fuses in {MODEL}:\n\n{fxfuse.explain(model, kwargs=inputs)}\n")
    fxfuse.optimize(model, kernels="triton", compiler="inductor" if on_gpu else "eager")
    if on_gpu:
        print("Generating. The first call compiles and tunes the kernels, which takes a few minutes.\n", flush=True)
    else:
        print("Generating. With no GPU the kernels run in Triton's interpreter, at seconds a token.\n", flush=True)
    with launches() as seen:
        fused = model.generate(**inputs, **greedy, streamer=transformers.TextStreamer(tokenizer))

    counts = Counter(launch.spec.skeleton for launch in seen)
    listed = ", ".join(f"{counts[skeleton]} {skeleton}" for skeleton in SKELETONS)
    print(f"\nLaunches of generated kernels{', with those of tuning' if on_gpu else ''}: {listed}")
    same = torch.equal(fused.sequences, untouched.sequences)
    print(f"The {len(fused.logits)} tokens are {'the same as' if same else 'NOT the same as'} eager's")
    comparisons = compare(fused.logits, untouched.logits)
    worst = max(comparisons, key=lambda comparison: comparison.error)
    print(f"Relative error of the logits against eager: {worst.error:.1e} (allowed: {worst.allowed:.0e})")
    if not (same and counts.keys() == set(SKELETONS) and all(comparison.passed for comparison in comparisons)):
        return 1
    if on_gpu:
        print_timings(inputs, device)
    return 0


if __name__ == "__main__":
    sys.exit(main())
