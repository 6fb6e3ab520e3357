"""A sharded model's decode steps are replayed with their collectives, on all ranks or on none."""

import copy
import functools
import gc
import multiprocessing
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import fxfuse
from fxfuse.integrations.generation import caches
from fxfuse.runtime.cuda_graphs.cuda import CudaPool
from fxfuse.runtime.cuda_graphs.recording import Recording
from fxfuse.sharding import generation
from testbed import models
from tests.distributed.ranks import Pool
from tests.gpu.support import REAL, cases, setbacks
from tests.simgpu import collectives
from tests.support import assert_same

pytestmark = pytest.mark.gpu
__test__ = not REAL or torch.cuda.device_count() > 1  # NCCL takes a GPU for each rank
TOKENS = 12


@pytest.fixture(scope="module")
def on_ranks():
    yield (pool := Pool(2, 600, multiprocessing.get_context("spawn"))).run
    pool.close()


@functools.cache
def on_gpus(mesh):
    if REAL:
        torch.cuda.set_device(mesh.get_local_rank())
        return DeviceMesh.from_group(dist.new_group(backend="nccl"), "cuda")
    collectives.install()
    generation.can_be_captured = lambda ranks: True
    return DeviceMesh.from_group(mesh.get_group(), "cuda")


@torch.no_grad()
def generate(mesh, case, options):
    """Returns the numbers of captures and of replays in each of two calls. The second rank differs as `case` says."""
    mesh, is_odd = on_gpus(mesh), mesh.get_local_rank() == 1
    collectives.captured.clear()
    whole = models.build("llama").cuda()
    model, counts = fxfuse.shard(copy.deepcopy(whole), mesh), []
    if not (is_odd and case == "not optimised"):
        fxfuse.optimize(model, strict=True, **options)
    capture = mock.Mock(side_effect=torch.OutOfMemoryError if is_odd and case == "no memory" else CudaPool.capture)
    replay = mock.Mock(side_effect=Recording.__call__)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CudaPool, "capture", lambda *args: capture(*args))
        patch.setattr(Recording, "__call__", lambda *args: replay(*args))
        if is_odd and case == "its cache grows":
            patch.setattr(caches, "HEADROOM", 5)
            patch.setattr(caches, "bucket", lambda slots: slots)
        for settings in ({}, {"do_sample": True}):
            settings |= models.padded_batch(whole, 2, 9) | {"max_new_tokens": TOKENS, "eos_token_id": None}
            settings |= {"return_dict_in_generate": True, "output_logits": True}
            ours, theirs = ((torch.manual_seed(0), each.generate(**settings))[1] for each in (model, whole))
            assert torch.equal(ours.sequences, theirs.sequences)
            assert_same(ours.logits, theirs.logits)
            counts.append((capture.call_count, replay.call_count))
            capture.reset_mock(), replay.reset_mock()
    gc.collect()
    assert not any(type(each) is Recording for each in gc.get_objects()), "destroy_process_group would hang"
    assert not fxfuse.is_optimized(model) or setbacks(fxfuse.report(model)) == []
    return counts


ON_TORCH = {"kernels": "torch", "compiler": "eager"}
# The prompt gives a token, two steps show that they repeat, and the third runs beside the capture.
COUNTS = {"alike": (1, TOKENS - 4), "not optimised": (0, 0), "no memory": (1, 0)}


@pytest.mark.parametrize(
    ("case", "compiles"),
    cases(slow=[*((case, False) for case in (*COUNTS, "its cache grows")), ("alike", True)]),
)
def test_all_ranks_replay_or_none(on_ranks, case, compiles):
    first, second = on_ranks(2, generate, case, {} if compiles else ON_TORCH)
    assert first == second
    if case in COUNTS:
        assert first == [COUNTS[case]] * 2
    else:
        assert first[0][0] == 2
        assert 0 < first[0][1] < TOKENS - 4
