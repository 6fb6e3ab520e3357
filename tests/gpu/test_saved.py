"""A saved graph that moves between the CPU and a GPU."""

import pytest
from torch.export.passes import move_to_device_pass

import fxfuse
from tests.saved import cases
from tests.support import assert_same, observe

pytestmark = [pytest.mark.gpu, pytest.mark.sweep]


@pytest.mark.parametrize(("saved_on", "loaded_on"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_auto_runs_generated_kernels_only_on_the_gpu(saved_on, loaded_on):
    module, inputs = cases.CASES["layer"]()
    expected, examples = observe(module, *inputs).output, [each.to(saved_on) for each in inputs]
    fused = fxfuse.rewrite(cases.exported(module.to(saved_on), examples).module(), examples, tune=False, strict=True)
    program = move_to_device_pass(cases.through_archive(cases.exported(fused, examples)), loaded_on)
    for loaded in (cases.through_pickle(fused, map_location=loaded_on), program.module()):
        ran = observe(loaded, *(each.to(loaded_on) for each in inputs))
        assert_same(ran.output.cpu(), expected)
        assert ran.kernels["attention"] == (loaded_on == "cuda")
