"""Completes prompts through a transformers pipeline. Usage: generate_text.py [MODEL]"""

import sys

import transformers

import fxfuse

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
generator = transformers.pipeline("text-generation", name)
generator.tokenizer.pad_token = generator.tokenizer.pad_token or generator.tokenizer.eos_token
fxfuse.optimize(generator.model)

prompts = ["The best way to learn a language is", "Compilers are"]
for (answer,) in generator(prompts, batch_size=2, max_new_tokens=8, do_sample=False):
    print(repr(answer["generated_text"]))
