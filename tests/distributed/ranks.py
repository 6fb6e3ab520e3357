"""Real processes on gloo over loopback. They fork from one that has done the imports, and serve many tests."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback
import warnings
from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.profiler import ProfilerActivity, profile

import fxfuse
from fxfuse.runtime.schedules import launches

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.distributed.preload"])
_meshes = {}


class Pool:
    def __init__(self, size, timeout=120, context=_context):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            settings = (rank, size, os.path.join(self._folder.name, "store"), timeout, dict(os.environ))
            self.processes.append(context.Process(target=_serve, args=(theirs, *settings), daemon=True))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)
        self.is_sound = True

    def run(self, size, function, *args, may_die=()):
        """Calls `function(mesh, *args)` on the first `size` ranks, and returns their results."""
        self.is_sound = False
        waiting = dict(zip(self._pipes[:size], range(size), strict=True))
        for pipe in waiting:
            pipe.send((size, function, args))
        results = {}
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), timeout=900)
            assert ready, f"ranks {sorted(waiting.values())} hang"
            for pipe in ready:
                rank = waiting.pop(pipe)
                failure, results[rank] = (None, None) if rank in may_die else pipe.recv()
                assert failure is None, f"rank {rank}:\n{failure}"
        self.is_sound = not may_die
        return [results[rank] for rank in range(size)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve(pipe, rank, size, store, timeout, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(LOCAL_WORLD_SIZE=str(size), OMP_NUM_THREADS="1")  # as torchrun sets them, for accelerate
    multiprocessing.current_process().daemon = False  # so that a DataLoader may start workers
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=timeout)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size, timeout=limit)
    for count in range(1, size + 1):
        group = dist.new_group(range(count), timeout=limit)
        if rank < count:
            _meshes[count] = DeviceMesh.from_group(group, "cpu", mesh_dim_names=("tp",))
    warnings.simplefilter("error", fxfuse.UnfusedWarning)
    while True:
        try:
            count, function, args = pipe.recv()
        except EOFError:
            return
        try:
            torch.manual_seed(0)
            pipe.send((None, function(_meshes[count], *args)))
        except BaseException:
            pipe.send((traceback.format_exc(limit=-14), None))
        torch.compiler.reset()


def watched(function, *args, **kwargs):
    """The result, and a count of the collectives and of the generated kernels that ran."""
    with launches() as launched, profile(activities=[ProfilerActivity.CPU]) as trace:
        output = function(*args, **kwargs)
    ran = Counter(event.name.removeprefix("gloo:") for event in trace.events() if event.name.startswith("gloo:"))
    return output, ran + Counter(launch.spec.skeleton for launch in launched)


def warnings_of(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", category=UserWarning, append=True)
        function(*args, **kwargs)
    return [str(each.message) for each in caught]
