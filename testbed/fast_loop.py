"""Says whether an architecture's greedy `generate` takes fxfuse's loop. The model runs uncompiled, which is quick."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import transformers

import fxfuse
from fxfuse.frontend.optimized import unfused
from fxfuse.reports.text import summary
from fxfuse.runtime.accuracy import compare
from testbed.architectures import build
from testbed.checks import require

# With the prompt, the new tokens outgrow the shrunk sliding windows.
_SETTINGS = {"max_new_tokens": 6, "eos_token_id": None, "do_sample": False, "num_beams": 1, "use_cache": True}
_OUTPUTS = {"return_dict_in_generate": True, "output_logits": True}


def obstacle(name: str) -> str | None:
    """Returns why the architecture gets the stock loop, or None if it gets the fast one.

    Raises `Unbuilt` as `build` does, and `AssertionError` if the tokens, logits or cache differ from the stock loop's.
    """
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        return obstacle_of(*build(name))


def obstacle_of(model: Any, inputs: dict[str, Any]) -> str | None:
    settings = inputs | _SETTINGS | _OUTPUTS
    try:
        torch.manual_seed(0)  # a few models draw random numbers even in eval mode
        expected = model.generate(**settings)
    except Exception as error:
        return f"transformers' own generate raises {summary(error)}"
    torch.manual_seed(0)
    with unfused():
        actual = fxfuse.optimize(model, strict=True).generate(**settings)
    require(torch.equal(actual.sequences, expected.sequences), "the tokens differ from the stock loop's")
    wrong = [each.name for each in compare(actual, expected) if not each.passed]
    require(not wrong, f"these differ from the stock loop's: {', '.join(wrong)}")
    remarks = [remark.reason for remark in fxfuse.report(model).remarks if remark.rule == "generate"]
    return remarks[0].partition(": ")[2] if remarks else None
