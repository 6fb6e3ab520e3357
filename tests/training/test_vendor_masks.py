"""Which of the vendor's attention kernels a GPU is offered for each mask in training."""

import math

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.codegen.attention import vendor
from fxfuse.codegen.kernel import bind
from fxfuse.codegen.row.spec import Operand
from fxfuse.passes import pipeline
from fxfuse.private import new_fake_mode
from tests.codegen import specs
from tests.codegen.real_kernels import Kernel, in_training
from tests.near_misses.tables import fused
from tests.patterns.test_documents import decoder
from tests.support import STRICT, swept

pytestmark = pytest.mark.oldest

BF16, LENGTH, LOWEST = torch.bfloat16, 12, torch.finfo(torch.bfloat16).min
BOTH, CUDNN, FLASH = ["cudnn", "flash"], ["cudnn"], ["flash"]


@pytest.fixture
def offered(monkeypatch):
    """Names the vendor's kernels for the attention that was lowered last, which are the same in both directions."""
    lowered, real = [], pipeline.call_op

    def call_op(op, tensors, *rest):
        lowered.append(Kernel(op.spec, tuple(pipeline._example(node.meta["val"]) for node in tensors)))
        return real(op, tensors, *rest)

    def offered():
        found = []
        for kernel in in_training([each for each in lowered if each.spec.skeleton == "attention"][-1:]):
            if kernel.spec.skeleton.startswith("attention"):
                with new_fake_mode():
                    tensors = [torch.empty(t.shape, dtype=t.dtype, device="cuda") for t in kernel.tensors]
                forward, backward = getattr(kernel.spec, "forward", kernel.spec), kernel.spec.skeleton != "attention"
                found.append(
                    [str(each).split()[-1] for each in vendor.for_training(forward, tensors, backward=backward)]
                )
        assert found == found[:1] * 2
        return found[0]

    monkeypatch.setattr(pipeline, "call_op", call_op)
    monkeypatch.setattr(vendor, "_allowed_on_cuda", lambda: BOTH)
    return offered


# Each takes the indices of the queries and of the keys, and which keys are not padding.
MASKS = {
    "causal": (lambda q, k, real: k <= q, BOTH),
    "padded": (lambda q, k, real: real, CUDNN),
    "causal and padded": (lambda q, k, real: (k <= q) & real, CUDNN),
    "a window": (lambda q, k, real: (k <= q) & (k > q - 11), FLASH),
    "a window on both sides": (lambda q, k, real: (k < q + 3) & (k > q - 3), FLASH),
    "a window as long as the keys": (lambda q, k, real: (k <= q) & (k > q - 12), BOTH),
    "a long window and padding": (lambda q, k, real: (k <= q) & (k > q - 99) & real, CUDNN),
    "a window and padding": (lambda q, k, real: (k <= q) & (k > q - 3) & real, []),
    "strictly causal": (lambda q, k, real: k < q, []),
    "a bound that is the same for all queries": (lambda q, k, real: (k <= q) & (k < 5), []),
    "a bound from the data": (lambda q, k, real: k <= q + real.sum(), []),
    "padded queries": (lambda q, k, real: (k <= q) & real.mT, []),
    "padding for each head": (lambda q, k, real: (k <= q) & real.transpose(0, 1), []),
    "documents": (lambda q, k, real: (k <= q) & (real.cumsum(-1) == real.cumsum(-1).mT), []),
    "a dense mask": (lambda q, k, real: (k <= q) | real, []),
    "a finite mask": (lambda q, k, real: torch.where((k <= q) & real, torch.zeros((), dtype=BF16), LOWEST), []),
    "an added mask": (lambda q, k, real: torch.where((k <= q) & real, torch.zeros((), dtype=BF16), -math.inf), CUDNN),
    "a bias for each key": (lambda q, k, real: real.to(BF16), []),
}


def lower(mask, queries=LENGTH, **settings):
    def attend(q, k, v, real):
        seen = mask(torch.arange(queries)[:, None], torch.arange(LENGTH), real)
        return F.scaled_dot_product_attention(q, k, v, seen, **settings)

    factors = [torch.randn(2, 2, length, 16, dtype=BF16, requires_grad=True) for length in (queries, LENGTH, LENGTH)]
    fused(attend, [], [*factors, torch.ones(2, 1, 1, LENGTH, dtype=torch.bool)], trains=True)


@pytest.mark.parametrize("name", [name if name in ("causal and padded", "a window") else swept(name) for name in MASKS])
def test_a_mask(offered, name):
    lower(MASKS[name][0])
    assert offered() == MASKS[name][1]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "settings", "names"),
    [("a window", {"queries": 5}, []), ("padded", {"queries": 5}, CUDNN), ("padded", {"dropout_p": 0.1}, [])],
    ids=str,
)
def test_fewer_queries_or_dropout(offered, name, settings, names):
    lower(MASKS[name][0], **settings)
    assert offered() == names


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "given", "names"),
    [
        ("Llama", "", BOTH),
        ("Llama", "attention_mask", CUDNN),
        ("Llama", "position_ids", []),
        ("Mistral", "", FLASH),
        ("Mistral", "attention_mask", []),
    ],
)
def test_a_decoder(offered, name, given, names):
    ids, model = torch.ones(2, 50, dtype=torch.int64), decoder(name, "sdpa").to(BF16).train()
    extra = {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(50).repeat(2, 1)}
    fxfuse.optimize(model, **STRICT)(input_ids=ids, use_cache=False, **({given: extra[given]} if given else {}))
    assert offered() == names


@pytest.mark.parametrize(("queries", "dense", "count"), [(4096, False, 1), (4097, False, 0), (4097, True, 1)])
def test_inference_builds_no_large_mask_for_the_vendor(queries, dense, count):
    spec = specs.attention_with_spans(BF16, Operand(torch.bool) if dense else None, zero_if_all_masked=True)
    mask = [torch.empty(queries, 4096, dtype=torch.bool, device="meta")] * dense
    factors = [torch.empty(1, 2, length, 16, dtype=BF16, device="meta") for length in (queries, 4096, 4096)]
    call = bind(spec, [*factors, *mask, torch.empty(queries, 3, dtype=torch.int32, device="meta")])
    assert len(call.kernel.vendor_schedules(call)) == count
