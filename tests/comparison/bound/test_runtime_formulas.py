"""Formulas of real runtimes that the bound must allow."""

import numpy as np
import pytest

from fakelowp.checking import examine
from fakelowp.strategies import case_at


@pytest.mark.parametrize(
    ("operator", "seed", "index"),
    [
        pytest.param("ChannelScaleShift", 11, 10, id="a scale folded into a Conv of one pixel"),
        pytest.param("AffineGrid", 11, 0, id="a grid counted in rounded steps"),
        pytest.param("RoiAlign", 0, 8, id="NaN under a weight of zero"),
        pytest.param("GRU", 11, 7, id="a sigmoid that is accurate only in absolute terms"),
    ],
)
def test_onnx_runtime_is_not_blamed(operator, seed, index):
    case = case_at(operator, seed, index, dtype=np.float16)
    finding = examine(case.graph, case.feeds, "onnxruntime", "exact")
    assert finding.comparison is not None and not finding.failed
