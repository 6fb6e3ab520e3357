"""Runs kernels: torch ops, schedules, the tuner, the CPU interpreter and the offline compiler."""
