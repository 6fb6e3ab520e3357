"""The commands and their help. Each imports its work late, so that `--help` does not wait for torch."""

import importlib.metadata
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fxfuse.cli import flags
from fxfuse.cli.files import writable_file, writable_folder
from fxfuse.cli.flags import MODES, Request, check_choice, check_positive, checked_options, listed
from fxfuse.cli.terminal import command
from fxfuse.compat import __version__
from fxfuse.integrations.errors import BadInput
from fxfuse.options import RULES
from fxfuse.passes import PASSES

_FORMATS = ("text", "json")
_GRAPH_FORMATS = {".html": "html", ".htm": "html", ".dot": "dot", ".gv": "dot"}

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
    """Formats examples for `--help`. The `\\b` keeps the help formatter from rewrapping them."""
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
        "graph distilbert/distilgpt2 --output graph.html",
        "kernels ./my-model --target sm_90 --dtype bfloat16",
        "verify model.py:build",
        "bench distilbert/distilgpt2 --batch 8 --length 128",
    )
    + "\n\nExit codes: 0 done, 1 a check failed, 2 bad input, 3 an internal error, 130 interrupted."
)
def fxfuse(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the versions in use.")
    ] = False,
) -> None:
    """Fuses a transformer's projections, attention, MLPs and norms into generated Triton kernels."""


@app.command(
    epilog=_examples(
        "inspect distilbert/distilgpt2",
        "inspect ./config.json --decode --rule attention,cache",
        "inspect ./config.json --ranks 8",
        "inspect model.py:build --min-coverage 0.95 --format json",
    )
)
def inspect(
    model: flags.Model,
    module: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Only the remarks on these modules and their parts. Repeatable.")
    ] = None,
    rule: Annotated[
        list[str] | None, Option("--rule", metavar="RULE", help="Only this rule's remarks. Repeatable.")
    ] = None,
    min_coverage: Annotated[
        float | None, Option(metavar="SHARE", help="Exit with 1 if less than this share, from 0 to 1, is fused.")
    ] = None,
    ranks: Annotated[
        int | None,
        Option(metavar="N", help="Also show the tensor-parallel plan for N ranks, with its memory and its traffic."),
    ] = None,
    output_format: flags.Format = "text",
    batch: flags.Batch = None,
    length: flags.Length = None,
    dtype: flags.Dtype = None,
    attention: flags.Attention = None,
    decode: flags.Decode = False,
    dynamic: flags.Dynamic = False,
    disable: flags.Disable = None,
    precision: flags.Precision = None,
    revision: flags.Revision = None,
    trust_remote_code: flags.Trust = False,
    debug: flags.Debug = False,
) -> None:
    """Show what is fused where, what is not, and why.

    Loads no weights, and needs neither a GPU nor Triton.
    """
    with command(debug=debug) as terminal:
        check_choice("--format", output_format, _FORMATS)
        check_positive("--ranks", ranks)
        for each in (rules := listed(rule)):
            check_choice("--rule", each, (*RULES, "elementwise", "library"))
        if min_coverage is not None and not 0 <= min_coverage <= 1:
            raise BadInput(f"--min-coverage {min_coverage:g} is not valid", "Pass a share from 0 to 1, such as 0.95.")
        request = Request(model, batch, length, dtype, attention, decode, trust_remote_code, revision, dynamic)
        options = checked_options(disable, to_run=False, kernels="triton", precision=precision)
        with terminal.starting():
            from fxfuse.cli.inspect import show_fusions

        as_json = output_format == "json"
        show_fusions(
            terminal,
            request,
            options,
            modules=module or [],
            rules=rules,
            min_coverage=min_coverage,
            ranks=ranks,
            as_json=as_json,
        )


@app.command(
    epilog=_examples(
        "graph distilbert/distilgpt2 --output graph.html",
        "graph ./my-model --output graph.dot",
        "graph model.py:build --after canonicalise",
    )
)
def graph(
    model: flags.Model,
    output: Annotated[str | None, Option("--output", "-o", metavar="FILE", help="[default: stdout]")] = None,
    output_format: Annotated[
        str | None, Option("--format", metavar="html|dot|text", help="[default: by the ending of FILE, else text]")
    ] = None,
    after: Annotated[
        str | None, Option(metavar="PASS", help=f"For DOT and text: {', '.join(PASSES)} (the default).")
    ] = None,
    batch: flags.Batch = None,
    length: flags.Length = None,
    dtype: flags.Dtype = None,
    attention: flags.Attention = None,
    decode: flags.Decode = False,
    dynamic: flags.Dynamic = False,
    disable: flags.Disable = None,
    precision: flags.Precision = None,
    revision: flags.Revision = None,
    trust_remote_code: flags.Trust = False,
    debug: flags.Debug = False,
) -> None:
    """Draw the graph before and after the rewrite, or print it.

    The page is one file that needs no network. Loads no weights, and needs neither a GPU nor Triton.
    """
    with command(debug=debug) as terminal:
        form = output_format or _GRAPH_FORMATS.get(Path(output or "").suffix.lower(), "text")
        check_choice("--format", form, ("html", "dot", "text"))
        check_choice("--after", after, PASSES)
        if form == "html" and after is not None:
            raise BadInput(
                "the page shows the graph both before and after", "Leave out --after, or pass --format text."
            )
        request = Request(model, batch, length, dtype, attention, decode, trust_remote_code, revision, dynamic)
        options = checked_options(disable, to_run=False, kernels="triton", precision=precision)
        file = None if output is None else writable_file(output)
        with terminal.starting():
            from fxfuse.cli.graph import show_graph

        show_graph(terminal, request, options, form, after, file)


@app.command(
    epilog=_examples(
        "kernels distilbert/distilgpt2 --dtype float16",
        "kernels ./my-model --decode --target sm_80 --no-source",
        "kernels ./my-model --output generated/",
    )
)
def kernels(
    model: flags.Model,
    target: Annotated[str, Option(metavar="sm_NN", help="The GPU architecture to compile for.")] = "sm_90",
    source: Annotated[
        bool | None, Option(help="Print each kernel's source above the table.  [default: unless --output is given]")
    ] = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FOLDER", help="Write each kernel as a file that runs by itself.")
    ] = None,
    output_format: flags.Format = "text",
    batch: flags.Batch = None,
    length: flags.Length = None,
    dtype: flags.Dtype = None,
    attention: flags.Attention = None,
    decode: flags.Decode = False,
    dynamic: flags.Dynamic = False,
    disable: flags.Disable = None,
    precision: flags.Precision = None,
    revision: flags.Revision = None,
    trust_remote_code: flags.Trust = False,
    debug: flags.Debug = False,
) -> None:
    """Show each generated kernel, and what it uses of a GPU.

    Compiles for --target and reads registers, spills and shared memory. Loads no weights, and needs no GPU.
    """
    with command(debug=debug) as terminal:
        check_choice("--format", output_format, _FORMATS)
        request = Request(model, batch, length, dtype, attention, decode, trust_remote_code, revision, dynamic)
        options = checked_options(disable, to_run=False, kernels="triton", precision=precision)
        folder = None if output is None else writable_folder(output)
        with terminal.starting():
            from fxfuse.cli.kernels import show_kernels

        with_source = folder is None if source is None else source
        show_kernels(
            terminal, request, options, target, folder, as_json=output_format == "json", with_source=with_source
        )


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
    decode: flags.Decode = False,
    disable: flags.Disable = None,
    revision: flags.Revision = None,
    trust_remote_code: flags.Trust = False,
    debug: flags.Debug = False,
) -> None:
    """Check each rewrite, and then the whole model, against the original.

    Without a GPU the kernels run through Triton's interpreter. Exits with 1 on a mismatch, or if nothing is fused.
    """
    with command(debug=debug) as terminal:
        request = Request(model, batch, length, dtype, attention, decode, trust_remote_code, revision)
        options = checked_options(disable, kernels=kernels, compiler=compiler, strict=True)
        with terminal.starting():
            from fxfuse.cli.verify import check_model

        check_model(terminal, request, options, device)


@app.command(
    epilog=_examples(
        "bench distilbert/distilgpt2 --dtype float16 --batch 8 --length 128",
        "bench ./my-model --decode --batch 1 --mode reduce-overhead",
    )
)
def bench(
    model: flags.Model,
    mode: Annotated[
        list[str] | None,
        Option(
            "--mode",
            metavar="MODE",
            help=f"One of torch.compile's. Repeatable.  [default: {', '.join(MODES[:3])}; on the CPU, the first]",
        ),
    ] = None,
    rounds: Annotated[int, Option(help="Timed calls of each contender.")] = 20,
    kernels: flags.Kernels = "auto",
    compiler: flags.Compiler = "inductor",
    device: flags.Device = None,
    batch: flags.Batch = None,
    length: flags.Length = None,
    dtype: flags.Dtype = None,
    attention: flags.Attention = None,
    decode: flags.Decode = False,
    disable: flags.Disable = None,
    precision: flags.Precision = None,
    revision: flags.Revision = None,
    trust_remote_code: flags.Trust = False,
    debug: flags.Debug = False,
) -> None:
    """Time eager, torch.compile's modes and fxfuse side by side.

    Checks the outputs first. Only timings on a GPU say anything about the kernels.
    """
    with command(debug=debug) as terminal:
        check_positive("--rounds", rounds)
        for each in (modes := listed(mode)):
            check_choice("--mode", each, MODES)
        request = Request(model, batch, length, dtype, attention, decode, trust_remote_code, revision)
        options = checked_options(disable, kernels=kernels, compiler=compiler, precision=precision, strict=True)
        if modes and compiler != "inductor":
            raise BadInput(f"--compiler {compiler} has no modes", "Leave out --mode or --compiler.")
        with terminal.starting():
            from fxfuse.cli.bench import show_timings

        show_timings(terminal, request, options, device, modes, rounds)
