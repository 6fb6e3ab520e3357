"""Tensor parallelism. `planner.py` shows the order of the steps at a glance."""
