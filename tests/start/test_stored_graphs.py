"""A later process runs the graph that an earlier one stored, unless anything that decides it has changed."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODEL = """
import math
import os

import torch
from torch import nn

OFFSET, SETTINGS = 1.0, {"negate": False}


def activate(x):
    return x.tanh()


@torch.compiler.assume_constant_result
def negates():
    return SETTINGS["negate"]


class Config:
    unit = 1.0

    def __init__(self):
        self.scale = 0.5


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.norm, self.up, self.down = config, nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def mix(self, x, y, share=1.0):
        return x + y * share

    def forward(self, x):
        return self.mix(x, self.down(activate(self.up(self.norm(x)) + OFFSET)) * self.config.scale)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = Config()
        self.layers = nn.ModuleList(Layer(self.config) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        x = x * float(os.getenv("FACTOR_OF_THE_TEST", "1")) * getattr(math, "extra", 1.0) * Config().unit
        return (-x if negates() else x).cumsum(0)
"""
RESTORED = ["reading its cache"]
SAME_GRAPH = ("nothing", "weights", "size", "hook", "later", "dispatch mode")
OTHER_GRAPH = ("config", "one layer", "global", "function", "method", "torch's method", "constant result")
OTHER_GRAPH += ("environment", "module attribute", "default", "class attribute")
OTHER_GRAPH += ("another hook", "option", "version", "strides", "autocast")

pytestmark = pytest.mark.oldest


def process(folder, *changes, **variables):
    """Each change is checked against the untouched model in the process itself."""
    paths = {"PYTHONPATH": str(ROOT), "FXFUSE_CACHE_DIR": str(folder / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "tests.start.program", *changes]
    done = subprocess.run(command, cwd=folder, env=os.environ | paths | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    (folder / "model.py").write_text(MODEL)
    results, _ = process(folder, "nothing", "hook")
    assert "compiling with Inductor" in results["nothing"]["phases"]
    shutil.copytree(folder / "cache", folder / "as first written")
    return folder, results


@pytest.fixture
def folder(first):
    folder, _ = first
    shutil.rmtree(folder / "cache")
    shutil.copytree(folder / "as first written", folder / "cache")
    (folder / "model.py").write_text(MODEL)
    return folder


def test_a_second_process_compiles_nothing_unless_something_has_changed(first, folder):
    results, log = process(folder, *SAME_GRAPH, *OTHER_GRAPH)
    assert [change for change, result in results.items() if result["phases"] == RESTORED] == list(SAME_GRAPH), log
    for change in ("nothing", "hook"):
        assert results[change] == first[1][change] | {"phases": RESTORED}
    assert all(result["launches"] for result in results.values())
    assert "norm" in set(results["nothing"]["rules"]) - set(results["option"]["rules"])
    changes_numbers = OTHER_GRAPH[:12]
    assert len({results[change]["sum"] for change in ("nothing", "hook", *changes_numbers)}) == 14


def test_an_edit_of_the_source_gives_the_new_behaviour(first, folder):
    (folder / "model.py").write_text(MODEL.replace("return x + y", "return x * y"))
    result = process(folder, "nothing")[0]["nothing"]
    assert "tracing" in result["phases"]
    assert result["sum"] != first[1]["nothing"]["sum"]


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_damaged_or_unsigned_entry_costs_only_time_and_runs_nothing(first, folder):

    files = sorted((folder / "cache").rglob("*.graph"))
    assert len(files) == 2
    for file in files:
        content = file.read_bytes()
        middle = len(content) // 2
        file.with_name("flipped.graph").write_bytes(
            content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        )
        file.with_name("cut.graph").write_bytes(content[:middle])
        file.with_name("empty.graph").touch()
        file.with_name("folder.graph").mkdir()
        file.write_bytes(content[:32] + pickle.dumps(Touches(folder / "touched")))
    results, log = process(folder, "nothing")
    assert (results["nothing"]["sum"], "tracing" in results["nothing"]["phases"]) == (first[1]["nothing"]["sum"], True)
    assert (log.count("ignoring the stored graph"), (folder / "touched").exists()) == (5, False)


@pytest.mark.sweep
@pytest.mark.parametrize("variable", ["TORCHINDUCTOR_CACHE_DIR", "TORCHINDUCTOR_FORCE_DISABLE_CACHES"])
def test_no_entry_is_opened_without_inductors_cache(folder, tmp_path, variable):
    results, _ = process(folder, "nothing", **{variable: str(tmp_path) if variable.endswith("DIR") else "1"})
    assert "tracing" in results["nothing"]["phases"]
