import json
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from fxfuse.cli.main import app

FACTORIES = Path(__file__).with_name("factories.py")
QUICK = ("--compiler", "eager", "--device", "cpu")


def factory(name):
    return f"{FACTORIES}:{name}"


def fxfuse(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def as_json(*arguments):
    document = json.loads(fxfuse(*arguments, "--format", "json").stdout)
    assert document["version"] == 1
    return document


def line_of(file, text):
    """As `file:line`."""
    (number,) = (n for n, line in enumerate(file.read_text().splitlines(), 1) if text in line)
    return f"{file}:{number}"


def python(*arguments):
    """For what depends on the imports of a fresh process."""
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=FACTORIES.parents[2])
