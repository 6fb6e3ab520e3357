"""Eager PyTorch, the three modes of torch.compile and fxfuse, each set up to run a workload on the same weights."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers

import fxfuse
from benchmarks.bench import Bench
from benchmarks.cases import require
from benchmarks.workloads import Workload
from fxfuse.torch_private import tree_flatten, tree_unflatten

EAGER, OURS = "eager", "fxfuse"
RIVALS = ("default", "reduce-overhead", "max-autotune")


class Contender:
    """A rival has all that helps it: one whole graph for exactly these shapes, and a static cache of exactly the needed
    length, which keeps its addresses from call to call. fxfuse has its defaults, and a plain `generate`.
    """

    def __init__(self, bench: Bench, workload: Workload, model: Any, inputs: dict[str, Any], name: str) -> None:
        self.name, self.workload, self._inputs = name, workload, inputs
        self.model = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
        self._forward, self._cache, self._compile_config = self.model, None, None
        compiling: dict[str, Any] = {"backend": bench.compiler, "mode": name, "fullgraph": True, "dynamic": False}
        if name == OURS:
            fxfuse.optimize(self.model, **({} if bench.gpu else {"kernels": "triton", "compiler": bench.compiler}))
        elif name != EAGER and not workload.new_tokens:
            self._forward = torch.compile(self.model, **compiling)
        elif name != EAGER:
            self._cache = transformers.StaticCache(model.config, max_cache_len=workload.length + workload.new_tokens)
            self._compile_config = transformers.CompileConfig(**compiling)
            self._compile_config._compile_all_devices = True  # or `generate` would not compile on a CPU

    def __call__(self) -> Any:
        return self.generate(self.workload.new_tokens) if self.workload.new_tokens else self._forward(**self._inputs)

    def kept(self) -> Any:
        """An output that outlives the next call, which would overwrite that of a rival's CUDA graph."""
        output = self()
        if self.workload.new_tokens or self.name not in RIVALS[1:]:
            return output
        leaves, structure = tree_flatten(output)
        return tree_unflatten([leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves], structure)

    def generate(self, new_tokens: int, **settings: Any) -> Any:
        if self._cache is not None:
            self._cache.reset()
            settings |= {"past_key_values": self._cache, "compile_config": self._compile_config}
        # Every step looks for the end of the sequence, as in real use, but this one never comes.
        tokens = {"eos_token_id": self.model.config.vocab_size, "pad_token_id": 0}
        sequences = self.model.generate(**self._inputs, max_new_tokens=new_tokens, **tokens, **settings)
        require(sequences.shape[1] == self.workload.length + new_tokens, f"{self.name} stopped early")
        return sequences

    def warm_up(self) -> None:
        """The first call compiles and tunes, and the third is the first that replays a CUDA graph."""
        for _ in range(3):
            self()

    def prompt(self) -> None:
        """The part of a `generate` that comes before its first decode step."""
        if self.workload.new_tokens:
            self.generate(1)
