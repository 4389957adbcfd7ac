"""Steps and sums against rational arithmetic."""

import math
import operator
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest

from fakelowp.profiles import Rounding, load_profile, parse_format
from fakelowp.reference import matmul, round_to
from tests.bits import assert_same_bits
from tests.reference.running import run

MODES = ["nearest_even", "nearest_away", "toward_zero", "up", "down"]


def rounded(x, format, mode):
    """A fraction in a format with no upper limit."""
    if not x:
        return x
    exponent = abs(x.numerator).bit_length() - x.denominator.bit_length()
    exponent -= abs(x) < Fraction(2) ** exponent
    spacing = Fraction(2) ** (max(exponent, format.min_exponent) - format.mantissa_bits)
    to_integer = {
        "nearest_even": round,
        "nearest_away": lambda v: math.trunc(v + Fraction(1 if v > 0 else -1, 2)),
        "toward_zero": math.trunc,
        "up": math.ceil,
        "down": math.floor,
    }
    return to_integer[mode](x / spacing) * spacing


def values(rng, shape, format, binades):
    """Short mantissas make ties common, and a wide range makes float64 sums inexact."""
    mantissas = np.where(rng.random(shape) < 0.5, rng.integers(8, 32, shape) / 16, 1 + rng.random(shape))
    x = rng.choice([-1, 1], shape) * mantissas * 2.0 ** rng.integers(-binades, binades // 2, shape)
    return round_to(x, Rounding(format))


def fractions(x):
    return [Fraction(float(each)) for each in x]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("name", "binades"), [("fp16", 6), ("bf16", 60), ("fp32", 60)])
@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div"])
def test_a_narrow_step_is_rounded_once(op, name, binades, mode):
    format, exact = parse_format(name), getattr(operator, op.lower().replace("div", "truediv"))
    a, b = values(np.random.default_rng(0), (2, 200), format, binades)
    got = run(f"reference:fp16,format={name},rounding={mode}", op, a, b)
    assert fractions(got) == [rounded(each, format, mode) for each in map(exact, fractions(a), fractions(b))]


def folded(lanes, how, add):
    if how == "sequential" or len(lanes) == 1:
        return reduce(add, lanes)
    half = -(-len(lanes) // 2)
    groups = [
        lanes[i : i + 2] if how == "neighbours" else lanes[i // 2 :: half] for i in range(0, len(lanes), 2)
    ]
    return folded([reduce(add, group) for group in groups], how, add)


def expected_sum(terms, start, arithmetic):
    def add(a, b):
        return rounded(a + b, arithmetic.for_sums.format, arithmetic.for_sums.mode)

    if not arithmetic.fma:
        terms = [rounded(term, arithmetic.format, arithmetic.rounding) for term in terms]
    pairwise = arithmetic.order == "pairwise"
    if not arithmetic.block and arithmetic.split == arithmetic.lanes == 1 and not pairwise:
        return reduce(add, terms, start)
    size = arithmetic.block or math.ceil(len(terms) / arithmetic.split)
    for first in range(0, len(terms), size):
        block = terms[first : first + size]
        count = len(block) if pairwise else arithmetic.lanes
        lanes = [reduce(add, block[lane::count], 0) for lane in range(count)]
        start = add(start, folded(lanes, "neighbours" if pairwise else arithmetic.lane_fold, add))
    return start


@pytest.mark.parametrize("seed", range(120))
def test_sums_follow_their_knobs(seed):
    rng = np.random.default_rng(seed)
    name, accumulator, binades = [
        ("fp16", "fp16", 6),
        ("fp16", "fp32", 10),
        ("bf16", "bf16", 40),
        ("fp32", "fp32", 40),
    ][seed % 4]
    choices = {
        "rounding": MODES,
        "accumulator_rounding": ["nearest_even", *MODES],
        "fma": ["true", "false"],
        "block": [0, 0, 1, 5, 16],
        "split": [1, 1, 3],
        "lanes": [1, 1, 2, 5, 8],
        "lane_fold": ["neighbours", "halves", "sequential"],
        "order": ["sequential", "sequential", "pairwise"],
    }
    knobs = {knob: rng.choice(options) for knob, options in choices.items()}
    profile = load_profile("fp16").with_knobs(format=name, accumulator=accumulator, **knobs)
    arithmetic, length = profile.arithmetic("MatMul"), rng.integers(1, 40)
    a, b, c = (values(rng, shape, arithmetic.format, binades) for shape in ((4, length), length, 4))
    products = [list(map(operator.mul, fractions(row), fractions(b))) for row in a]
    expected = [expected_sum(*pair, arithmetic) for pair in zip(products, fractions(c), strict=True)]
    assert fractions(matmul(a, b, c, arithmetic)) == expected, profile.name


def test_a_tiny_accumulator_breaks_the_tie_of_a_fused_product():
    arithmetic = load_profile("bf16,accumulator=bf16").arithmetic("MatMul")
    a = np.float32([1 + 2**-4])  # its square lies halfway between two bf16 values
    assert matmul(a, a, np.float32(0), arithmetic) == 1.125
    assert matmul(a, a, np.float32(2**-100), arithmetic) == 1.125 + 2**-7


def test_an_exact_zero_is_negative_only_when_rounding_down():
    for mode in MODES:
        zero = -0.0 if mode == "down" else 0.0
        got = run(f"reference:fp16,rounding={mode}", "Add", [1, 0, -0.0], [-1, 0, -0.0])
        assert_same_bits(got, np.float32([zero, 0, -0.0]))


def test_a_long_integer_is_rounded_once():
    assert round_to(np.int64(2**60 + 2**36 + 1), Rounding(parse_format("fp32"))) == 2.0**60 + 2.0**37


@pytest.mark.parametrize(
    ("name", "knobs", "expected"),
    [
        ("fp16", {}, [np.inf, -np.inf, np.inf]),
        ("fp16", {"overflow": "saturate"}, [65504, -65504, 65504]),
        ("fp16", {"mode": "toward_zero"}, [65504, -65504, np.inf]),
        ("fp16", {"mode": "up"}, [np.inf, -65504, np.inf]),
        ("e4m3", {}, [np.nan] * 3),
        ("e2m1", {}, [6, -6, 6]),
    ],
)
def test_overflow(name, knobs, expected):
    got = round_to([1e6, -1e6, np.inf, np.nan], Rounding(parse_format(name), **knobs))
    assert_same_bits(got, np.float32([*expected, np.nan]))


def test_the_three_ways_to_flush():
    def flushed(subnormals):
        return round_to(
            [-(2.0**-15), -0.0, np.nan, 2.0**-14 - 2.0**-26],
            Rounding(parse_format("fp16"), subnormals=subnormals),
        )

    assert_same_bits(flushed("flush"), np.float32([-0.0, -0.0, np.nan, 2**-14]))
    assert_same_bits(flushed("flush_unsigned"), np.float32([0, 0, np.nan, 2**-14]))
    assert_same_bits(flushed("flush_unsigned_and_nan"), np.float32([0, 0, 0, 2**-14]))
