"""Finds missing and misshapen scales in a quantised checkpoint's files.

transformers loads many such files without an error, and then reads the codes as weights or makes up the scales.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fxfuse.integrations.headers import Headers

Needed = Iterator[tuple[str, tuple[int, ...] | None]]  # each key, with its shape where that is known
BLOCK = 64  # of bitsandbytes' 4-bit weights, unless their state says otherwise
_BLOCKS = (BLOCK, 32, 128, 256, 512, 1024, 2048, 4096)
_SCALES_IN_BLOCK = 256


def why_damaged(headers: Headers, method: str, settings: Mapping[str, Any]) -> str | None:
    """Returns what is wrong with the first bad scale, or None. `settings` is the config's `quantization_config`."""
    finder = {"bitsandbytes": _bitsandbytes, "torchao": _torchao, "fp8": _block_fp8}.get(method)
    for key, shape in finder(headers, settings) if finder else ():
        if (found := headers.shapes.get(key)) is None:
            return f"lacks {key}"
        if shape is not None and found != shape and not math.prod(found) == math.prod(shape) == 1:
            return f"has {key} as {list(found)}, where its weight needs {list(shape)}"
    return None


def block_of(headers: Headers, weight: str) -> int:
    """Returns how many of a 4-bit weight's values share a scale."""
    if (state := _state_of(headers, weight)) in headers.places:
        try:
            return int(json.loads(bytes(headers.read(str(state)).tolist()))["blocksize"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{state} is damaged") from error
    scales = headers.shapes.get(f"{weight}.absmax")
    return next((each for each in _BLOCKS if scales and scales == _blocks([_count(headers, weight)], [each])), BLOCK)


def _state_of(headers: Headers, weight: str) -> str | None:
    keys = (f"{weight}.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
    return next((key for key in keys if key in headers.shapes), None)


def _count(headers: Headers, weight: str) -> int:
    return 2 * headers.on_meta(weight).nbytes


def _blocks(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // each) for size, each in zip(shape, block, strict=True))


def _bitsandbytes(headers: Headers, settings: Mapping[str, Any]) -> Needed:
    for key in (key for key in headers.shapes if key.endswith(".weight")):
        dtype, state = headers.dtypes[key], _state_of(headers, key)
        if dtype == "I8" and not settings.get("load_in_4bit"):
            yield key.removesuffix("weight") + "SCB", headers.shapes[key][:1]
        elif dtype in ("I8", "U8") or state or f"{key}.absmax" in headers.shapes:
            scales = _blocks([_count(headers, key)], [block_of(headers, key)])
            yield f"{key}.absmax", scales
            yield f"{key}.quant_map", (16,)
            yield state or f"{key}.quant_state.bitsandbytes__{settings.get('bnb_4bit_quant_type', 'fp4')}", None
            if headers.dtypes[f"{key}.absmax"] == "U8":
                yield f"{key}.nested_absmax", _blocks(scales, [_SCALES_IN_BLOCK])
                yield f"{key}.nested_quant_map", (256,)


def _torchao(headers: Headers, settings: Mapping[str, Any]) -> Needed:
    for key, text in headers.metadata.items():
        if "." not in key or not (parts := (fields := json.loads(text)).get("_tensor_data_names")):
            continue
        module, _, name = key.rpartition(".")
        prefix, kind, data = f"{module}._{name}_", fields["_type"], fields["_data"]
        yield from ((prefix + part, None) for part in parts)
        if kind == "Int4Tensor":
            *stack, rows, groups = _blocks(data["shape"], data["block_size"])
            shape = (*stack, groups, rows)
        elif kind in ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor") and data.get("block_size"):
            shape = _blocks(headers.shapes[prefix + "qdata"], data["block_size"])
        else:
            continue
        yield from ((prefix + part, shape) for part in ("scale", "zero_point") if part == "scale" or part in parts)


def _block_fp8(headers: Headers, settings: Mapping[str, Any]) -> Needed:
    block = settings.get("weight_block_size", (128, 128))
    for key, shape in headers.shapes.items():
        if headers.dtypes[key] != "F8_E4M3" or len(shape) < 2 or "scale" in key.rpartition(".")[2]:
            continue
        stem = key.removesuffix("weight")
        # transformers renames the first two, and the third is an embedding's.
        if not any(stem + other in headers.shapes for other in ("scale", "qscale_weight", "weight_scale")):
            yield f"{key}_scale_inv", (*shape[:-2], *_blocks(shape[-2:], block)) if block else None
