import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fakelowp
from fakelowp.comparison import Comparison, parse_criterion
from fakelowp.comparison.tensor import Source
from fakelowp.comparison.ulps import nearest
from fakelowp.profiles.formats import FP16, format_of

CRITERIA = ("exact", "ulp:1000000", "allclose:1e9,1e9")


def half(*values):
    return np.array(values, np.float16)


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize(
    ("got", "want"),
    [(np.nan, 1), (1, np.nan), (np.inf, 65504), (65504, np.inf), (np.inf, -np.inf), (np.nan, np.inf)],
)
def test_a_nan_or_an_infinity_never_slips_through(got, want, criterion):
    result = fakelowp.compare(half(got), half(want), criterion)
    assert not result.ok
    assert result.max_ulp == result.max_abs == result.max_rel == math.inf


@pytest.mark.parametrize("criterion", ["exact", "ulp:0", "allclose:0,0"])
def test_any_nan_equals_any_nan(criterion):
    first, second = (np.array([bits, 0x7C00], np.uint16).view(np.float16) for bits in (0x7E00, 0xFC01))
    result = fakelowp.compare(first, second, criterion)
    assert result.ok
    assert (result.max_ulp, result.max_abs, result.max_rel) == (0, 0, 0)


@pytest.mark.parametrize("criterion", ["exact", "ulp:4", "allclose:1e-2,1e-2"])
def test_correlation_does_not_hide_a_wrong_function(criterion):
    result = fakelowp.compare(half(3, 5, 7, 9), half(1, 2, 3, 4), criterion)
    assert not result
    assert (result.mismatches, result.max_abs, result.max_rel) == (4, 5, 2)


def test_only_exact_sees_the_sign_of_zero():
    assert not fakelowp.compare(half(-0.0), half(0.0)).ok
    assert fakelowp.compare(half(-0.0), half(0.0), "ulp:0").ok


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, ml_dtypes.float8_e5m2]
)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_ulps_are_the_distance_between_bit_patterns(dtype, data):
    unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}")
    top = int(np.array(ml_dtypes.finfo(dtype).max, dtype).view(unsigned))
    first = data.draw(st.integers(-top, top))
    second = min(max(first + data.draw(st.integers(-5000, 5000)), -top), top)
    values = [
        np.array([abs(code)], unsigned).view(dtype) * dtype(math.copysign(1, code))
        for code in (first, second)
    ]
    distance = abs(first - second)
    assert fakelowp.compare(*values).max_ulp == distance
    assert fakelowp.compare(*values, f"ulp:{distance}").ok
    assert not distance or not fakelowp.compare(*values, f"ulp:{distance - 1}").ok


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz]
)
def test_nearest_agrees_with_the_dtypes_own_rounding(dtype):
    values = (np.arange(2**18, dtype=np.uint32) << 14).view(np.float32)[::3]
    with np.errstate(all="ignore"):
        rounded = nearest(values.astype(np.float64), format_of(np.dtype(dtype)))
        assert fakelowp.compare(rounded, values.astype(dtype).astype(np.float64)).ok


def test_half_results_in_a_float32_array_count_in_half_ulps():
    got, want = np.float32([1 + 2**-10]), np.float32([1])
    assert fakelowp.compare(got, want).max_ulp == 2**13
    result = fakelowp.compare(got, want, format="half")
    assert result.max_ulp == 1
    assert "1 fp16 ULP" in str(result)
    assert "0x3c01" in str(result)


def test_a_format_that_the_values_do_not_have_is_not_used():
    result = fakelowp.compare(np.float32([1 + 2**-22]), np.float32([1 + 2**-23]), format="fp16")
    assert "1 fp32 ULP" in str(result)


def test_part_of_a_step_counts_as_one():
    assert fakelowp.compare(np.float32([1 + 2**-20]), np.float32([1]), format="fp16").max_ulp == 1


@pytest.mark.parametrize(
    ("got", "want", "criterion", "ok"),
    [
        (1, 1 + 2**-12, "exact", True),
        (1 + 2**-10, 1 + 2**-12, "exact", False),
        (1 + 2**-10, 1 + 2**-12, "ulp:1", True),
        (1 + 2**-10, 1 + 2**-11 + 2**-30, "exact", True),
        (1, 1 + 2**-12, "allclose:1e-5,0", False),
        (np.inf, 70000, "exact", True),
        (np.inf, 70000, "allclose:0,0", True),
        (np.inf, 65000, "ulp:100", False),
    ],
)
def test_against_float64_the_right_answer_is_the_correctly_rounded_one(got, want, criterion, ok):
    sources = Source(), Source(may_be_wider=True)
    result = Comparison.of({"y": half(got)}, {"y": np.float64([want])}, parse_criterion(criterion), sources)
    assert result.ok == ok
    assert result.tensors["y"].format == FP16


def test_relative_error_never_divides_by_zero():
    with np.errstate(all="raise"):
        result = fakelowp.compare(half(0, 0.5, 0), half(0, 0, 2))
        assert (result.max_abs, result.max_rel) == (2, 1)


def test_allclose_is_relative_to_the_expected_value():
    assert fakelowp.compare(half(1), half(2), "allclose:0.5,0").ok
    assert not fakelowp.compare(half(2), half(1), "allclose:0.5,0").ok


def test_large_integers_are_not_blurred():
    result = fakelowp.compare(np.int64([2**62 + 1, -(2**63)]), np.int64([2**62, -(2**63)]))
    assert (result.ok, result.max_ulp, result.mismatches) == (False, 1, 1)
    assert fakelowp.compare(np.uint8([0]), np.uint8([255])).max_abs == 255
    assert fakelowp.compare(np.int8([-128]), np.int8([127])).max_abs == 255
    assert "1 of 2" in str(fakelowp.compare([True, False], [True, True]))


@pytest.mark.parametrize("criterion", CRITERIA)
def test_shapes_and_dtypes_must_agree(criterion):
    assert "shape is [1, 2], expected [2]" in str(fakelowp.compare(np.ones((1, 2)), np.ones(2), criterion))
    assert not fakelowp.compare(np.ones((0, 2)), np.ones((0, 3)), criterion).ok
    result = fakelowp.compare(half(1), np.float32([1]), criterion)
    assert not result.ok
    assert "dtype is float16, expected float32" in str(result)


def test_layout_and_byte_order_do_not_matter():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert fakelowp.compare(np.asfortranarray(values).astype(">f4"), values).ok
    assert fakelowp.compare(np.ones((0, 3)), np.ones((0, 3))).max_ulp == 0
    assert "1 of 1" in str(fakelowp.compare(np.float32(1), np.float32(2)))


def test_dicts_are_compared_by_name():
    result = fakelowp.compare(
        {"a": half(1), "b": half(2), "c": half(0)}, {"b": half(3), "a": half(1), "d": half(0)}
    )
    report = str(result)
    assert "b: 1 of 1" in report
    assert "c: it was not expected" in report
    assert "d: it is missing" in report
    assert "a:" not in report


def test_the_report_has_every_figure():
    want = np.ones((3, 4), np.float16)
    got = want.copy()
    got[0, 1], got[2, 3], got[2, 0] = 1 + 2**-10, 1.5, np.nan
    report = " ".join(str(fakelowp.compare(got, want)).split())
    for part in (
        "3 of 12 elements differ (25.00%)",
        "512 fp16 ULP, 0.5 absolute, 0.5 relative",
        "[2, 0] nan 0x7e00 1 0x3c00 inf [2, 3] 1.5 0x3e00 1 0x3c00 512 [0, 1] 1.00097656 0x3c01 1 0x3c00 1",
        "row-wise maxima (2 of 3 rows fail)",
        "[0, :] 1 1 0.0009766 0.0009766",
        "ULP histogram: 0: 9, 1: 1, >256: 1, NaN or inf: 1",
        "NaN: 1 actual, 0 expected; infinity: 0 actual, 0 expected",
    ):
        assert part in report


@pytest.mark.parametrize(
    ("criterion", "message"),
    [
        ("exakt", "did you mean 'exact'"),
        ("ulp", "whole number"),
        ("ulp:-1", "whole number"),
        ("allclose:1e-3", "relative and an absolute"),
        ("allclose:nan,0", "finite"),
        ("exact:1", "no argument"),
        ("bound", "needs the graph"),
        ("bound:fp61", "unknown profile"),
        (2, "text such as"),
    ],
)
def test_a_bad_criterion_is_named(criterion, message):
    with pytest.raises(fakelowp.Error, match=message):
        fakelowp.compare(half(1), half(1), criterion)


@pytest.mark.parametrize(
    ("got", "want"), [({"y": [1]}, [1]), ({}, {}), (["a"], ["a"]), ([1j], [1j]), (None, None)]
)
def test_what_cannot_be_compared_is_an_error(got, want):
    with pytest.raises(fakelowp.Error):
        fakelowp.compare(got, want)


def test_a_pass_says_when_it_compared_only_nans():
    nothing, some = np.full(3, np.nan), np.array([np.nan, 1])
    assert "NaN throughout" in str(fakelowp.compare(nothing, nothing))
    assert "NaN" not in str(fakelowp.compare(some, some))
