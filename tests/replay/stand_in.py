"""CUDA graphs on the CPU, with their hazards: a capture runs nothing, and a replay knows addresses and not tensors."""

import ctypes
import threading

import torch

from fxfuse.replay import cuda


def _bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _at_its_address(tensor):
    """The same memory, which the result does not keep alive."""
    if not isinstance(tensor, torch.Tensor) or not tensor.numel():
        return tensor
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


class StandIn:
    """Both the recorder and its one pool."""

    def __init__(self):
        self.lock = threading.Lock()
        self.current_stream, self.error = 0, None
        self.captures = self.replays = 0
        self.captured_args, self.autocast_cache = [], []
        self._outputs = []

    @classmethod
    def install(cls, monkeypatch):
        recorder = cls()
        monkeypatch.setattr(cuda, "recorder_for", lambda device: recorder)
        return recorder

    def stream(self):
        return self.current_stream

    def pool(self):
        return self

    def capture(self, function, args):
        if self.error is not None:
            raise self.error
        self.captures += 1
        self.autocast_cache.append(torch.is_autocast_cache_enabled())
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        self.captured_args.append({tensor.data_ptr() for tensor in tensors})
        before = [_bytes(tensor).clone() for tensor in tensors]
        for tensor in tensors:  # a real capture reads nothing, but here a buffer's rubbish could be a bad index
            if tensor.dtype == torch.long:
                _bytes(tensor).zero_()
        outputs = function(*args)
        for tensor, content in zip(tensors, before, strict=True):
            _bytes(tensor).copy_(content)

        inputs = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        own = {
            index: _bytes(output)
            for index, output in enumerate(outputs)
            if isinstance(output, torch.Tensor) and output.untyped_storage().data_ptr() not in inputs
        }
        self._outputs.extend(own.values())
        self._spoil()
        frozen = [arg.clone() if _is_scalar_input(arg) else _at_its_address(arg) for arg in args]

        def replay():
            self.replays += 1
            self._spoil()
            fresh = function(*frozen)
            for index, memory in own.items():
                memory.copy_(_bytes(fresh[index]))

        return replay, outputs

    def _spoil(self):
        """In a shared pool, one graph's temporaries may lie where another's outputs do."""
        with torch.inference_mode():
            for memory in self._outputs:
                memory.fill_(255)


def _is_scalar_input(arg):
    """Dynamo wraps a float anew for each call, and no kernel reads its address."""
    return isinstance(arg, torch.Tensor) and arg.dtype == torch.float64 and arg.dim() == 0
