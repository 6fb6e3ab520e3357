"""The only code that edits graphs. `pipeline` shows the order."""

# The stages after which `fxfuse graph` can show the graph. The CLI reads them before it imports torch.
PASSES = ("capture", "canonicalise", "group", "hand-over", "clean-up")
