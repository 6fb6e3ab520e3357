"""The arguments that the commands share, and their checks. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

from fxfuse.integrations.errors import BadInput
from fxfuse.options import CAN_DISABLE, Options

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
DTYPES = ("float32", "float16", "bfloat16")
_SHORT_DTYPES = dict(zip(("fp32", "fp16", "bf16"), DTYPES, strict=True))

Model = Annotated[str, Argument(metavar="MODEL", help="A Hub id, a folder, a config.json, or file.py:factory.")]
Batch = Annotated[int | None, Option(help="Rows of the made-up inputs.  [default: 2]")]
Length = Annotated[int | None, Option(help="Tokens in each row.  [default: 16]")]
Dtype = Annotated[str | None, Option(metavar="|".join(DTYPES), help="[default: the model's own]")]
Attention = Annotated[str | None, Option(metavar="eager|sdpa", help="How transformers writes attention.")]
Decode = Annotated[
    bool, Option("--decode/--prefill", help="One step on a cache of earlier tokens, or the whole length at once.")
]
Dynamic = Annotated[
    bool, Option("--dynamic/--static", help="Trace with symbolic sizes as optimize does, or fixed ones.")
]
Disable = Annotated[list[str] | None, Option(metavar="RULE", help=f"Turn off: {', '.join(CAN_DISABLE)}. Repeatable.")]
Precision = Annotated[str | None, Option(metavar="int8|int4|fp8", help="Run the linears in this lower precision.")]
Revision = Annotated[str | None, Option(metavar="REF", help="The branch, tag or commit of a Hub id.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the code that comes with the model.")]
Debug = Annotated[bool, Option("--debug", help="Print tracebacks, the log, and the libraries' own warnings.")]
Format = Annotated[str, Option("--format", metavar="text|json", help="JSON is for programs to read.")]
Kernels = Annotated[str, Option(metavar="auto|triton|torch", help="What runs the fused ops.")]
Compiler = Annotated[str, Option(metavar="inductor|eager", help="What runs the rest of the graph.")]
Device = Annotated[str | None, Option(metavar="cpu|cuda[:N]", help="[default: cuda if there is one]")]


@dataclass(frozen=True)
class Request:
    """A model and its inputs, as the user named them."""

    model: str
    batch: int | None
    length: int | None
    dtype: str | None
    attention: str | None
    decode: bool
    trust_remote_code: bool
    revision: str | None
    dynamic: bool = True

    def __post_init__(self) -> None:
        check_positive("--batch", self.batch)
        check_positive("--length", self.length)
        check_choice("--dtype", self.dtype, (*DTYPES, *_SHORT_DTYPES))
        check_choice("--attention", self.attention, ("eager", "sdpa"))

    @property
    def dtype_name(self) -> str | None:
        return _SHORT_DTYPES.get(self.dtype or "", self.dtype)


def checked_options(disable: list[str] | None, *, to_run: bool = True, **given: Any) -> Options:
    check_choice("--precision", given.get("precision"), ("int8", "int4", "fp8"))
    try:
        return Options.parse({"disable": listed(disable), **given}, to_run=to_run)
    except ValueError as error:
        raise BadInput(str(error)) from error
    except ImportError as error:
        raise BadInput("Triton is not installed", "Install it (Linux only), or pass --kernels torch.") from error


def listed(values: list[str] | None) -> list[str]:
    """Returns all values of a flag that may be repeated, or hold several values with commas between them."""
    return [value.strip() for each in values or () for value in each.split(",")]


def check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise BadInput(f"{flag} {value!r} is not valid", f"Choose one of {', '.join(choices)}.")


def check_positive(flag: str, value: int | None) -> None:
    if value is not None and value < 1:
        raise BadInput(f"{flag} {value} is not valid", "Pass 1 or more.")
