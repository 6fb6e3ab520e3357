"""Finds where an attention's new keys and values come from, and the write that stores them in a KV cache."""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node

from fxfuse.patterns.attention import Attention
from fxfuse.patterns.effects import Storages
from fxfuse.patterns.nodes import Miss, agree, arguments, aten, first_input, is_op, rank, shape, sizes
from fxfuse.patterns.pointwise import operands_of


@dataclass(frozen=True)
class CacheWrite:
    """Two `index_copy_` nodes whose results are an attention's k and v."""

    root: Node
    other: Node

    @property
    def nodes(self) -> frozenset[Node]:
        return frozenset([self.root, self.other])

    @property
    def caches(self) -> list[Node]:
        return [arguments(node)["self"] for node in (self.root, self.other)]

    @property
    def sources(self) -> list[Node]:
        return [arguments(node)["source"] for node in (self.root, self.other)]

    @property
    def positions(self) -> Node:
        return arguments(self.root)["index"]


def find_cache_write(attention: Attention, storages: Storages) -> CacheWrite | Miss | None:
    factors = attention.k, attention.v
    if not all(is_op(factor.source, aten.index_copy_) for factor in factors):
        return None
    write = CacheWrite(attention.k.source, attention.v.source)

    def declined(reason: str) -> Miss:
        return Miss(write.root, "cache", reason, "declined")

    if any(
        f.transposed or f.unfolded or arguments(f.source)["dim"] % rank(f.source) != rank(f.source) - 2 for f in factors
    ):
        return declined("the write does not run along the length of a [batch, heads, length, head size] cache")
    if arguments(write.other)["index"] is not write.positions or rank(write.positions) != 1:
        return declined("keys and values are not written at one list of positions")
    if not agree(sizes(write.positions), attention.q.shape[-2:-1]):
        return declined("the new keys are not as many as the queries")
    if not all(agree(factor.shape[:-3], attention.q.shape[:-3]) for factor in factors):
        return declined("several sequences share the cache")
    read = {attention.q.source, write.positions, *write.sources}
    read.update(s for node in attention.steps for s in operands_of(node) if s not in attention.nodes)
    written = {storages.of(cache) for cache in write.caches}
    if len(written) < 2 or any(storages.of(node) in written for node in read - write.nodes):
        return declined("the caches may share memory with each other or with another input")
    return write


def new_tokens(keys: Node) -> Node:
    """Returns the keys that this call computes, before they are added to the KV cache or repeated for GQA."""
    while True:
        if is_op(keys, aten.index_copy_):
            keys = arguments(keys)["source"]
        elif is_op(keys, aten.cat) and arguments(keys)["dim"] % rank(keys) == rank(keys) - 2:
            keys = arguments(keys)["tensors"][-1]
        elif (
            is_op(keys, aten.expand, aten.unsqueeze, aten.reshape) and shape(first_input(keys))[-2:] == shape(keys)[-2:]
        ):
            keys = first_input(keys)
        else:
            return keys
