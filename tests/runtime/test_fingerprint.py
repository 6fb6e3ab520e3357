"""Inductor's caches know an op by its name, so the name follows all of the package's code."""

import shutil

import pytest
import torch

from fxfuse.runtime import ops, spans
from fxfuse.runtime.fingerprint import PACKAGE, fingerprint
from tests.codegen import specs


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "fxfuse", ignore=shutil.ignore_patterns("__pycache__"))


def test_the_same_code_has_the_same_fingerprint_wherever_it_lies(copied):
    (copied / "__pycache__").mkdir()
    (copied / "__pycache__/api.pyc").write_bytes(b"compiled")
    assert fingerprint(copied) == fingerprint()


@pytest.mark.parametrize("file", ["ir/expr.py", "codegen/attention/backward.py", "codegen/row/skeleton.py"])
def test_an_edit_changes_the_fingerprint(copied, file):
    (copied / file).write_text((copied / file).read_text() + "\n")
    assert fingerprint(copied) != fingerprint()


def test_the_fingerprint_is_in_every_name(monkeypatch):
    spec, policy = specs.add_and_layer_norm(torch.float32), ops.Policy("torch", strict=True)
    before = ops.op_for(spec, policy)
    monkeypatch.setattr(ops, "fingerprint", lambda: "after an upgrade")
    assert ops.Op(spec, policy).name != before.name
    assert fingerprint() in spans.SPANS.name()
