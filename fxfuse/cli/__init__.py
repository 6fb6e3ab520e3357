"""The `fxfuse` command."""
