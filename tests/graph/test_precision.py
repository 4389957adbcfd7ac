import numpy as np
import pytest

import fakelowp
from tests.frontends.onnx_builders import parse

ONES = np.ones(3000, np.float32)


def sum_of_doubled(body):
    return parse(f"(float[N] x) => (float[1] y) <double two = {{2}}> {{ {body}  y = ReduceSum(doubled) }}")


@pytest.mark.parametrize(
    "factor",
    [
        "factor = Cast<to = 1>(two)",
        "factor = CastLike(two, x)",
        "four = Mul(two, two)  root = Sqrt(four)  factor = Cast<to = 1>(root)",
    ],
)
def test_a_float64_constant_does_not_keep_a_float32_model_from_the_profile(factor):
    model = sum_of_doubled(f"{factor}  doubled = Mul(x, factor)")
    assert fakelowp.run(model, ONES, "emulator:fp16")["y"] == 4096
    assert fakelowp.check(model, ONES, "emulator:fp16").ok
    assert fakelowp.scan(model, ONES).findings[0].event == "stall"
    mended = fakelowp.fix(model, ONES)
    assert mended.nodes == ["y"]
    assert fakelowp.run(mended.model, ONES, "emulator:fp16")["y"] == 6000


def test_a_model_that_computes_on_its_inputs_in_float64_is_mixed():
    model = sum_of_doubled(
        "wide = Cast<to = 11>(x)  product = Mul(wide, two)  doubled = Cast<to = 1>(product)"
    )
    with pytest.warns(UserWarning, match="nothing is narrow"):
        assert fakelowp.run(model, ONES, "emulator:fp16")["y"] == 6000
    with pytest.warns(UserWarning, match="nothing is narrow"):
        assert fakelowp.check(model, ONES, "emulator:fp16").ok
