"""The only code that edits graphs. `pipeline` shows the order."""
