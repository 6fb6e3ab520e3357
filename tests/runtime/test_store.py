"""Choices on disk: who may reuse them, and what a bad cache costs."""

import json
import logging
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton

from fxfuse.codegen.kernel import bind, kernel_for
from fxfuse.runtime.tuning import store
from fxfuse.runtime.tuning.store import Measurements
from tests.runtime import stand_in
from tests.runtime.stand_in import DEFAULT, SECOND, THIRD, TILES
from tests.runtime.test_ops import ATTENTION, GATED, LINEAR, run, tensors_for, tiles


@pytest.fixture
def process(gpu, new_op):
    """One call in a new op. Returns the tiles that it timed, and then those that it launched for the call itself."""

    def call(spec=LINEAR, rows=5, **policy):
        call.op, tensors = new_op(spec, **policy), tensors_for(spec, rows)
        gpu.timed = []
        run(call.op, tensors)
        return gpu.timed, tiles(run(call.op, tensors))

    return call


def entry(cache):
    (path,) = (path for path in cache.rglob("*") if path.is_file())
    return path


def edit(cache, **fields):
    entry(cache).write_text(json.dumps(json.loads(entry(cache).read_text()) | fields))


TUNED, REUSED = (list(TILES), [SECOND]), ([], [SECOND])

ANOTHER_PROCESS = """
import torch
from fxfuse.runtime import devices, ops
from tests.runtime import stand_in, test_ops

gpu = stand_in.StandIn()
devices.device_for = lambda device: gpu
for spec in (test_ops.ATTENTION, test_ops.GATED):
    test_ops.run(ops.op_for(spec, ops.Policy("triton", True)), test_ops.tensors_for(spec, rows=7))
print(gpu.timed, *gpu.launched)
"""


def test_another_process_tunes_nothing_from_a_read_only_copy(gpu, process, cache, tmp_path):
    gpu.faults[SECOND] = stand_in.swaps_rows
    assert process(GATED) == process(ATTENTION) == ([DEFAULT, THIRD], [THIRD])
    shipped = shutil.copytree(cache, tmp_path / "shipped")
    shutil.rmtree(cache)
    for path in (shipped, *shipped.rglob("*")):
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in shipped.rglob("*")}
    environment = os.environ | {"FXFUSE_CACHE_DIR": str(shipped), "PYTHONHASHSEED": "random"}
    command = [sys.executable, "-c", ANOTHER_PROCESS]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout == f"[] {THIRD} {THIRD}\n", done.stderr
    assert {path: path.stat().st_mtime_ns for path in shipped.rglob("*")} == before


def test_the_file_is_as_documented_and_readable_by_others(gpu, process, cache):
    gpu.faults[THIRD] = stand_in.refuses_to_compile
    before = os.umask(0o022)
    try:
        process()
    finally:
        os.umask(before)
    content = json.loads(entry(cache).read_text())
    assert entry(cache).parent == cache / "tuning-v1"
    assert entry(cache).stat().st_mode & 0o777 == 0o644
    assert list(content.pop("key")) == ["format", "gpu", "torch", "triton", "fxfuse", "kernel", "bucket"]
    assert content == {
        "milliseconds": {f"tile {DEFAULT}": 3.0, f"tile {SECOND}": 1.0},
        "dropped": {f"tile {THIRD}": "RuntimeError: out of resource: shared memory"},
    }


@pytest.mark.parametrize("what", ["gpu", "torch", "triton", "fxfuse", "format", "kernel", "bucket"])
def test_a_choice_is_reused_only_under_its_own_key(gpu, process, monkeypatch, what):
    assert process() == TUNED
    assert process() == REUSED
    places = {
        "gpu": (gpu, "name"),
        "torch": (torch, "__version__"),
        "triton": (triton, "__version__"),
        "fxfuse": (store, "__version__"),
        "format": (store, "FORMAT"),
    }
    if what in places:
        monkeypatch.setattr(*places[what], "99.0.0")
    assert process(GATED if what == "kernel" else LINEAR, rows=9 if what == "bucket" else 5) == TUNED


class TestSharing:
    def test_triton_reuses_autos_times_but_never_its_vendor_library(self, gpu, process):
        gpu.costs[None] = 0.1
        assert process(kernels="auto") == ([*TILES, None], [])
        assert process(kernels="triton") == REUSED
        assert process(kernels="auto") == ([], [])

    def test_auto_tunes_again_where_the_vendor_library_was_not_timed(self, gpu, process):
        gpu.costs[None] = 0.1
        assert process(kernels="triton") == TUNED
        assert process(kernels="auto", tune=False) == REUSED
        assert process(kernels="auto") == ([*TILES, None], [])

    def test_a_winner_that_is_no_longer_offered_does_not_run(self, gpu, process):
        process()
        gpu.offered = [DEFAULT, THIRD]
        assert process() == ([], [THIRD])

    def test_a_capture_runs_what_is_stored(self, gpu, process):
        process()
        gpu.capturing = True
        assert process() == REUSED

    def test_a_stored_fault_is_reported_and_never_the_default(self, gpu, process):
        gpu.faults[DEFAULT] = stand_in.swaps_rows
        process()
        gpu.faults = {SECOND: stand_in.refuses_to_compile}
        assert process(tune=False) == ([], [THIRD])
        wrong, refused = (reason for _, reason in process.op.problems)
        assert wrong.startswith(f"tile {DEFAULT} was dropped: its result is off by")
        assert refused == f"tile {SECOND} was dropped: RuntimeError: out of resource: shared memory"

    def test_a_machine_that_compiles_nothing_stores_nothing(self, gpu, process, cache):
        gpu.faults = dict.fromkeys(TILES, stand_in.refuses_to_compile)
        assert process(kernels="auto") == ([None], [])
        assert not cache.exists()

    def test_the_interpreter_stores_nothing(self, new_op, cache):
        assert len(run(new_op(LINEAR), tensors_for(LINEAR))) == 1
        assert not cache.exists()


class TestBadCache:
    @pytest.mark.parametrize(
        "content",
        [b"", b'{"key": {"form', b"\xff\xfe\x00\x80", b"[]", b"null", b"{}", b"[" * 100_000, b" " * (2 << 20)],
        ids=["empty", "cut", "binary", "list", "null", "no fields", "deep", "huge"],
    )
    def test_a_corrupt_file_is_replaced(self, process, cache, content):
        process()
        entry(cache).write_bytes(content)
        assert process(tune=False) == ([], [DEFAULT])
        assert process() == TUNED
        assert process() == REUSED

    @pytest.mark.parametrize(
        "fields",
        [
            {"key": {"gpu": "another"}},
            {"milliseconds": [1.0]},
            {"milliseconds": {f"tile {tile}": float("nan") for tile in TILES}},
            {"milliseconds": {f"tile {tile}": -1.0 for tile in TILES}},
            {"milliseconds": {f"tile {tile}": "1" for tile in TILES}},
            {"milliseconds": {"tile 8x8x8/1/4": 0.1, "vendor library": 0.1}},
            {"milliseconds": {}, "dropped": {f"tile {tile}": "wrong" for tile in TILES}},
            {"dropped": {f"tile {SECOND}": "timed as well"}},
            {"dropped": {"tile": None}},
        ],
        ids=["foreign", "list", "nan", "negative", "text", "not offered", "all dropped", "both", "no reason"],
    )
    def test_content_that_makes_no_sense_is_ignored(self, process, cache, fields):
        process()
        edit(cache, **fields)
        assert process(tune=False) == ([], [DEFAULT])
        assert process() == TUNED
        assert not process.op.problems

    @pytest.mark.parametrize("fault", ["a file as the folder", "a folder as the file", "read-only", "no home"])
    def test_a_cache_that_cannot_be_written_says_so_once(self, process, cache, monkeypatch, caplog, fault):
        def raising(error):
            def refuse(*args):
                raise error

            return refuse

        monkeypatch.setattr(store, "_unwritable", set())
        if fault == "a file as the folder":
            cache.touch()
        elif fault == "a folder as the file":
            process()
            (path := entry(cache)).unlink()
            path.mkdir()
        elif fault == "read-only":  # permissions would not stop root
            monkeypatch.setattr(Path, "write_text", raising(OSError(30, "Read-only file system")))
        else:
            monkeypatch.delenv("FXFUSE_CACHE_DIR")
            monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
            monkeypatch.setattr(Path, "home", raising(RuntimeError("Could not determine home directory.")))
        with caplog.at_level(logging.WARNING, "fxfuse"):
            assert process() == process() == TUNED
        assert ["FXFUSE_CACHE_DIR" in message for message in caplog.messages] == [True]
        assert not list(cache.parent.rglob("*.tmp"))

    def test_a_reader_never_sees_half_of_a_write(self, cache):
        key = store.key_for("gpu", "kernel", kernel_for(LINEAR).bucket(bind(LINEAR, tensors_for(LINEAR))))
        versions = [Measurements({f"tile {n}": float(writer) for n in range(500 * writer)}) for writer in (1, 2, 3)]

        def write_and_read(mine):
            return all(store.save(key, mine) or store.load(key) in versions for _ in range(20))

        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(write_and_read, versions))
        assert entry(cache).suffix == ".json"


def test_the_folder_defaults_to_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FXFUSE_CACHE_DIR", "~/mine")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert store.folder() == tmp_path / "mine"
    monkeypatch.setenv("FXFUSE_CACHE_DIR", "")
    assert store.folder() == tmp_path / "xdg" / "fxfuse"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert store.folder() == tmp_path / ".cache" / "fxfuse"
