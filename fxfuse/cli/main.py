"""The commands and their help. Each imports its work late, so that `--help` does not wait for torch."""

import importlib.metadata
from typing import Annotated

import typer

from fxfuse import __version__
from fxfuse.cli import flags
from fxfuse.cli.flags import Request, check_choice, check_positive, checked_options
from fxfuse.cli.terminal import command

_FORMATS = ("text", "json")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def main() -> None:
    app(prog_name="fxfuse")


def _examples(*lines: str) -> str:
    """`\\b` keeps the help formatter from rewrapping a paragraph."""
    return "\b\nExamples:\n" + "\n".join(f"  fxfuse {line}" for line in lines)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fxfuse {__version__} ({', '.join(map(_installed, ('torch', 'triton', 'transformers')))})")
        raise typer.Exit


def _installed(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


@app.callback(
    epilog=_examples(
        "inspect distilbert/distilgpt2",
        "kernels ./my-model --target sm_90 --dtype bfloat16",
        "verify model.py:build",
        "bench distilbert/distilgpt2 --batch 8 --length 128",
    )
    + "\n\nExit codes: 0 done, 1 a check failed, 2 bad input, 3 an internal error."
)
def fxfuse(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the versions in use.")
    ] = False,
) -> None:
    """Fuses a transformer's projections, attention, MLPs and norms into generated Triton kernels."""


@app.command(epilog=_examples("inspect distilbert/distilgpt2", "inspect ./my-model --attention eager --format json"))
def inspect(
    model: flags.Model,
    output_format: flags.Format = "text",
    batch: flags.Batch = None,
    length: flags.Length = None,
    dtype: flags.Dtype = None,
    attention: flags.Attention = None,
    disable: flags.Disable = None,
    trust_remote_code: flags.Trust = False,
    debug: flags.Debug = False,
) -> None:
    """Show what is fused where, and what is not.

    Loads no weights, and needs neither a GPU nor Triton.
    """
    with command(debug=debug) as terminal:
        check_choice("--format", output_format, _FORMATS)
        request = Request(model, batch, length, dtype, attention, trust_remote_code)
        options = checked_options(disable, to_run=False)
        from fxfuse.cli.inspect import show_fusions

        show_fusions(terminal, request, options, as_json=output_format == "json")


@app.command(epilog=_examples("kernels distilbert/distilgpt2 --dtype float16", "kernels ./my-model --target sm_80"))
def kernels(
    model: flags.Model,
    target: Annotated[str, typer.Option(metavar="sm_NN", help="The GPU architecture to compile for.")] = "sm_90",
    source: Annotated[bool, typer.Option(help="Print each kernel's source above the table.")] = True,
    output_format: flags.Format = "text",
    batch: flags.Batch = None,
    length: flags.Length = None,
    dtype: flags.Dtype = None,
    attention: flags.Attention = None,
    disable: flags.Disable = None,
    trust_remote_code: flags.Trust = False,
    debug: flags.Debug = False,
) -> None:
    """Show each generated kernel, and what it uses of a GPU.

    Compiles for --target and reads registers, spills and shared memory. Loads no weights, and needs no GPU.
    """
    with command(debug=debug) as terminal:
        check_choice("--format", output_format, _FORMATS)
        request = Request(model, batch, length, dtype, attention, trust_remote_code)
        options = checked_options(disable, to_run=False, kernels="triton")
        from fxfuse.cli.kernels import show_kernels

        show_kernels(terminal, request, options, target, as_json=output_format == "json", with_source=source)


@app.command(epilog=_examples("verify distilbert/distilgpt2", "verify model.py:build --dtype bfloat16 --disable norm"))
def verify(
    model: flags.Model,
    kernels: flags.Kernels = "triton",
    compiler: flags.Compiler = "inductor",
    device: flags.Device = None,
    batch: flags.Batch = None,
    length: flags.Length = None,
    dtype: flags.Dtype = None,
    attention: flags.Attention = None,
    disable: flags.Disable = None,
    trust_remote_code: flags.Trust = False,
    debug: flags.Debug = False,
) -> None:
    """Compare the optimised model with the untouched one.

    Without a GPU the kernels run through Triton's interpreter. Exits with 1 on a mismatch, or if nothing is fused.
    """
    with command(debug=debug) as terminal:
        request = Request(model, batch, length, dtype, attention, trust_remote_code)
        options = checked_options(disable, kernels=kernels, compiler=compiler, strict=True)
        from fxfuse.cli.verify import check_outputs

        check_outputs(terminal, request, options, device)


@app.command(epilog=_examples("bench distilbert/distilgpt2 --dtype float16 --batch 8 --length 128"))
def bench(
    model: flags.Model,
    rounds: Annotated[int, typer.Option(help="Timed calls of each contender.")] = 20,
    kernels: flags.Kernels = "auto",
    compiler: flags.Compiler = "inductor",
    device: flags.Device = None,
    batch: flags.Batch = None,
    length: flags.Length = None,
    dtype: flags.Dtype = None,
    attention: flags.Attention = None,
    disable: flags.Disable = None,
    trust_remote_code: flags.Trust = False,
    debug: flags.Debug = False,
) -> None:
    """Time eager, torch.compile and fxfuse side by side.

    Checks the outputs first. Only timings on a GPU say anything about the kernels.
    """
    with command(debug=debug) as terminal:
        check_positive("--rounds", rounds)
        request = Request(model, batch, length, dtype, attention, trust_remote_code)
        options = checked_options(disable, kernels=kernels, compiler=compiler, strict=True)
        from fxfuse.cli.bench import show_timings

        show_timings(terminal, request, options, device, rounds)
