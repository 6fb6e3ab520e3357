"""Local respellings. Each gives a node that computes the same, to within rounding, or None."""

from fxfuse.passes.spellings import contractions, elementary, linears, statistics  # noqa: F401 (they register rules)
from fxfuse.passes.spellings.registry import RESPELLINGS

__all__ = ["RESPELLINGS"]
