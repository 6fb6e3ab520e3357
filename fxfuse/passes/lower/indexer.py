"""Lowers a sparse attention's indexer."""

from __future__ import annotations

from fxfuse.codegen.indexer.spec import IndexerSpec
from fxfuse.passes.lower.reader import Argument, Lowered, Reader
from fxfuse.patterns.indexer import Indexer
from fxfuse.patterns.nodes import dtype


def lower_indexer(match: Indexer) -> Lowered:
    score = Reader(set(match.nodes), dtype(match.product), [match.product])(match.scores)
    arguments = list(map(Argument, (match.q, match.k, match.weights)))
    return Lowered(IndexerSpec(match.dtype, score, dtype(match.root)), arguments, [match.root])
