import pytest
import torch

from tests.released import write_pickles as released
from tests.released.test_released import opened, saved_again
from tests.support import assert_same, observe


def sharded_pickles(mesh):
    models, inputs = opened(f"rank{mesh.get_local_rank()}"), released.inputs()
    with torch.no_grad():
        expected = released.build()(*inputs)
    for model in (models["sharded"], saved_again(models["sharded"]), saved_again(released.sharded(mesh))):
        ran = observe(model, *inputs)
        assert_same(ran.output, expected)
        assert (ran.kernels["attention"], model.layer.q.weight.shape) == (1, (8, 16))
        model.load_state_dict(released.build().state_dict())  # of whole tensors, which a hook cuts
    for model in (models["unloaded"], saved_again(models["unloaded"])):
        with pytest.raises(RuntimeError, match="still on the meta device"):
            model(*inputs)


@pytest.mark.oldest
def test_an_old_pickle_of_a_sharded_model_runs_fused(on_two_ranks):
    on_two_ranks(2, sharded_pickles)
