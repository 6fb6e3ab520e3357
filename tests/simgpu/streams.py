"""Puts Python work on a simulated stream. It runs at once, unless the stream is being captured."""

import ctypes
import os
import traceback

import torch

from tests.simgpu import library

_captured = []


def enqueue(work, stream=None):
    stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(0) if stream is None else stream)
    if library().simgpu_capturing(stream):
        _captured.append(work)
        library().simgpu_record(stream, _replay, ctypes.py_object(work))
    else:
        _compute(work)


@torch._disable_dynamo
def _compute(work):
    if not library().simgpu_timing():  # a timer reads no value, and repeats its work hundreds of times
        with torch.no_grad(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            work()


@ctypes.CFUNCTYPE(None, ctypes.py_object)
def _replay(work):
    try:
        _compute(work)
    except BaseException:  # a fault in a replay ends the process, as it would end a CUDA context
        traceback.print_exc()
        os._exit(70)
