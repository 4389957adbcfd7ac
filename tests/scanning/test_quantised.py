"""A quantised model is measured against itself without the quantisation."""

import ml_dtypes
import numpy as np
import pytest

import fakelowp
from fakelowp.scanning.measures import relative_error
from tests.scanning.cases import causes, model_of, normal, with_constants

PAIR = "q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)"
CODES = [np.int8, np.uint8, ml_dtypes.float8_e4m3fn]


def quantised(body, scale, dtype=np.int8, zero=None, **constants):
    zero = np.array(128 * (dtype == np.uint8) if zero is None else zero).astype(dtype)
    return with_constants(
        model_of(f"{{ {body} }}", outputs="float[N] y"), s=np.float32(scale), z=zero, **constants
    )


def test_a_scale_that_saturates_is_a_finding():
    model = quantised("q = QuantizeLinear<output_dtype = 17>(x, s)  y = DequantizeLinear(q, s)", 2**-6)
    (finding,) = fakelowp.scan(model, [1, 2, 4, 9], "h100").harmful
    assert (finding.node, finding.event, finding.magnitude) == ("q", "overflow", 9)
    assert finding.effect == pytest.approx(2 / 9)
    assert finding.detail == "1 of 4 values saturate: the scale takes 9 to 576, past e4m3's 448"


@pytest.mark.parametrize("profile", ["fp32", "fp16", "h100"])
@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize(
    ("gain", "found"), [(1, []), (40, [("q", "overflow")]), (None, [("q", "underflow")])]
)
def test_the_range_must_fit_the_values(profile, dtype, gain, found):
    x = np.linspace(-4, 4, 64) * (gain or (1e-4 if dtype == CODES[2] else 0.01))
    result = fakelowp.scan(quantised(PAIR, 1 / 25, dtype), x, profile, tolerance=0.07)
    assert causes(result) == found and not result.harmless
    assert ("wastes the range" in str(result)) == (gain is None)


def test_a_slight_saturation_is_not_blamed_for_coarse_steps():
    x = np.append(normal(255) / 4, 8.2)
    result = fakelowp.scan(
        quantised(
            "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = Tanh(d)", 1, ml_dtypes.int4
        ),
        x,
    )
    assert causes(result) == [("q", "rounding")]


WEIGHTS = np.random.default_rng(0).integers(-127, 128, (32, 8)).astype(np.int8)
PRODUCTS = {
    "dynamic": """q, xs, xz = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, xz)  f = Cast<to = 1>(p)
        both = Mul(xs, ws)  y = Mul(f, both)""",
    "pairs": """q = QuantizeLinear(x, s, z)  t = Identity(q)  d = DequantizeLinear(t, s, z)
        v = DequantizeLinear(w, ws)  y = MatMul(d, v)""",
    "operators": """q = QuantizeLinear(x, s, z)  p = QLinearMatMul(q, s, z, w, ws, z, ys, z)
        y = DequantizeLinear(p, ys, z)""",
}


@pytest.mark.parametrize("body", PRODUCTS.values(), ids=PRODUCTS)
def test_the_error_is_that_against_the_float_model(body):
    model, x = quantised(body, 1 / 32, w=WEIGHTS, ws=np.float32(0.01), ys=np.float32(0.1)), normal(32)
    error = relative_error(fakelowp.run(model, x, "emulator:fp32")["y"], x @ (WEIGHTS * np.float32(0.01)))
    result = fakelowp.scan(model, x, "fp32")
    assert 0.001 < error == pytest.approx(result.errors["y"], rel=0.01) and not result.harmful


def test_a_quantised_product_may_saturate():
    model = quantised(PRODUCTS["operators"], 1 / 32, w=WEIGHTS, ws=np.float32(0.01), ys=np.float32(0.01))
    assert causes(fakelowp.scan(model, normal(32), "fp32")) == [("p", "overflow")]


def test_integer_sums_may_overflow_where_they_become_floats():
    model = quantised(PRODUCTS["dynamic"], 1, w=np.abs(WEIGHTS), ws=np.float32(0.01))
    x = np.abs(normal(32))
    assert causes(fakelowp.scan(model, x, "h100")) == [("f", "overflow")]
    assert not fakelowp.scan(fakelowp.fix(model, x, "h100").model, x, "h100").harmful


def test_a_range_may_stand_for_a_relu_after_a_sum():
    after_a_sum, x = "a = Add(x, x)  " + PAIR.replace("(x", "(a"), [-3, 1, 2, 4]
    for scale in (8 / 255, 6 / 255):
        result = fakelowp.scan(quantised(after_a_sum, scale, zero=-128), x)
        assert not result.findings and "fused Relu" in str(result)
    assert causes(fakelowp.scan(quantised(after_a_sum, 5 / 255, zero=-128), x)) == [("q", "overflow")]
    assert causes(fakelowp.scan(quantised(PAIR, 8 / 255, zero=-128), x)) == [("q", "overflow")]


def test_a_product_that_quantises_its_own_input():
    body = "y = com.microsoft.DynamicQuantizeMatMul(x, w, s)"
    model = quantised(body, 0.01, w=np.int8([[0, 0], [50, 100], [100, -70]]))
    model.opset_import.add(domain="com.microsoft", version=1)
    (finding,) = fakelowp.scan(model, [1000, 1, 1.5], "fp32").harmful
    assert (finding.event, finding.step, finding.effect) == ("rounding", "operands", pytest.approx(1, 1e-3))
