import pytest
import torch

from fxfuse.runtime.cuda_graphs import plan


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("function", "folds", "reason"),
    [
        (lambda x, cpu: x * 2, False, ""),
        (lambda x, cpu: x * cpu, True, "inputs are on cpu and meta"),
        (lambda x, cpu: x * torch.full((), 2.0), False, ""),
        (lambda x, cpu: x * torch.full((), 2.0).to(x.device), True, ""),
        (lambda x, cpu: x * torch.full((), 2.0).to(x.device), False, "copies a constant"),
        (lambda x, cpu: x * torch.ones(8).to(x.device), True, "is not on meta"),
    ],
)
def test_of_cpu_tensors_only_unused_inputs_and_constant_scalars_pass(function, folds, reason):
    """The meta device stands for a GPU."""
    trace = torch.fx.experimental.proxy_tensor.make_fx(
        lambda x, cpu: function(x, cpu).sin().cos().tan().exp(), tracing_mode="fake", pre_dispatch=True
    )
    outcome = plan.plan(trace(torch.empty(8, device="meta"), torch.tensor(1.0)).graph, folds_constants=folds)
    assert reason in outcome if reason else isinstance(outcome, plan.Plan)
