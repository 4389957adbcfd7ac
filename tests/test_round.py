import gfloat
import gfloat.formats as known
import ml_dtypes
import numpy as np
import pytest

import fakelowp
from fakelowp.profiles import Rounding, parse_format
from fakelowp.profiles.arithmetic import OVERFLOWS, SUBNORMALS
from fakelowp.profiles.formats import MX_FORMATS
from fakelowp.reference import round_to
from tests.bits import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}
GFLOAT = {
    "fp16": known.format_info_binary16,
    "bf16": known.format_info_bfloat16,
    "e4m3": known.format_info_ocp_e4m3,
    "e5m2": known.format_info_ocp_e5m2,
    "e3m2": known.format_info_ocp_e3m2,
    "e2m3": known.format_info_ocp_e2m3,
    "e2m1": known.format_info_ocp_e2m1,
}
WITH_DTYPES = [*GFLOAT, "e4m3fnuz", "e5m2fnuz"]


def boundaries(name, dtype):
    """Every code point, every midpoint (one past the largest too), and the neighbours of both."""
    format = parse_format(name)
    exponents = np.arange(format.min_exponent, format.max_exponent + 2)[:, None]
    halves = np.arange(2 ** (format.mantissa_bits + 2))
    points = np.unique(np.ldexp(halves.astype(np.float64), exponents - format.mantissa_bits - 1)).astype(
        dtype
    )
    extremes = np.array([np.inf, np.finfo(dtype).max, np.finfo(dtype).smallest_subnormal], dtype)
    near = np.concatenate(
        [points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf)), extremes]
    )
    return np.concatenate([near, -near])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", GFLOAT)
def test_agrees_with_gfloat(name, mode, dtype):
    x = boundaries(name, dtype)
    for overflow in OVERFLOWS:
        saturates = overflow == "saturate" or parse_format(name).specials == "finite"
        expected = gfloat.round_ndarray(GFLOAT[name], x.astype(np.float64), MODES[mode], sat=saturates)
        assert_same_bits(
            fakelowp.round(x, name, rounding=mode, overflow=overflow), np.float32(expected), overflow
        )


def described_to_gfloat(exponent_bits, mantissa_bits, specials):
    bits = 1 + exponent_bits + mantissa_bits
    return gfloat.FormatInfo(
        specials,
        bits,
        mantissa_bits + 1,
        bias=2 ** (exponent_bits - 1) - (specials != "fnuz"),
        is_signed=True,
        domain=gfloat.Domain.Extended if specials == "ieee" else gfloat.Domain.Finite,
        has_nz=specials != "fnuz",
        num_high_nans={"ieee": 2**mantissa_bits - 1, "fn": 1}.get(specials, 0),
        has_subnormals=True,
        is_twos_complement=False,
    )


def sampled_boundaries(format, dtype):
    """As `boundaries`, for the ends of each binade and a few points within it."""
    top, exponents = 2 ** (format.mantissa_bits + 2), np.arange(format.min_exponent, format.max_exponent + 2)
    halves = np.r_[
        0:6, top // 2 : top // 2 + 6, top - 6 : top, np.random.default_rng(0).integers(top, size=8)
    ]
    points = np.ldexp(np.float64(halves), exponents[:, None] - format.mantissa_bits - 1).astype(dtype).ravel()
    near = np.r_[points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf))]
    near = np.append(near, dtype([np.inf, np.nan, np.finfo(dtype).max]))
    return np.r_[near, -near]


def assert_custom_format_agrees(layout, mode, overflow, dtype):
    name = "e{}m{}{}".format(*layout)
    x = sampled_boundaries(parse_format(name), dtype)
    saturates = overflow == "saturate" or layout[2] == "finite"
    expected = np.float32(
        gfloat.round_ndarray(described_to_gfloat(*layout), np.float64(x), MODES[mode], saturates)
    )
    rounding = Rounding(parse_format(name), mode, "keep", overflow)
    assert_same_bits(fakelowp.round(x, name, rounding=mode, overflow=overflow), expected, rounding)
    assert_same_bits(round_to(x, rounding), expected, rounding)


@pytest.mark.parametrize("specials", ["ieee", "fn", "fnuz", "finite"])
def test_custom_formats_agree_with_gfloat(specials):
    widest = 8 if specials in ("ieee", "fnuz") else 7
    for index, widths in enumerate([(2, 1), (3, 23), (5, 10), (7, 23), (widest, 4), (widest, 22)]):
        assert_custom_format_agrees((*widths, specials), "nearest_even", "inf", np.float32)
        mode, dtype = list(MODES)[index % 5], (np.float32, np.float64)[index // 3]
        assert_custom_format_agrees((*widths, specials), mode, OVERFLOWS[index % 2], dtype)


def test_eight_exponent_bits_need_not_be_ieee():
    x = np.float32([np.inf, -0.0, 3.4e38, 1.06529176e-38])
    assert_same_bits(fakelowp.round(x, "e8m4fnuz"), np.float32([np.nan, 0, np.nan, x[3]]))


@pytest.mark.parametrize("name", WITH_DTYPES)
def test_agrees_with_ml_dtypes(name):
    x = boundaries(name, np.float32)
    assert_same_bits(fakelowp.round(x, name), x.astype(parse_format(name).dtype).astype(np.float32))


@pytest.mark.parametrize("name", ["tf32", "e4m3fnuz", "e6m9", "e3m4fn", "e7m3finite", "e8m1"])
def test_agrees_with_the_reference_where_there_is_no_oracle(name):
    for index, mode in enumerate(MODES):
        rounding = Rounding(parse_format(name), mode, SUBNORMALS[index % 4], OVERFLOWS[index % 2])
        for dtype in (np.float32, np.float64):
            x = np.append(boundaries(name, dtype), dtype(np.nan))
            knobs = {"rounding": mode, "subnormals": rounding.subnormals, "overflow": rounding.overflow}
            assert_same_bits(fakelowp.round(x, name, **knobs), round_to(x, rounding), rounding)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(1 + 2**-11 + 2**-30, 1.0009765625), (1 + 2**-11, 1), (1.25 * 2**-24, 2**-24), (65520, np.inf)],
)
def test_reported_cases(value, expected):
    assert fakelowp.round(value, "fp16") == expected


def test_flushing_follows_rounding_and_keeps_the_sign():
    x = [2**-14 - 2**-26, 2**-15, -(2**-15)]
    assert_same_bits(fakelowp.round(x, "fp16", subnormals="flush"), np.float32([2**-14, 0, -0.0]))


@pytest.mark.parametrize(
    ("name", "low", "gap"),
    [("fp16", 1, 2**-10), ("fp16", 0, 2**-24), ("bf16", 3 * 2**-133, 2**-133), ("e4m3", -2, -0.25)],
)
def test_stochastic_rounding_is_unbiased(name, low, gap):
    for part in (0.001, 0.3, 0.5):
        x = np.full(400_000, low + part * gap)
        went_out = (fakelowp.round(x, name, rounding="stochastic", seed=5).astype(np.float64) - low) / gap
        assert set(np.unique(went_out)) == {0, 1}
        assert abs(went_out.mean() - part) < 4 * np.sqrt(part * (1 - part) / x.size)


def test_stochastic_rounding_depends_on_the_seed_alone(monkeypatch):
    x = np.random.default_rng(0).random((1500, 1001), np.float32)

    def rounded(array, seed, threads):
        monkeypatch.setenv("FAKELOWP_THREADS", threads)
        return fakelowp.round(array, "bf16", rounding="stochastic", seed=seed)

    assert_same_bits(rounded(x, 1, "1"), rounded(np.asfortranarray(x), 1, "3"))
    assert (rounded(x, 1, "1") != rounded(x, 2, "1")).mean() > 0.25


@pytest.mark.parametrize("name", MX_FORMATS)
def test_mx_blocks_agree_with_gfloat(name):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(6, 64)) * 2.0 ** rng.integers(-40, 40, (6, 1)))
    x[0] = 0
    info = getattr(known, f"format_info_{name}")
    blocks = [
        gfloat.quantize_block(info, np.float64(block), gfloat.compute_scale_amax)
        for block in x.reshape(-1, 32)
    ]
    np.testing.assert_array_equal(fakelowp.round(x, name), np.reshape(blocks, x.shape))


@pytest.mark.parametrize("name", MX_FORMATS)
def test_mx_blocks_agree_with_gfloat_where_the_scale_ends(name):
    exponents = np.r_[-149:-106, 125:128][:, None]
    x = np.float32(np.random.default_rng(0).uniform(-1.98, 1.999, (len(exponents), 32)) * 2.0**exponents)
    info = getattr(known, f"format_info_{name}")
    expected = [gfloat.quantize_block(info, np.float64(block), gfloat.compute_scale_amax) for block in x]
    np.testing.assert_array_equal(fakelowp.round(x, name), expected)


def test_the_least_mxint8_step():
    assert fakelowp.round(np.full(32, 2.0**-133, np.float32), "mxint8")[0] == 2.0**-133


def test_an_mx_block_may_be_short_and_is_spoilt_by_a_nan():
    x = np.float32([np.nan, *[1] * 31, 96, 0.1])
    assert_same_bits(fakelowp.round(x, "mxfp4"), np.float32([*[np.nan] * 32, 96, 0]))


def test_takes_tensors_of_any_kind_and_layout():
    import torch

    x = np.random.default_rng(0).normal(size=(5, 7, 3)).astype(ml_dtypes.bfloat16)
    plain = x.astype(np.float32)
    expected = plain.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    tensor = torch.tensor(plain, requires_grad=True)
    for given in (
        x,
        plain.tolist(),
        plain.astype(">f8"),
        np.asfortranarray(plain),
        tensor,
        tensor.bfloat16(),
    ):
        assert_same_bits(fakelowp.round(given, "e4m3"), expected)
    assert_same_bits(fakelowp.round(plain[::-1, ::2], torch.float8_e4m3fn), expected[::-1, ::2])
    assert fakelowp.round(np.zeros((0, 3)), np.float16).shape == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "fp166"}, "did you mean 'fp16'"),
        ({"format": "e9m2"}, "must fit in fp32"),
        ({"rounding": "towards_zero"}, "did you mean 'toward_zero'"),
        ({"seed": -1}, "seed must be"),
        ({"x": ["one"]}, "real numbers"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(fakelowp.Error, match=message):
        fakelowp.round(**{"x": [1.0], "format": "fp16", **arguments})


def test_memory_is_not_reused_while_a_view_of_a_result_lives():
    view = fakelowp.round(np.full(2**18, 1, np.float32), "fp16")[5:].reshape(-1, 1).T
    for _ in range(6):
        fakelowp.round(np.full(2**18, 2, np.float32), "fp16")
    assert (view == 1).all()


def test_a_bad_thread_count_is_refused_however_small_the_work(monkeypatch):
    monkeypatch.setenv("FAKELOWP_THREADS", "many")
    with pytest.raises(fakelowp.Error, match="FAKELOWP_THREADS"):
        fakelowp.round(1.0, "fp16")
