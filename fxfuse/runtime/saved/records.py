"""What the ops of a saved graph carry, and the table of the classes in it."""

from __future__ import annotations

import importlib
from dataclasses import dataclass

import torch

from fxfuse.codegen.attention import spec as attention
from fxfuse.codegen.convolution import spec as convolution
from fxfuse.codegen.dequantise import spec as dequantise
from fxfuse.codegen.experts import spec as experts
from fxfuse.codegen.heads import spec as heads
from fxfuse.codegen.indexer import spec as indexer
from fxfuse.codegen.kernel import Spec
from fxfuse.codegen.matmul import low_rank_spec as low_rank
from fxfuse.codegen.matmul import spec as matmul
from fxfuse.codegen.router import spec as router
from fxfuse.codegen.router.reference import STEPS
from fxfuse.codegen.row import spec as row
from fxfuse.ir.quantisation import Blocks, Quantisation
from fxfuse.ir.recipe import CHOICES, FP8Recipe
from fxfuse.runtime.ops import Policy
from fxfuse.runtime.saved.codec import Codec


@dataclass(frozen=True)
class Argument:
    """One of an op's tensors. A negative size `~i` stands for the call's varying size number i."""

    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class SavedCall:
    """`policy.kernels` is what the user asked for. `varying` has an example of each varying size, if there is one."""

    spec: Spec
    policy: Policy
    arguments: tuple[Argument, ...]
    varying: tuple[int | None, ...] = ()


# Files hold these keys, so a class may move or change its name, but its key must never change.
CLASSES: dict[str, type] = {
    "call": SavedCall,
    "argument": Argument,
    "policy": Policy,
    "recipe": FP8Recipe,
    "row": row.RowSpec,
    "operand": row.Operand,
    "factor": row.Factor,
    "output": row.Output,
    "matmul": matmul.MatmulSpec,
    "product": matmul.Product,
    "branch": matmul.Branch,
    "adapter": matmul.Adapter,
    "loss": matmul.Loss,
    "low_rank": low_rank.LowRankSpec,
    "low_rank_product": low_rank.LowRankProduct,
    "quantisation": Quantisation,
    "blocks": Blocks,
    "dequantise": dequantise.DequantiseSpec,
    "attention": attention.AttentionSpec,
    "attention_gradient": attention.AttentionGradSpec,
    "heads": heads.HeadsSpec,
    "joined_heads": heads.JoinedHeadsSpec,
    "head_formula": heads.HeadFormula,
    "read": heads.Read,
    "stream": heads.Stream,
    "experts": experts.ExpertsSpec,
    "experts_order": experts.OrderSpec,
    "experts_gradient": experts.GradientSpec,
    "router": router.RouterSpec,
    "router_step": router.Step,
    "router_result": router.Result,
    "indexer": indexer.IndexerSpec,
    "convolution": convolution.ConvolutionSpec,
    "convolution_result": convolution.Result,
}
CODEC = Codec(CLASSES, {(router.Step, "name"): STEPS, **{(FP8Recipe, name): own for name, own in CHOICES.items()}})

# A kind's `kernel` module registers its kernels. The process that loads a graph may never import the passes, which do.
for _kind in {cls.__module__.rpartition(".")[0] for cls in CLASSES.values() if issubclass(cls, Spec)}:
    importlib.import_module(f"{_kind}.kernel")
