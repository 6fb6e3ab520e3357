"""Reads what a analyse found: its layers and launches, its drawings, and the check of each rewrite."""
