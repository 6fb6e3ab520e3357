"""Checks and times the schedules of each op, and stores the fastest."""
