"""Every schedule of every kernel that the models generate, against the kernel's reference."""

from dataclasses import dataclass
from itertools import product

import pytest
import torch.nn.functional as F

from fxfuse.runtime.devices import device_for
from testbed import models
from testbed.calls import samples
from testbed.models import static_cache, step_inputs
from testbed.settings import DTYPES, PRECISIONS
from tests.gpu.schedules import check_sample
from tests.gpu.support import CUDA, MODELS, REAL, build, cases

pytestmark = pytest.mark.gpu

RERUNS = 10 if REAL else 0  # in search of a race, which the simulator cannot have


@dataclass(frozen=True)
class Shape:
    """A forward pass over `length` tokens, or with `step` the decode step after them. `slots` make the cache static."""

    batch: int
    length: int
    mask: str = "padding"
    step: bool = False
    slots: int = 0


# No tile divides these sizes, and each is offered its own family of schedules. Over 256 keys, a step splits them.
SHAPES = {
    "padded": Shape(3, 37),
    "long": Shape(2, 301, "holes"),
    "unmasked": Shape(1, 23, "none"),
    "short": Shape(1, 7),
    "prompt": Shape(3, 37, slots=83),
    "static-step": Shape(3, 333, "holes", step=True, slots=601),
    "single-step": Shape(1, 149, step=True, slots=176),
    "split-step": Shape(1, 77, step=True, slots=272),
    "dynamic-step": Shape(3, 301, step=True),
}


def inputs_of(model, shape):
    length = min(shape.length, model.config.get_text_config().max_position_embeddings)
    inputs = models.padded_batch(model, shape.batch, length)
    mask = inputs["attention_mask"]
    if shape.mask == "holes":  # the first row stays solid
        mask[1:, 2::7] = 0
    elif shape.mask == "none":
        del inputs["attention_mask"]
    if shape.slots and shape.step:
        return step_inputs(model, mask, shape.slots)
    if shape.slots:
        return inputs | {"past_key_values": static_cache(model, shape.batch, shape.slots)}
    if not shape.step:
        return inputs
    return {
        "input_ids": inputs["input_ids"][:, -1:].clone(),
        "attention_mask": F.pad(mask, (0, 1), value=1),
        "past_key_values": model(**inputs).past_key_values,
    }


def every_model(*, step):
    return [
        (dtype, name, attention, label)
        for dtype, (label, shape), (name, attention) in product(DTYPES, SHAPES.items(), MODELS)
        if shape.step == step and (name in models.DECODERS or not (shape.step or shape.slots))
    ]


def in_shares(count):
    """On a real GPU, `count` tests divide a model's kernels among them, so that they compile side by side."""
    count = count if REAL else 1
    shares = [pytest.param(slice(index, None, count), id=f"{index + 1}of{count}") for index in range(count)]
    return pytest.mark.parametrize("share", shares)


@pytest.fixture
def few_tiles():
    """Here every tile runs."""


@pytest.fixture
def check(share, record_property):
    def check(model, shape, skeletons=("matmul", "attention"), **settings):
        found = samples(model, inputs_of(model, SHAPES[shape]), **settings)
        assert {sample.spec.skeleton for sample in found} >= set(skeletons)
        results = {str(sample): check_sample(device_for(CUDA), sample, CUDA, RERUNS) for sample in found[share]}
        record_property("errors", {kernel: errors for kernel, (errors, _) in results.items()})
        problems = [f"{kernel}, {problem}" for kernel, (_, problems) in results.items() for problem in problems]
        assert results and not problems, "\n".join(problems)
        return " | ".join(schedule for errors, _ in results.values() for schedule in errors)

    return check


@in_shares(3)
@pytest.mark.parametrize(
    ("dtype", "name", "attention", "shape"),
    cases(
        always=[("bf16", "qwen3", "sdpa", "split-step")],
        slow=[
            ("bf16", "llama", "sdpa", "single-step"),
            ("bf16", "llama", "sdpa", "static-step"),
            ("bf16", "gpt2", "sdpa", "single-step"),
            ("fp16", "gptj", "eager", "split-step"),
        ],
        swept=[("fp32", "neox", "sdpa", "dynamic-step")],
        exhaustive=every_model(step=True),
    ),
)
def test_decode(check, dtype, name, attention, shape):
    schedules = check(build(name, dtype, attention, layers=1), shape)
    if shape == "split-step" and not REAL:  # where one test has all the kernels
        assert [kind for kind in ("tile 1x", "tile 16x", "splits", "vendor library") if kind not in schedules] == []


@in_shares(3)
@pytest.mark.parametrize(
    ("dtype", "name", "attention", "shape"),
    cases(
        slow=[
            ("bf16", "llama", "sdpa", "long"),
            ("bf16", "llama", "sdpa", "prompt"),
            ("bf16", "bert", "sdpa", "padded"),
            ("fp32", "gpt2", "eager", "unmasked"),
        ],
        swept=[("fp16", "bert", "sdpa", "short"), ("bf16", "bert", "sdpa", "long")],
        exhaustive=every_model(step=False),
    ),
)
def test_forward(check, dtype, name, attention, shape):
    check(build(name, dtype, attention, layers=1), shape)


@in_shares(6)
@pytest.mark.parametrize(
    ("dtype", "name", "attention", "shape", "dropout"),
    cases(
        slow=[("bf16", "llama", "sdpa", "unmasked", False), ("bf16", "bert", "sdpa", "padded", True)],
        swept=[("fp32", "llama", "sdpa", "unmasked", False), ("fp16", "bert", "sdpa", "padded", True)],
        exhaustive=[
            *((dtype, "llama", "sdpa", "unmasked", False) for dtype in DTYPES),
            *((dtype, "bert", "sdpa", "padded", True) for dtype in DTYPES),
            *((dtype, *model, shape, False) for dtype, shape, model in product(DTYPES, ("padded", "long"), MODELS)),
        ],
    ),
)
def test_training(check, dtype, name, attention, shape, dropout):
    model = build(name, dtype, attention, layers=1).train(dropout)
    check(model, shape, ("row", "matmul", "attention", "attention_grad"), trains=True)


@in_shares(3)
@pytest.mark.parametrize(
    ("precision", "name", "shape"),
    cases(
        slow=[("int8", "llama", "single-step"), ("fp8", "llama", "padded")],
        exhaustive=[
            *product(("int8", "fp8"), ("llama", "gptj", "gpt2"), ("padded", "long", "short", "single-step")),
            *product(["recipe"], ("llama", "gptj", "gpt2"), ("padded", "long")),
        ],
    ),
)
def test_precision(check, precision, name, shape):
    check(build(name, "bf16", "eager", layers=1), shape, precision=PRECISIONS[precision], trains=precision == "recipe")
