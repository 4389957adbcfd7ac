import numpy as np
import pytest

from fakelowp.graph.model import single_node
from tests.checking.cases import Device, mismatch


class SoftmaxWithoutItsMaximum(Device):
    def compile(self, graph):
        def run(feeds):
            with np.errstate(all="ignore"):
                powers = np.exp(feeds["x"].astype(np.float32))
                return {"y": (powers / powers.sum(-1, keepdims=True)).astype(np.float16)}

        return run


@pytest.mark.parametrize("value", [-256, -1024, -60000, 4096])
def test_a_fault_that_sets_in_at_some_magnitude_is_not_taken_for_a_narrower_format(value):
    """On one element, this device and e4m3fnuz differ only between about 100 and 240."""
    feeds = {"x": np.float16([[value]])}
    report = str(mismatch(single_node("Softmax", feeds), feeds, SoftmaxWithoutItsMaximum(), "exact"))
    assert "Pattern: y is NaN" in report and "matches exactly" not in report
