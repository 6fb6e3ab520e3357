import pytest

from fxfuse.runtime.schedules import launches
from tests.cli.running import factory, fxfuse
from tests.integrations.configs import config_folder

QUICK = ("--compiler", "eager", "--device", "cpu")


def test_a_config_alone_is_verified_on_random_weights_and_says_so(tmp_path):
    with launches() as launched:
        result = fxfuse("verify", config_folder(tmp_path, "gpt2"), "--dtype", "bfloat16", *QUICK)
    assert {launch.spec.skeleton for launch in launched} == {"row", "matmul", "attention"}
    assert f"{len(launched)} generated launches ran in Triton's interpreter" in result.stdout
    assert "Passed" in result.stdout
    assert "random, from a fixed seed" in result.stderr


def test_a_mismatch_names_the_output_and_exits_with_1():
    result = fxfuse("verify", factory("unfaithful"), *QUICK, code=1)
    assert any(line.startswith("output") and line.endswith("MISMATCH") for line in result.stdout.splitlines())
    assert "Passed" not in result.stdout


@pytest.mark.parametrize(
    "arguments", [[factory("nothing_to_fuse")], [factory("block"), "--disable=norm,mlp,projection"]]
)
def test_fusing_nothing_is_not_a_success(arguments):
    result = fxfuse("verify", *arguments, *QUICK, code=1)
    assert "0 generated launches" in result.stdout
    assert "nothing was fused" in result.stderr


def test_the_references_pass_and_say_that_no_kernel_ran():
    with launches() as launched:
        result = fxfuse("verify", factory("block"), "--kernels", "torch", *QUICK)
    assert not launched
    assert "0 generated launches" in result.stdout
