"""The text that an op carries: what it can hold, and what is refused."""

import dataclasses
import json
import math
import typing
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxfuse.codegen.heads.spec import HeadFormula, HeadsSpec, Read
from fxfuse.codegen.kernel import Spec
from fxfuse.codegen.router.spec import Result, RouterSpec, Step, step_result
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import PRIMITIVES, PRODUCTS, Expr, add_product, operand
from fxfuse.runtime.ops import Policy
from fxfuse.runtime.saved import codec
from fxfuse.runtime.saved.codec import SavedGraphError, annotations_of
from fxfuse.runtime.saved.records import CLASSES, CODEC, Argument, SavedCall
from tests.codegen import specs
from tests.codegen.specs import V0, V1
from tests.codegen.test_indexer_and_convolution import convolution, randn

F32 = torch.float32


def call(spec, *shapes):
    return SavedCall(spec, Policy("triton", True, True), tuple(Argument(F32, shape) for shape in shapes))


def run(saved):
    return torch.ops.fxfuse.row_fused([torch.ones(each.shape) for each in saved.arguments], CODEC.write(saved))


def row(value, *operands):
    return RowSpec(operands or (Operand(F32), Operand(F32)), (Output(value, F32),))


def heads(*reads):
    return HeadsSpec(HeadFormula(V0, reads, (F32,), 4, F32))


ROUTER = RouterSpec((Operand(F32),), (Step("softmax", (V0,), (4,)),), (Result(step_result(0), F32, 4),), 4)
NORM = call(specs.add_and_layer_norm(F32), (3, 4), (3, 4), (4,), (4,))


def test_the_table_has_every_spec_and_everything_that_a_spec_can_hold():
    def check(kind, owner=None, name=""):
        if kind is str:
            assert (owner, name) in CODEC.words
        elif typing.get_origin(kind) is not typing.Literal and typing.get_args(kind):
            assert typing.get_origin(kind) in (tuple, typing.Union, type(int | None))
            for part in typing.get_args(kind):
                check(part)
        elif typing.get_origin(kind) is None and kind not in (int, float, bool, type(None), ..., torch.dtype, Expr):
            found = [kind] * dataclasses.is_dataclass(kind) + kind.__subclasses__()
            assert found
            assert {each for each in found if each.__module__.startswith("fxfuse.")} <= set(CLASSES.values())

    import fxfuse.api  # noqa: F401 (defines every spec)

    check(Spec)
    for cls in CLASSES.values():
        for name, kind in annotations_of(cls).items():
            check(kind, cls, name)
    assert len(set(CLASSES.values())) == len(CLASSES)


@pytest.mark.parametrize(
    "spec",
    [
        *(row(specs.primitive(name)) for name in PRIMITIVES if name not in PRODUCTS),
        row(add_product(V0, V1, V1, split=True) * -0.0 + math.inf - math.nan),
        specs.matmul(torch.bfloat16, specs.gated(F32), specs.summed(F32)),
        specs.attention_with_spans(F32, Operand(torch.bool), window=(3, None), statistics="peak"),
        convolution(randn, F32, 5, 4, 2)[0],
        ROUTER,
    ],
    ids=lambda spec: spec.skeleton,
)
def test_a_spec_comes_back_equal(spec):
    assert CODEC.read(CODEC.write(call(spec)), SavedCall) == call(spec)


def test_shared_steps_are_written_once_and_depth_is_bounded():
    value = V0
    for depth in range(1, 402):
        hash(value := value + value)
        if depth == 200:
            assert CODEC.read(CODEC.write(value), Expr) == value
    with pytest.raises(SavedGraphError, match="too deep"):
        CODEC.read(CODEC.write(value), Expr)


def edited(saved, old, new):
    """With a checksum that holds."""
    body = codec.unsealed(CODEC.write(saved))
    assert old in body
    return codec.sealed(body.replace(old, new, 1))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "damaged: .* no header"),
        (CODEC.write(NORM)[:-1], "damaged: .* checksum"),
        (CODEC.write(NORM).replace("1e-05", "1e-04"), "damaged: .* checksum"),
        (CODEC.write(NORM).replace("fxfuse:1", "fxfuse:2"), "a newer fxfuse .* format 2"),
        (codec.sealed("[" * 100_000), "damaged: .* does not parse"),
        (codec.sealed(" " * 5_000_000), "damaged: .* too long"),
        (edited(NORM, '"row"', '"column"'), "a newer fxfuse .* the class 'column'"),
        (edited(NORM, '"rows"', '"planes"'), "a newer fxfuse .* Operand's field 'planes'"),
        (edited(NORM, '"rsqrt"', '"cbrt"'), "a newer fxfuse .* the primitive 'cbrt'"),
        (edited(NORM, '"v0"', '"tl"'), "a newer fxfuse .* the variable 'tl'"),
        (edited(NORM, '"v0"', '"v0; print()"'), "damaged: the variable"),
        (edited(NORM, '"v0"', '"v0\\n"'), "damaged: the variable"),
        (edited(NORM, '"rsqrt"', '"add"'), "damaged: a formula's add has the wrong arguments"),
        (edited(NORM, '"add",[0,1]', '"add",[0,2]'), "damaged: a formula's add has the wrong arguments"),
        (edited(NORM, "1e-05", '"1e-05"'), "damaged: .* wrong type"),
        (edited(NORM, '"float32"', '"float32)"'), r"damaged: Operand.dtype cannot be 'float32\)'"),
        (edited(NORM, '"rows":false', '"rows":0'), "damaged: Operand.rows cannot be 0"),
        (edited(NORM, '"class":"operand"', '"class":"output"'), "damaged: RowSpec.operands cannot be"),
        (edited(NORM, ',"dtype":"float32"', ""), "damaged: .* does not parse"),
        (edited(NORM, "[3,4]", f"[3,{2**70}]"), "damaged: Argument.shape cannot be"),
        (edited(NORM, '"triton"', '"cuda"'), "damaged: Policy.kernels cannot be"),
        (edited(call(ROUTER), '"softmax"', '"print"'), "a newer fxfuse .* Step.name 'print'"),
        (edited(call(ROUTER), "[4]", '["4"]'), "damaged: Step.sizes cannot be"),
    ],
    ids=lambda each: each[:40] if " " in each.strip()[:10] else "text",
)
def test_bad_text_is_refused_with_its_cause(text, cause):
    with pytest.raises(SavedGraphError, match=cause):
        torch.ops.fxfuse.row_fused([torch.ones(3, 4)], text)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (call(row(V0 + operand(2)), (3, 4), (3, 4)), "an operand that does not exist"),
        (call(row(V0 + V1), (3, 4), (3, 1)), "an operand has another width"),
        (call(row(V0 + V1), (3, 4), (2, 4)), "does not fit its tensors"),
        (call(row(V0 + V1), (3, 4)), "another number of operands"),
        (call(row(V0 + step_result(0)), (3, 4), (3, 4)), "does not fit its tensors"),
        (call(specs.matmul(F32, specs.linear(F32)), (3, 4), (5, 8), (5,)), "does not fit its tensors"),
        (call(specs.matmul(F32, specs.linear(F32)), (3, 4), (5, 4), (1,)), "widths differ"),
        (call(specs.attention(F32), (1, 2, 3, 4), (1, 2, 3, 4), (1, 2, 2, 4)), "does not fit its tensors"),
        (call(replace(specs.attention(F32), solid_score=V1)), "an operand that does not exist"),
        (call(heads(Read(1, 0, 4)), (3, 4)), "a read names no tensor"),
        (call(heads(Read(0, 0, 4, offset=1)), (3, 4)), "outside its tensor"),
        (call(heads(Read(0, 0, 5)), (3, 8)), "outside its head"),
        (call(replace(ROUTER, widest=2), (3, 4)), "a row is too wide"),
    ],
    ids=lambda each: each if isinstance(each, str) else each.spec.skeleton,
)
def test_a_spec_that_does_not_fit_its_tensors_is_refused(saved, cause):
    with pytest.raises(SavedGraphError, match=f"damaged: .*{cause}"):
        run(saved)


def test_tensors_must_be_like_the_saved_ones():
    text = CODEC.write(replace(call(row(V0 + V1), (~0, 4), (~0, 4)), varying=(3,)))
    assert torch.equal(*torch.ops.fxfuse.row_fused([torch.ones(5, 4), torch.ones(5, 4)], text), torch.full((5, 4), 2.0))
    for tensors, cause in (
        ([torch.ones(5, 4)], "takes 2 tensors, and gets 1"),
        ([torch.ones(5, 4), torch.ones(3, 4)], r"is float32 \[3, 4\], not float32 \[5, 4\]"),
        ([torch.ones(5, 4), torch.ones(5, 4, 1)], r"is float32 \[5, 4, 1\]"),
        ([torch.ones(5, 4), torch.ones(5, 4, device="meta")], "is on meta, and the first on cpu"),
    ):
        with pytest.raises(ValueError, match=cause):
            torch.ops.fxfuse.row_fused(tensors, text)


def places(data):
    for key in range(len(data)) if isinstance(data, list) else data if isinstance(data, dict) else ():
        yield data, key
        yield from places(data[key])


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.sampled_from([NORM, call(ROUTER), call(heads(Read(0, 0, 4)))]),
    st.integers(0, 1000),
    st.sampled_from(["planted", ["planted"], {"class": "planted"}, {"formula": -1}, None, 1.5, -1, True, [], {}]),
)
def test_no_text_of_a_file_reaches_a_spec(saved, place, planted):
    data = json.loads(codec.unsealed(CODEC.write(saved)))
    owner, key = (found := list(places(data)))[place % len(found)]
    owner[key] = planted
    try:
        read = CODEC.read(codec.sealed(json.dumps(data)), SavedCall)
    except SavedGraphError:
        return
    assert "planted" not in CODEC.write(read)
