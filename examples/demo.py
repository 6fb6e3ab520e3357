"""Optimises distilgpt2, shows what was fused, and generates text on the generated kernels.

On a GPU it also prints the tokens a second, before and after.
"""

import sys
from collections import Counter
from typing import Any

import torch
import transformers

import fxfuse
from fxfuse.inspection.timing import time_interleaved
from fxfuse.runtime.accuracy import compare
from fxfuse.runtime.schedules import launches

MODEL, PROMPT, TOKENS = "distilbert/distilgpt2", "The best way to learn a language is", 8
GPU_TOKENS, ROUNDS = 64, 5
SKELETONS = ("row", "matmul", "attention")


def load(device: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)


def on_the_gpu(tokenizer: Any, inputs: dict[str, Any], greedy: dict[str, Any]) -> bool:
    settings = inputs | greedy | {"max_new_tokens": GPU_TOKENS}
    untouched, model = load("cuda"), fxfuse.optimize(load("cuda"))
    print("Generating. The first call compiles and tunes the kernels, which takes a few minutes.\n", flush=True)
    expected, tokens = untouched.generate(**settings), model.generate(**settings)
    print(tokenizer.decode(tokens[0]))

    count, same = tokens.shape[1] - inputs["input_ids"].shape[1], torch.equal(tokens, expected)
    print(f"\nThe {count} tokens are {'the same as' if same else 'NOT the same as'} eager's")
    print(f"Tokens a second on {torch.cuda.get_device_name()}, in fp32:")
    runs = {"before": lambda: untouched.generate(**settings), "after": lambda: model.generate(**settings)}
    for name, timing in time_interleaved(runs, model.device, rounds=ROUNDS).items():
        print(f"  {name:8}{1e3 * count / timing.median_ms:8.1f}")
    return same


def in_the_interpreter(tokenizer: Any, inputs: dict[str, Any], greedy: dict[str, Any]) -> bool:
    settings = inputs | greedy | {"max_new_tokens": TOKENS, "return_dict_in_generate": True, "output_logits": True}
    model = load("cpu")
    untouched = model.generate(**settings)
    fxfuse.optimize(model, kernels="triton", compiler="eager")
    print("Generating. With no GPU the kernels run in Triton's interpreter, at seconds a token.\n", flush=True)
    with launches() as seen:
        fused = model.generate(**settings, streamer=transformers.TextStreamer(tokenizer))

    counts = Counter(launch.spec.skeleton for launch in seen)
    print(f"\nLaunches of generated kernels: {', '.join(f'{counts[skeleton]} {skeleton}' for skeleton in SKELETONS)}")
    same = torch.equal(fused.sequences, untouched.sequences)
    print(f"The {len(fused.logits)} tokens are {'the same as' if same else 'NOT the same as'} eager's")
    comparisons = compare(fused.logits, untouched.logits)
    worst = max(comparisons, key=lambda comparison: comparison.error)
    print(f"Relative error of the logits against eager: {worst.error:.1e} (allowed: {worst.allowed:.0e})")
    return same and counts.keys() == set(SKELETONS) and all(comparison.passed for comparison in comparisons)


@torch.no_grad()
def main() -> int:
    transformers.logging.disable_progress_bar()
    device, generate = ("cuda", on_the_gpu) if torch.cuda.is_available() else ("cpu", in_the_interpreter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    inputs = dict(tokenizer(PROMPT, return_tensors="pt").to(device))
    print(f"What fxfuse fuses in {MODEL}:\n\n{fxfuse.explain(load(device), kwargs=inputs)}\n")
    return 0 if generate(tokenizer, inputs, {"do_sample": False, "pad_token_id": tokenizer.eos_token_id}) else 1


if __name__ == "__main__":
    sys.exit(main())
