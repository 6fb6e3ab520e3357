"""A weight in int8 or e4m3 with a scale for each output channel, or in int4 with one for each group."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fxfuse import private
from fxfuse.compat import picklable
from fxfuse.weights import int4

aten = torch.ops.aten
_PEAKS = "_fxfuse_peaks"
FORMATS = {"int8": torch.int8, "int4": int4.CODES, "fp8": torch.float8_e4m3fn}


def stored_as(quant_dtype: torch.dtype, dims: int) -> torch.dtype:
    """Returns the dtype of the codes of a weight with `dims` axes. The experts' kernel reads no int4."""
    return torch.int8 if quant_dtype == int4.CODES and dims > 2 else quant_dtype


def quantise(weight: Tensor, quant_dtype: torch.dtype, axis: int) -> tuple[Tensor, Tensor]:
    """Returns the quantised values as [..., out, in], and their scales. `axis` is each matrix's output axis."""
    if weight.dim() > 2:  # one expert at a time, since an fp32 copy of them all may not fit
        with torch.inference_mode(False), torch.no_grad():
            parts = [quantise(matrix, stored_as(quant_dtype, weight.dim()), axis) for matrix in weight]
            return torch.stack([codes for codes, _ in parts]), torch.stack([scales for _, scales in parts])
    largest = torch.finfo(quant_dtype).max if quant_dtype.is_floating_point else torch.iinfo(quant_dtype).max
    with torch.inference_mode(False), torch.no_grad():
        rows = weight.movedim(axis, 0).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if quant_dtype == int4.CODES:
            return int4.quantise(rows)
        peaks = _unsharded_peaks(weight, torch.linalg.vector_norm(rows, torch.inf, 1))
        scales = (peaks / largest).clamp(min=torch.finfo(torch.float32).tiny)
        # A channel that is not finite stays so through its scale.
        rows.div_(scales[:, None]).nan_to_num_().clamp_(-largest, largest)
        return (rows if quant_dtype.is_floating_point else rows.round_()).to(quant_dtype), scales


def note_peaks(part: Tensor, own: Tensor, whole: Tensor) -> None:
    """Records on a rank's shard of a weight each output channel's largest magnitude, in the shard and in the whole."""
    vars(part)[_PEAKS] = own.float().cpu(), whole.float().cpu()


def _unsharded_peaks(weight: Tensor, peaks: Tensor) -> Tensor:
    """Returns the unsharded weight's peaks if the shard is unchanged, so that sharding does not change the rounding."""
    own, whole = vars(weight).get(_PEAKS, (None, None))
    return whole.to(peaks.device) if own is not None and torch.equal(own.to(peaks.device), peaks) else peaks


def why_no_fp8(devices: Iterable[torch.device]) -> str | None:
    """Returns why one of `devices` cannot run FP8, or None. The CPU always can, by rounding in software."""
    for device in devices:
        if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 9)):
            major, minor = torch.cuda.get_device_capability(device)
            return (
                f"FP8 needs an NVIDIA GPU of compute capability 8.9 (sm_89) or later, and {device} has "
                f"{major}.{minor}; precision='int8' runs on any"
            )
    return None


class Quantised(Tensor):
    """A quantised weight that replaces a freed one. Any op that reads it sees dequantised values, so unfused code stays
    right. It can be moved, copied and loaded into, but not otherwise changed in place or through a view.
    """

    codes: Tensor
    scales: Tensor
    axis: int

    def __new__(cls, codes: Tensor, scales: Tensor, axis: int, dtype: torch.dtype) -> Quantised:
        *stack, rows, columns = codes.shape
        columns *= 2 if codes.dtype == int4.CODES else 1
        shape = (*stack, columns, rows) if axis else (*stack, rows, columns)
        return private.wrapper_tensor(cls, shape, dtype, codes.device)

    def __init__(self, codes: Tensor, scales: Tensor, axis: int, dtype: torch.dtype) -> None:
        self.codes, self.scales, self.axis = codes, scales, axis

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Quantised({list(self.shape)}, {self.dtype} held as {self.codes.dtype}, device={self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickled, (vars(self), self.dtype)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        """Also takes over the codes and scales. torch's own setter takes only the shape, the dtype and the device."""
        if not isinstance(new, Quantised):
            raise _read_only("assigning to .data")
        super(Quantised, Quantised).data.__set__(self, new)  # type: ignore[attr-defined]
        self.codes, self.scales, self.axis = new.codes, new.scales, new.axis

    def dequantised(self) -> Tensor:
        if self.codes.dtype == int4.CODES:
            rows = int4.INT4.dequantise(self.codes, self.scales.unbind(2), self.dtype)
        else:
            rows = (self.codes.float() * self.scales[..., None]).to(self.dtype)
        return rows.movedim(-2, self.axis - 2).contiguous()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scales"], (self.axis, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *_: Any) -> Quantised:
        return Quantised(inner["codes"], inner["scales"], *context)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self, kwargs = args[0], kwargs or {}
        if isinstance(self, Quantised):
            dtype = kwargs.get("dtype") or self.dtype
            if op.overloadpacket in (aten.detach, aten.alias):
                with torch.inference_mode(self.is_inference()):
                    return cls(self.codes, self.scales, self.axis, dtype)
            if op.overloadpacket in (aten.clone, private.TO_COPY) and dtype.is_floating_point:
                codes, scales = (
                    t.to(kwargs.get("device") or self.device, copy=True) for t in (self.codes, self.scales)
                )
                return cls(codes, scales, self.axis, dtype)
            if op.overloadpacket is aten.copy_:
                source = _plain(args[1]).to(self.device).expand(self.shape)
                for own, new in zip(
                    (self.codes, self.scales), quantise(source, self.codes.dtype, self.axis), strict=True
                ):
                    own.copy_(new)
                return self
        return _on_values(op, args, kwargs)


@picklable
def _unpickled(attributes: dict[str, Any], dtype: torch.dtype) -> Quantised:
    weight = Quantised(attributes["codes"], attributes["scales"], attributes["axis"], dtype)
    vars(weight).update(attributes)
    return weight


class _View(Tensor):
    """A view of a freed weight. It holds dequantised values, so a write to it would never reach the weight."""

    values_held: Tensor

    def __new__(cls, values: Tensor) -> _View:
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        view = private.wrapper_tensor(cls, values.shape, values.dtype, values.device, **layout)
        view.values_held = values
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.values_held)

    def tolist(self) -> Any:
        return self.values_held.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.values_held.numpy(force=force)
        array.flags.writeable = False
        return array

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.values_held.clone()

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["values_held"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> _View:
        return _View(inner["values_held"])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(op, args, kwargs or {})


def _on_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an op that reads freed weights or their views, and refuses one that writes to them."""
    written = private.tree_leaves(kwargs["out"] if "out" in kwargs else args[0])
    if private.schema(op).is_mutable and any(isinstance(each, Quantised | _View) for each in written):
        raise _read_only(op)
    # A collective's schema does not say that it writes. DDP broadcasts into a view, and copies that to the weight.
    if op.namespace == "c10d" and op.name().endswith("_") and any(map(is_freed, written)):
        raise _read_only(op)
    if not op.is_view:
        args, kwargs = private.tree_map(_plain, (args, kwargs))
        return op(*args, **kwargs)
    with torch.inference_mode(args[0].is_inference()):  # a view of a normal tensor must be a normal one
        return private.tree_map(_View, op(_plain(args[0]), *args[1:], **kwargs))


def _read_only(writer: object) -> RuntimeError:
    return RuntimeError(f"{writer} cannot change a weight that keep_weights=False has freed; call fxfuse.restore first")


def is_freed(tensor: object) -> bool:
    return isinstance(tensor, Quantised)


def _plain(value: Any) -> Any:
    if isinstance(value, _View):
        return value.values_held
    return value.dequantised() if isinstance(value, Quantised) else value
