import itertools
import re

import pytest

from fxfuse.codegen.source import Source
from fxfuse.runtime.devices import Interpreter
from fxfuse.runtime.schedules import launches
from tests.cli.running import FACTORIES, QUICK, factory, fxfuse, line_of
from tests.integrations.configs import config_folder


def break_kernel(monkeypatch, skeleton, change, after=0):
    """Has the interpreter run an edited source for one skeleton, once that has launched `after` times."""
    launch, calls = Interpreter.launch, itertools.count()

    def broken(self, source, call, tile):
        if call.spec.skeleton == skeleton and next(calls) >= after:
            name = f"{source.name}_{hash(change) % 10**9}"
            source = Source(name, change(source.text).replace(source.name, name))
        launch(self, source, call, tile)

    monkeypatch.setattr(Interpreter, "launch", broken)


def storing(statement):
    """An edit that puts `statement` before every store."""

    def change(text):
        helper = (
            f"@triton.jit\ndef store(pointer, value, mask=None):\n    {statement}\n    tl.store(pointer, value, mask)\n"
        )
        return f"{text.replace('tl.store(', 'store(')}\n\n{helper}"

    return change


def test_a_config_alone_is_verified_on_random_weights_and_says_so(tmp_path):
    with launches() as launched:
        result = fxfuse("verify", config_folder(tmp_path, "gpt2"), "--dtype", "bfloat16", *QUICK)
    assert {launch.spec.skeleton for launch in launched} == {"row", "matmul", "attention"}
    assert f"{len(launched) // 2} generated launches ran in Triton's interpreter" in result.stdout
    assert "Passed: 7 rewrites and 3 outputs" in result.stdout
    assert "random, from a fixed seed" in result.stderr


def test_a_mismatch_names_the_output_and_exits_with_1():
    result = fxfuse("verify", factory("unfaithful"), *QUICK, code=1)
    assert any(line.startswith("output") and line.endswith("MISMATCH") for line in result.stdout.splitlines())
    assert "Passed" not in result.stdout
    assert "no single rewrite diverges" in result.stderr


@pytest.mark.parametrize(
    "arguments", [[factory("nothing_to_fuse")], [factory("block"), "--disable=norm,mlp,projection"]]
)
def test_fusing_nothing_is_not_a_success(arguments):
    result = fxfuse("verify", *arguments, *QUICK, code=1)
    assert "0 generated launches" in result.stdout
    assert "nothing was fused" in result.stderr


def test_the_references_pass_and_say_that_no_kernel_ran():
    with launches() as launched:
        result = fxfuse("verify", factory("block"), "--kernels", "torch", *QUICK)
    assert not launched
    assert "0 generated launches" in result.stdout


@pytest.mark.sweep
def test_a_broken_kernel_is_named_and_the_printed_option_isolates_it(monkeypatch, tmp_path):
    break_kernel(monkeypatch, "attention", storing("value = value * 1.01"), after=1)
    arguments = ("verify", config_folder(tmp_path, "gpt2", n_layer=2), "--length", 4, *QUICK)
    result = fxfuse(*arguments, code=1)
    assert "first to diverge: the attention of transformer.h.1.attn: its error is 1.0e-02" in result.stdout
    (row,) = (line.split() for line in result.stdout.splitlines() if "MISMATCH" in line)
    assert row[:3] == ["attention", "transformer.h.1.attn", "1"]  # and no later one, though its inputs are off
    option = re.search(r"(--disable \S+) isolates it", result.stderr)[1]
    assert option == "--disable attention"
    assert "Passed" in fxfuse(*arguments, *option.split()).stdout


@pytest.mark.parametrize(
    ("statement", "dtype", "named"),
    [
        ("value = value.to(tl.float32) * 1.05", "bfloat16", "its error is"),
        ("value = value * float('nan')", "float32", "NaN or infinity"),
        ("tl.static_assert(False)", "float32", "the kernel raised"),
    ],
)
def test_any_kind_of_fault_gives_the_first_rewrite_and_its_line(monkeypatch, statement, dtype, named):
    break_kernel(monkeypatch, "matmul", storing(statement), after=2)
    result = fxfuse("verify", factory("blocks"), "--dtype", dtype, *QUICK, code=1)
    assert f"first to diverge: the mlp of layers.1.up: {named}" in result.stdout
    assert line_of(FACTORIES, "x * gain +").rpartition("/")[2] in result.stdout
    assert "--disable mlp isolates it" in result.stderr


def test_a_write_to_the_cache_is_checked_against_a_copy(tmp_path):
    result = fxfuse("verify", config_folder(tmp_path, "llama"), "--decode", "--dtype", "bfloat16", *QUICK)
    assert "decode, input_ids [2, 1]" in result.stdout
    assert "Passed: 6 rewrites" in result.stdout


def test_the_rewrites_on_both_sides_of_a_graph_break_are_checked():
    assert "Passed: 2 rewrites" in fxfuse("verify", factory("branching"), *QUICK).stdout
