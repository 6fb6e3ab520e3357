"""The interpreter with an H100's own tiles, which notes every address that a kernel touches."""

import numpy as np
import torch

from fxfuse.codegen.arguments import tensors_in
from fxfuse.codegen.kernel import kernel_for
from fxfuse.runtime.devices import Interpreter
from fxfuse.runtime.offline import TARGETS


def addresses(tensor):
    offsets = np.zeros((), np.int64)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = offsets[..., None] + np.arange(size) * stride
    return (tensor.data_ptr() + offsets * tensor.element_size()).astype(np.uint64)


class Watched(Interpreter):
    """Fails on an access to anything but an element of an argument, so the gaps of a strided view count too."""

    def __init__(self):
        self.launched = []  # (call, tile, every address, as often as it was touched)

    def tiles(self, spec, sizes):
        return kernel_for(spec).gpu_tiles(sizes, TARGETS["sm_90"])

    def launch(self, source, call, tile):
        touched = []
        super().launch(source, call, tile, touched.append)
        touched = np.concatenate(touched)
        allowed = np.concatenate([addresses(t).ravel() for t in tensors_in(call.arguments)])
        assert np.isin(touched, allowed).all(), "out of bounds"
        self.launched.append((call, tile, touched))

    def last(self, skeleton):
        return next(launch for launch in reversed(self.launched) if launch[0].spec.skeleton == skeleton)


def times_touched(tensor, touched):
    """For each element of `tensor`."""
    ordered, own = np.sort(touched), addresses(tensor)
    return torch.from_numpy(np.searchsorted(ordered, own, "right") - np.searchsorted(ordered, own, "left"))
