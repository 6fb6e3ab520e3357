"""The contenders of the targets on 4-bit weights, at a tiny size."""

import importlib.util

import pytest

from benchmarks import four_bits, inductor_private
from benchmarks.bench import Bench
from benchmarks.four_bits import BITSANDBYTES, INT4, NF4, TORCH_INT4
from benchmarks.parts import parts
from testbed.checks import CheckFailed
from tests.benchmarks.running import run_part

PARTS = [
    *(f"llama-int4.{name}" for name in (INT4, *TORCH_INT4)),
    *(f"llama-nf4.{name}" for name in (NF4, *BITSANDBYTES)),
]
RIVAL = "llama-int4.torch-int4-hand-written"


@pytest.mark.parametrize("part", [pytest.param(each, marks=[pytest.mark.sweep] * (each != RIVAL)) for each in PARTS])
def test_a_contender_matches_its_dequantised_weights(part):
    assert run_part(Bench(gpu=False), part) == {f"compare/{part.replace('.', '/')}": {}}


@pytest.mark.sweep
def test_a_rival_that_misreads_its_codes_is_not_timed(monkeypatch):
    pack = inductor_private.pack_int4
    monkeypatch.setattr(four_bits.inductor_private, "pack_int4", lambda codes: pack(codes.roll(1, 1)))
    with pytest.raises(CheckFailed, match="torch-int4-hand-written, logits of step 0: off by"):
        run_part(Bench(gpu=False), RIVAL)


def test_without_bitsandbytes_only_its_target_is_left_out(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert {part.name for part in parts(Bench(gpu=True))} & {*PARTS} == {each for each in PARTS if "int4" in each}
