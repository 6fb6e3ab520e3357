"""`python -m fxfuse.cli`."""

from fxfuse.cli.main import main

main()
