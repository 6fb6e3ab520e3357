import io
import json
import time

import pytest
import typer

import fxfuse
from fxfuse.cli.main import app
from fxfuse.cli.terminal import Terminal
from tests.cli import running
from tests.cli.running import FACTORIES, factory, python

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
from fxfuse.cli.main import app
model = sys.argv[1]
for arguments in (["inspect", model, "--format", "json"], ["kernels", model], ["verify", model]):
    print("exit", app(arguments, standalone_mode=False), file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["--help"], "Examples:"), (["graph", "--help"], "Examples:"), (["--version"], f"fxfuse {fxfuse.__version__}")],
)
def test_help_and_version_do_not_import_torch(arguments, expected):
    done = python("-X", "importtime", "-m", "fxfuse.cli", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert expected in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "triton"}


@pytest.mark.sweep
def test_without_triton_inspect_works_and_the_others_say_what_is_missing():
    done = python("-c", WITHOUT_TRITON, factory("block"))
    assert [remark["kind"] for remark in json.loads(done.stdout)["remarks"]] == ["fused"] * 3
    errors = [line for line in done.stderr.splitlines() if line.startswith("error")]
    assert len(errors) == done.stderr.count("exit 2") == 2
    assert all("Triton" in line and "not installed" in line for line in errors)


def test_every_command_and_flag_is_documented():
    page = (FACTORIES.parents[2] / "docs/guide/cli.md").read_text()
    for name, command in typer.main.get_command(app).commands.items():
        assert f"## {name}" in page
        assert f"fxfuse {name} " in command.epilog
        assert [each.opts for each in command.params if each.opts[0].startswith("-") and each.opts[0] not in page] == []


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("stream", "is_coloured"), [(Screen, True), (io.StringIO, False)])
def test_only_a_terminal_gets_colour(monkeypatch, stream, is_coloured):
    for name in ("NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stdout", out := stream())
    Terminal().result(fxfuse.Report([fxfuse.Remark("fused", "norm", "ln", "", "LayerNorm")], 1))
    Terminal().source("import triton")
    assert ("\x1b[32mfused" in out.getvalue(), "import triton" not in out.getvalue()) == (is_coloured, is_coloured)


def test_in_a_log_only_long_work_gets_a_line_and_on_stderr(monkeypatch, capsys):
    terminal = Terminal()
    with terminal.progress("Quick"):
        pass
    monkeypatch.setattr("fxfuse.cli.terminal.QUIET_SECONDS", 0)
    with terminal.progress("Slow"):
        time.sleep(0.5)
    assert tuple(capsys.readouterr()) == ("", "Slow ...\n")


def test_debug_prints_the_log_on_stderr():
    assert "module='down'" in running.fxfuse("inspect", factory("block"), "--debug").stderr


def test_an_internal_error_has_its_own_exit_code(monkeypatch):
    monkeypatch.setattr("fxfuse.cli.inspect.by_layer", None)
    assert "--debug prints the traceback" in running.fxfuse("inspect", factory("block"), code=3).stderr
