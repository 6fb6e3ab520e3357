"""Recognises the parts of a transformer in an FX graph. Nothing here edits a graph or knows about Triton."""
