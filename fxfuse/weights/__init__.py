"""Packs, quantises and frees a model's weights, and keeps their FP8 scales."""
