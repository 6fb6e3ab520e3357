import logging
from collections import Counter

import pytest


@pytest.fixture
def layer_calls():
    """Counts the calls of layers that Dynamo has `traced`, and those that were `copied`."""
    counts, logger = Counter(), logging.getLogger("fxfuse.layers")

    class Handler(logging.Handler):
        def emit(self, record):
            if record.msg.startswith("Dynamo traced"):
                counts.update(dict(zip(("traced", "copied"), record.args, strict=True)))

    handler, level = Handler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    yield counts
    logger.removeHandler(handler)
    logger.setLevel(level)
