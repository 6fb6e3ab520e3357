"""Packs the weights of linears that share an input, such as q, k and v, into one buffer, and unpacks them.

Each parameter keeps its shape and strides, so Dynamo's guards still hold and a checkpoint is written as before.
"""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import Parameter

from fxfuse import private
from fxfuse.codegen.kernel import Spec
from fxfuse.patterns.nodes import aten, first_input, is_op, value
from fxfuse.private import dynamo, storage_of, storages
from fxfuse.reports.remarks import Remark
from fxfuse.reports.text import summary

# Where `pack` put a parameter. It is kept on the parameter, so that a pickle of a packed model can be unpacked too.
_PLACE = "_fxfuse_place"
_ALIGNMENT = 16  # in bytes; Inductor compiles for parameters that start at a multiple of it


def pack(
    fused: GraphModule, inputs: Sequence[Any], specs: Mapping[Any, Spec], model: torch.nn.Module | None, *, strict: bool
) -> list[Remark]:
    """Packs the weights of linears that share an input in `fused`. Weights that are already packed do not move."""
    packed: list[Parameter] = []
    try:
        free = _movable(fused, inputs, model)
        groups = [group for siblings in _siblings(fused, specs) for group in _groups(siblings, free)]
        _warn_of_aliases([parameter for group in groups for parameter in group])
        for group in groups:
            _join(group)
            packed.extend(group)
    except Exception as error:
        with contextlib.suppress(torch.OutOfMemoryError):  # what stays packed is still right
            _separate(packed)
        if strict:
            raise
        return [Remark("declined", "projection", "", "", f"the weights were not packed: {summary(error)}")]
    _release(packed)
    return []


def unpack(model: torch.nn.Module) -> None:
    packed = [parameter for parameter in model.parameters() if hasattr(parameter, _PLACE)]
    _warn_of_aliases([parameter for parameter in packed if _is_in_place(parameter)])
    _separate(packed)


def _warn_of_aliases(moving: Sequence[Parameter]) -> None:
    # Memory that torch did not allocate belongs to an array, or to a mapped checkpoint, to which nobody writes.
    foreign = [p.data_ptr() for p in moving if not p.untyped_storage().resizable() and storages.mark(p) is None]
    files = _mapped_files() if foreign else []
    if storages.with_aliases(moving) or not all(any(start in file for file in files) for start in foreign):
        warnings.warn(
            "pack_weights moves weights whose memory a tensor or an array outside the model shares, such as a kept "
            ".data or state_dict; it no longer follows the weights, and a write to it no longer reaches them",
            stacklevel=1,
        )


def _mapped_files() -> list[range]:
    """Returns the address ranges of this process's private file mappings. Only Linux reports them."""
    mappings = psutil.Process().memory_maps(grouped=False) if psutil.LINUX else []
    files = (each for each in mappings if each.path.startswith("/") and each.perms.endswith("p"))
    return [range(*(int(end, 16) for end in each.addr.split("-"))) for each in files]


def _movable(fused: GraphModule, inputs: Sequence[Any], model: torch.nn.Module | None) -> dict[Node, Parameter]:
    """Returns the parameter inputs that may move. Moving one that shares its memory would untie the two tensors."""
    given = dict(zip(fused.graph.find_nodes(op="placeholder"), inputs, strict=True))
    known = [*inputs, *(() if model is None else (*model.parameters(), *model.buffers()))]
    tensors = {id(t): t for t in known if type(t) in (Tensor, Parameter) and t.layout == torch.strided}
    owners = Counter(map(storage_of, tensors.values()))
    return {
        node: tensor
        for node, tensor in given.items()
        if _can_move(tensor) and owners[storage_of(tensor)] == 1 and not dynamo.is_under_fsdp(node)
    }


def _siblings(fused: GraphModule, specs: Mapping[Any, Spec]) -> Iterator[list[tuple[Node, Node | None]]]:
    """Yields the (weight, bias) pairs of linears that read one input in one op, and whose weights have one layout."""
    for call in fused.graph.nodes:
        if (spec := specs.get(call.target)) is not None:
            found = defaultdict(list)
            for each in spec.linears(private.tree_leaves(call.args)):
                found[each.x, bool(value(each.weight).stride(-1) == 1)].append((_untransposed(each.weight), each.bias))
            yield from found.values()


def _untransposed(node: Node) -> Node:
    return _untransposed(first_input(node)) if is_op(node, aten.permute, aten.transpose, aten.t) else node


def _groups(siblings: Sequence[tuple[Node, Node | None]], free: dict[Node, Parameter]) -> list[list[Parameter]]:
    """Returns the groups of weights, and of biases in the same order, that share a buffer. Removes them from `free`."""
    # Linears with and without a bias cannot run as one product, so each kind is kept adjacent.
    pairs = sorted(((weight, bias) for weight, bias in siblings if weight in free), key=lambda pair: pair[1] is None)
    groups = []
    for nodes in zip(*pairs, strict=True):
        alike = defaultdict(list)
        for node in dict.fromkeys(nodes):
            if node in free:
                alike[free[node].dtype, free[node].device, free[node].is_inference()].append(node)
        groups += [[free.pop(node) for node in group] for group in alike.values() if len(group) > 1]
    return groups


def _can_move(tensor: Any) -> bool:
    """Returns whether `tensor` is a dense parameter that owns all its storage, and shares it with no other process."""
    if type(tensor) is not Parameter or tensor.is_meta or (tensor.is_cpu and tensor.is_shared()):
        return False
    dense = tensor.is_contiguous() or (tensor.dim() == 2 and tensor.mT.is_contiguous())
    return dense and 0 < tensor.nbytes == tensor.untyped_storage().nbytes() and tensor.nbytes % _ALIGNMENT == 0


def _join(group: Sequence[Parameter]) -> None:
    """Moves the parameters of `group` into one new buffer. Only this group is in memory twice meanwhile."""
    with _moving(group[0]):
        sizes = [parameter.numel() for parameter in group]
        pieces = group[0].new_empty(sum(sizes)).split(sizes)
        views = [piece.as_strided(p.shape, p.stride()).copy_(p) for piece, p in zip(pieces, group, strict=True)]
        _swap(group, views)
    for parameter in group:
        setattr(parameter, _PLACE, _place(parameter))


def _separate(parameters: Sequence[Parameter]) -> None:
    for parameter in parameters:
        if _is_in_place(parameter):
            with _moving(parameter):
                _swap([parameter], [parameter.clone()])
        delattr(parameter, _PLACE)
    _release(parameters)


def _is_in_place(parameter: Parameter) -> bool:
    """Returns whether a packed parameter is still in its buffer. `.to()` or the user may have moved it."""
    return getattr(parameter, _PLACE) == _place(parameter)


def _place(parameter: Parameter) -> tuple[int, int]:
    return int(parameter.storage_offset()), parameter.untyped_storage().nbytes()


@contextlib.contextmanager
def _moving(parameter: Parameter) -> Iterator[None]:
    """Allocates in the parameter's own inference mode. A weight allocated in the caller's might not be trainable."""
    with torch.inference_mode(parameter.is_inference()), torch.no_grad():
        yield


def _swap(parameters: Sequence[Parameter], copies: Sequence[Tensor]) -> None:
    if copies[0].is_cuda:  # another stream may take the old memory as soon as it is free
        torch.cuda.synchronize(copies[0].device)
    for parameter, copy in zip(parameters, copies, strict=True):
        parameter.data = copy


def _release(moved: Sequence[Parameter]) -> None:
    """Empties CUDA's allocator cache, which would otherwise keep the moved weights' old memory reserved."""
    if any(parameter.is_cuda for parameter in moved):
        torch.cuda.empty_cache()
