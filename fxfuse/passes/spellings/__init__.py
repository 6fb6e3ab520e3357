"""Local rewrites into canonical form. Each rule returns a node that is equal to within rounding, or None."""

from fxfuse.passes.spellings import contractions, elementary, linears, stacks, statistics  # noqa: F401 (they register rules)
from fxfuse.passes.spellings.registry import RESPELLINGS

__all__ = ["RESPELLINGS"]
