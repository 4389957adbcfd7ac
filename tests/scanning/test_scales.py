"""Large values hide no ruined small ones, and values near zero raise no alarm."""

import numpy as np
import pytest

import fakelowp
from tests.scanning.cases import causes, model_of, normal, rms_norm

LOUD = [300, 280, 100, 200]
LOWEST = float(np.finfo(np.float32).min)


def scan(body, profile="fp16", **feeds):
    feeds = {name: np.asarray(x, bool if name == "keep" else np.float32) for name, x in feeds.items()}
    inputs = ", ".join(
        f"{'bool' if name == 'keep' else 'float'}{[*x.shape]} {name}" for name, x in feeds.items()
    )
    return fakelowp.scan(model_of(f"{{ {body} }}", inputs), feeds, profile)


@pytest.mark.parametrize(
    ("joining", "other"),
    [
        ("y = Concat<axis = 0>(other, n)", [12, 40, 600, 640]),
        ("y = Concat<axis = 0>(other, n)", np.linspace(0, 640, 4000)),
        ("top = ReduceMax(n)  y = Concat<axis = 0>(other, top)", [12, 40, 600, 640]),
        ("c = Concat<axis = 0>(n, other)  y = Neg(c)", [100, 200]),
        ("k = Constant<value_float = 1e-4>()  s = Mul(n, k)  y = Concat<axis = 0>(other, s)", [1, 2]),
        ("y = Add(n, other)", [0, 0, 0, -1e4]),
        ("y = Add(n, other)", [[0] * 4, [6e4] * 4]),
    ],
)
def test_large_values_do_not_hide_ruined_small_ones(joining, other):
    body = rms_norm("x", "n") + joining
    assert causes(scan(body, x=LOUD, other=other)) == [("n_square", "overflow")]
    assert not scan(body, x=[3, 2.8, 1, 2], other=other).harmful


@pytest.mark.parametrize("fill", [-1e4, -6e4, -np.inf, LOWEST])
@pytest.mark.parametrize(
    "masking", ["y = Where(keep, n, fill)", "m = Where(keep, zero, fill)  y = Add(n, m)"]
)
def test_a_mask_changes_no_verdict(fill, masking):
    constants = f"fill = Constant<value_float = {fill}>()  zero = Constant<value_float = 0.0>() "
    body, x, keep = constants + rms_norm("x", "n") + masking, normal(8, 64), np.tri(8, 64, 20)
    assert causes(scan(body, x=300 * x, keep=keep)) == [("n_square", "overflow")]
    assert not scan(body, x=x, keep=keep).harmful


def test_a_mask_that_overflows_and_the_logits_beside_it_are_two_causes():
    body = "fill = Constant<value_float = -1e9>() " + rms_norm("x", "n") + "y = Where(keep, n, fill)"
    result = scan(body, x=LOUD, keep=[1, 1, 1, 0])
    assert sorted(causes(result)) == [("n_square", "overflow"), ("y", "overflow")]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("gains", [[1] + [1000] * 199, 4.0 ** np.arange(6)], ids=["one", "graded"])
def test_one_small_row_or_column_is_judged_alone(axis, gains):
    x, gains = normal(len(gains), 32), np.float32(gains)[:, None]
    body = rms_norm("x", "n") + "s = Mul(n, gains)  y = " + ("Transpose(s)" if axis else "Identity(s)")
    assert not scan(body, x=x, gains=gains).harmful
    x[0] *= 300
    assert causes(scan(body, x=x, gains=gains)) == [("n_square", "overflow")]


def test_a_small_region_is_judged_alone():
    x, gains = normal(32, 32), np.full((32, 32), 1000.0)
    x[:8, :8], gains[:8, :8] = 300 + 10 * x[:8, :8], 1
    body = "s = Mul(x, x)  r = Reciprocal(s)  q = Sqrt(r)  n = Mul(x, q)  y = Mul(n, gains)"
    x[np.abs(x) < 0.1] = 1
    assert causes(scan(body, x=x, gains=gains)) == [("s", "overflow")]


def test_a_stall_beside_large_sums_is_named():
    x = np.zeros((8, 3000))
    x[:4, 0], x[4:] = 2000, 2.0**-12 * 1.25
    body = "last = Constant<value_ints = [1]>()  y = ReduceSum(x, last)"
    assert causes(scan(body, x=x)) == [("y", "stall")]


@pytest.mark.parametrize("profile", ["fp16", "fp16-acc32", "bf16"])
@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, w)",
        "p = MatMul(x, w)  y = Relu(p)",
        "p = MatMul(x, w)  y = Mul(p, p)",
        "p = MatMul(x, w)  y = LeakyRelu(p)",
        "k = Constant<value_float = 4.0>()  p = Mul(x, k)  y = Gelu(p)",
        "k = Constant<value_float = 8.0>()  p = Mul(x, k)  y = Sigmoid(p)",
        "k = Constant<value_float = 16.0>()  p = Mul(w, k)  q = Round(w)  r = Mul(q, k)  y = Softmax(r)",
        "k = Constant<value_float = 1e-9>()  p = Mul(x, k)  y = Concat<axis = 0>(x, p)",
    ],
)
def test_values_near_zero_raise_no_alarm(body, profile):
    assert not scan(body, profile, x=normal(256, 16), w=np.round(normal(16, 64) * 8) / 8).harmful


@pytest.mark.parametrize("ending", ["y = Identity(zero)", "y = Concat<axis = 1>(x, zero)"])
def test_what_fp32_leaves_of_a_sum_that_cancels_counts_as_zero(ending):
    body = "i = Constant<value_ints = [1]>()  m = ReduceMean(x, i)  c = Sub(x, m)  zero = ReduceMean(c, i) "
    assert not scan(body + ending, x=normal(4, 16)).harmful


def test_a_small_output_of_its_own_is_no_noise():
    assert causes(scan("y = Mul(x, x)", x=[1e-5, 2e-5])) == [("y", "underflow")]


def test_an_infinity_of_fp32_that_becomes_nan_is_harm():
    result = scan(
        "k = Constant<value_float = 1e-9>()  s = Mul(x, k)  m = Mul(s, big)  y = Concat<axis = 0>(x, m)",
        x=[1],
        big=[np.inf],
    )
    assert causes(result) == [("s", "underflow")]
