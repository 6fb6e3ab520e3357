"""Eager PyTorch, the modes of torch.compile and fxfuse, each set up to run a workload."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
import transformers
from torch import Tensor

import fxfuse
from benchmarks import attention
from benchmarks.bench import Bench
from benchmarks.hand_written import Decoder
from benchmarks.workloads import Workload
from fxfuse.private import tree_flatten, tree_unflatten
from fxfuse.runtime.accuracy import tensors_in
from testbed.checks import require

EAGER, OURS, HAND_WRITTEN = "eager", "fxfuse", "hand-written"
RIVALS = ("default", "reduce-overhead", "max-autotune")
WITH_CUDA_GRAPHS = (*RIVALS[1:], HAND_WRITTEN)
_CHECKED_STEPS = 16  # of a generation, one in so many and the last


def names_for(workload: Workload) -> list[str]:
    has_hand_written = workload.model == "llama" and workload.new_tokens and workload.batch == 1
    return [EAGER, *RIVALS, *([HAND_WRITTEN] if has_hand_written else []), OURS]


class Contender:
    """A rival has all that helps it: the fastest attention kernel, one whole graph for exactly these shapes, and a
    static cache of exactly the needed length. fxfuse has its defaults, and a plain `generate`.
    """

    def __init__(
        self,
        bench: Bench,
        workload: Workload,
        model: Any,
        inputs: dict[str, Any],
        name: str,
        precision: str | None = None,
    ) -> None:
        self.name, self.workload, self.model, self.inputs = name, workload, model, inputs
        self.callee, self._cache, self._compile_config = model, None, None
        self._first_turn: Any = None
        self.set_up = attention.use_fastest(bench, model, workload) if name in RIVALS else {}
        slots = workload.length + workload.new_tokens
        compiling: dict[str, Any] = {"backend": bench.compiler, "mode": name, "fullgraph": True, "dynamic": False}
        if name == OURS:
            options = {} if bench.gpu else {"kernels": "triton", "compiler": bench.compiler}
            fxfuse.optimize(model, precision=precision, padded_outputs=workload.padded_outputs, **options)
        elif name == HAND_WRITTEN:
            self.callee = Decoder(model, slots, **compiling | {"mode": "max-autotune"})
        elif name != EAGER and not workload.new_tokens:
            self.callee = torch.compile(model, **compiling)
        elif name != EAGER:
            self._cache = transformers.StaticCache(model.config, max_cache_len=slots)
            if any(self._cache.is_sliding):  # such a layer counts its tokens in an int, which must become symbolic
                compiling["dynamic"] = None
            if model.config.is_encoder_decoder:
                encoded = transformers.StaticCache(model.config, max_cache_len=model.config.max_source_positions)
                self._cache = transformers.EncoderDecoderCache(self._cache, encoded)
            self._compile_config = transformers.CompileConfig(**compiling)
            self._compile_config._compile_all_devices = True  # or `generate` would not compile on a CPU

    def __call__(self) -> Any:
        return self.generate(self.workload.new_tokens) if self.workload.new_tokens else self.callee(**self.inputs)

    def kept(self) -> Any:
        """An output that outlives the next call, which would overwrite that of a rival's CUDA graph."""
        output = self()
        if self.workload.new_tokens or self.name not in WITH_CUDA_GRAPHS:
            return output
        leaves, structure = tree_flatten(output)
        return tree_unflatten([leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves], structure)

    def generate(self, new_tokens: int, **settings: Any) -> Any:
        if self._cache is not None:
            self._cache.reset()
            settings |= {"past_key_values": self._cache, "compile_config": self._compile_config}
        if self._first_turn is not None:
            settings["past_key_values"] = copy.deepcopy(self._first_turn)
        # Every step looks for the end of the sequence, as in real use, but this one never comes.
        tokens = {"eos_token_id": self.model.config.vocab_size, "pad_token_id": 0}
        sequences = self.callee.generate(**self.inputs, max_new_tokens=new_tokens, **tokens, **settings)
        require(sequences.shape[1] == self.workload.length + new_tokens, f"{self.name} stopped early")
        return sequences

    def continue_a_chat(self) -> None:
        """From now on, each call gets the first half of its prompt in the cache that an earlier turn returned."""
        half = {name: tensor[:, : self.workload.length // 2] for name, tensor in self.inputs.items()}
        *_, self._first_turn = self.model.generate(**half, max_new_tokens=1, return_dict_in_generate=True).values()

    def warm_up(self) -> None:
        """The first call compiles and tunes, and the third is the first that replays a CUDA graph."""
        for _ in range(3):
            self()

    def prompt(self) -> None:
        """The part of a `generate` that comes before its first decode step."""
        if self.workload.new_tokens:
            self.generate(1)

    def _wanted(self, output: Tensor) -> Tensor:
        is_whole = self.workload.padded_outputs or output.dim() < 3
        return output if is_whole else output[self.inputs["attention_mask"].bool()]

    def values(self) -> dict[str, Tensor]:
        """What is compared with the untouched model's, on the CPU.

        Greedy tokens may part ways in bf16, so a generation gives its logits along tokens that all contenders share.
        """
        count = self.workload.new_tokens
        if not count:
            return {name: self._wanted(tensor).cpu() for name, tensor in tensors_in(self())}
        # The call that is timed has no processor, and so may take a shorter way than the one that is checked.
        watched = self.generate(count, logits_processor=[lambda _, scores: scores])
        require(self.name != OURS or torch.equal(watched, self()), "a plain generate chose other tokens")
        generator, seen = torch.Generator("cpu").manual_seed(0), {}
        tokens = enumerate(torch.randint(self.model.config.vocab_size, (count, len(watched), 1), generator=generator))

        def dictate(_: Tensor, scores: Tensor) -> Tensor:
            step, chosen = next(tokens)
            if step % _CHECKED_STEPS == 0 or step == count - 1:
                seen[f"logits of step {step}"] = scores.to("cpu", copy=True)
            return torch.full_like(scores, -math.inf).scatter_(1, chosen.to(scores.device), 0.0)

        self.generate(count, logits_processor=[dictate])
        return seen
