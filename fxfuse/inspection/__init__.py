"""Tools for examining the rewrite: launch counts, drawings, timings, and a numerical check of each fused op."""
