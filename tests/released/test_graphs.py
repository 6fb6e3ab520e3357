"""Saved graphs of format 1 open and run on generated kernels."""

import gzip
import json

import pytest
import torch

from tests.released import write_graphs, write_pickles
from tests.saved.cases import kernels_if_same, ops
from tests.support import observe

pytestmark = pytest.mark.oldest
STORED = json.loads(gzip.decompress((write_graphs.FOLDER / "calls.json.gz").read_bytes()))


def test_every_name_of_the_format_keeps_its_meaning_and_a_new_field_has_a_default():
    stored, current = STORED["names"], write_graphs.names()
    assert {name: current.get(name, "removed") for name in stored} == stored
    added = [name for name in current.keys() - stored.keys() if name.startswith("field")]
    assert [name for name in added if f"class {name.split()[1]}" in stored and current[name] is None] == []


def test_each_stored_call_gives_its_stored_results():
    ops._parsed.clear()
    launched = set()
    for name, arguments, results in STORED["calls"]:
        ran = observe(getattr(torch.ops.fxfuse, name), *write_graphs.from_json(arguments))
        torch.testing.assert_close(ran.output, write_graphs.from_json(results), atol=1e-4, rtol=1e-4)
        launched |= ran.kernels.keys()
    assert launched >= {
        "row",
        "matmul",
        "low_rank",
        "attention",
        "heads",
        "joined_heads",
        "experts",
        "router",
        "indexer",
    }


@pytest.mark.parametrize("file", ["exported.pt2", "rewritten.pt"])
def test_a_stored_graph_runs_fused(file):
    ops._parsed.clear()
    path = write_graphs.FOLDER / file
    loaded = torch.export.load(path).module() if file.endswith("pt2") else torch.load(path, weights_only=False)
    assert kernels_if_same(loaded, write_pickles.build(), write_pickles.inputs()).keys() >= {"matmul", "attention"}
