import pytest

from fxfuse import Remark
from fxfuse.inspection.coverage import coverage, selected

REMARKS = [Remark("declined", "untraced", "tower.0", "", ""), Remark("fused", "mlp", "tower.1.mlp", "", "")]


@pytest.mark.parametrize("module", ["tower", "tower.0.mlp", "tower.*.mlp", "*.mlp"])
def test_coverage_is_unknown_if_an_untraced_module_may_hold_what_was_asked_for(module):
    assert coverage(selected(REMARKS, [module, "tower.1"], ["mlp"])) is None


@pytest.mark.parametrize("module", ["tower.1", "tower.1.*", "tower.01.mlp"])
def test_an_untraced_module_elsewhere_does_not_count(module):
    assert coverage(selected(REMARKS, [module, "tower.1"], [])) == 1
