"""The contenders on 4-bit weights. Each is checked against eager PyTorch on the values that its own codes stand for."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import fxfuse
from benchmarks import attention, inductor_private
from benchmarks.bench import Bench, require_same
from benchmarks.contenders import EAGER, OURS, WITH_CUDA_GRAPHS, Contender
from benchmarks.workloads import Workload, prepare
from fxfuse.integrations.dequantising import Dequantising, settle
from fxfuse.weights import int4
from fxfuse.weights.quantised import Quantised, quantise
from testbed.checks import require
from testbed.quantised import quantised

INT4, NF4 = "int4", "nf4"
# Each rival's set-ups, with the contender that runs each. A target must hold against all, and so against the fastest.
TORCH_INT4 = {f"torch-int4-{mode}": mode for mode in WITH_CUDA_GRAPHS}
BITSANDBYTES = {f"bitsandbytes-{mode}": mode for mode in (EAGER, "reduce-overhead", "max-autotune")}
NAMES = (INT4, NF4, *TORCH_INT4, *BITSANDBYTES)


class TorchInt4(nn.Module):
    """A linear on torch's own int4 kernel, with the codes that `precision="int4"` chooses."""

    packed: Tensor
    scales: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        require(linear.bias is None, "torch's int4 kernel takes no bias")
        codes, scales = _for_torch(linear)
        self.register_buffer("packed", inductor_private.pack_int4(codes))
        self.register_buffer("scales", scales.transpose(0, 1).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        rows = inductor_private.int4_matmul(x.reshape(-1, x.shape[-1]), self.packed, int4.GROUP, self.scales)
        return rows.reshape(*x.shape[:-1], -1)


def checked_contender(bench: Bench, workload: Workload, name: str) -> Contender:
    model, inputs = prepare(bench, workload)
    if name == NF4 or name in BITSANDBYTES:
        settle(quantised(model, "nf4"))
    values = _own_int4 if name == INT4 else _torch_int4 if name in TORCH_INT4 else _nf4
    linears = [linear for _, linear in _linears(model, model.lm_head)][name == INT4 :]  # fxfuse also keeps the first
    untouched, exact = (
        Contender(bench, workload, _plain(model, linears, values, dtype), inputs, EAGER).values()
        for dtype in (torch.bfloat16, torch.float32)
    )
    mode = {**TORCH_INT4, **BITSANDBYTES}.get(name, OURS)
    contender = Contender(bench, workload, model, inputs, mode, precision=INT4 if name == INT4 else None)
    if name in TORCH_INT4:
        for path, linear in _linears(contender.callee, model.lm_head):
            contender.callee.set_submodule(path, TorchInt4(linear))

    graphs, skips = inductor_private.graphs_compiled(), inductor_private.cuda_graph_skips()
    with inductor_private.generated_code() as modules:
        contender.warm_up()
    if mode == OURS:
        fused = [each for each in fxfuse.report(model).remarks if each.kind == "fused" and each.rule == "mlp"]
        require(fused and all("int4" in each.reason or "4-bit" in each.reason for each in fused), "it is not in 4 bits")
    elif mode != EAGER:
        require(inductor_private.graphs_compiled() > graphs, f"{name} compiled nothing")
        require(not bench.gpu or inductor_private.cuda_graph_skips() == skips, f"{name} skipped its CUDA graphs")
        attention.require_called(contender.set_up.get("attention"), "\n".join(modules))
    require_same(contender.values(), untouched, exact, who=name)
    return contender


def _plain(model: Any, linears: list[nn.Linear], values: Callable[[Any], Tensor], dtype: torch.dtype) -> Any:
    """Returns a copy of the model in `dtype`, whose `linears` hold their `values`."""

    def plain(linear: nn.Linear) -> nn.Linear:
        new = nn.Linear(linear.in_features, linear.out_features, bias=False, device="meta")
        new.weight = nn.Parameter(values(linear).to(dtype), requires_grad=False)
        return new

    copied = copy.deepcopy(model, {id(each): plain(each) for each in linears})
    return copied.float() if dtype == torch.float32 else copied


def _linears(model: nn.Module, head: nn.Module) -> list[tuple[str, nn.Linear]]:
    """Every contender keeps the head in bf16, as fxfuse and transformers do."""
    return [(path, each) for path, each in model.named_modules() if isinstance(each, nn.Linear) and each is not head]


def _own_int4(linear: nn.Linear) -> Tensor:
    return Quantised(*quantise(linear.weight, int4.CODES, 0), 0, torch.float32).dequantised()


def _for_torch(linear: nn.Linear) -> tuple[Tensor, Tensor]:
    """Returns a code in each byte, and each group's scale and the value of its code 8, as torch's kernel reads them."""
    packed, scales = quantise(linear.weight, int4.CODES, 0)
    scale, zero = scales.unbind(2)
    return torch.stack([packed & 15, packed >> 4], 2).flatten(1), torch.stack([scale, (8 - zero) * scale], 2)


def _torch_int4(linear: nn.Linear) -> Tensor:
    codes, scales = _for_torch(linear)
    scale, middle = scales.float().repeat_interleave(int4.GROUP, 1).unbind(2)
    return (codes.float() - 8) * scale + middle


def _nf4(linear: nn.Linear) -> Tensor:
    return Dequantising(linear).weight
