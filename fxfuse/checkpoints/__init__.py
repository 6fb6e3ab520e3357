"""`fxfuse.load` and `fxfuse.save`, for models that may be sharded or on the meta device."""
