"""Reads graphs and says what is in them. Nothing here edits a graph or knows about Triton."""
