import json

import pytest

import fxfuse
from tests.cli.running import factory, python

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
    [(["--help"], "Examples:"), (["kernels", "--help"], "Examples:"), (["--version"], f"fxfuse {fxfuse.__version__}")],
)
def test_help_and_version_do_not_import_torch(arguments, expected):
    done = python("-X", "importtime", "-m", "fxfuse.cli", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert expected in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "triton"}


def test_without_triton_inspect_works_and_the_others_say_what_is_missing():
    done = python("-c", WITHOUT_TRITON, factory("block"))
    assert [remark["kind"] for remark in json.loads(done.stdout)["remarks"]] == ["fused"] * 3
    errors = [line for line in done.stderr.splitlines() if line.startswith("error")]
    assert len(errors) == done.stderr.count("exit 2") == 2
    assert all("Triton" in line and "not installed" in line for line in errors)
