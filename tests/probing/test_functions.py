"""Probing plain functions. scripts/benchmark-probe does the same for hundreds of profiles."""

from dataclasses import replace

import numpy as np
import pytest

import fakelowp
from fakelowp.probing import investigate
from fakelowp.probing.devices import Multiplier
from fakelowp.probing.evidence import Products
from fakelowp.probing.experiments import close_factors, single_products
from fakelowp.probing.formats import input_roundings
from fakelowp.profiles import load_profile, parse_format
from fakelowp.profiles.loading import split_options
from tests.probing.hidden import as_function, missed_regimes, random_profile


@pytest.mark.parametrize("index", range(6))
def test_a_random_profile_is_recovered(index):
    hidden, rounded = random_profile(0, 4 + index), index % 2 == 1
    assert not missed_regimes(hidden, fakelowp.probe(as_function(hidden, rounded)), rounded)


@pytest.mark.parametrize(
    ("knobs", "rounded"),
    [
        ("accumulator=fp32,block=255,lanes=31,lane_fold=halves", True),
        ("accumulator=fp32,block=1500", False),
        ("accumulator=fp32,fma=false,rounding=up,split=7,order=pairwise", False),
        ("input_subnormals=flush,fma=false,product_rounding=down,accumulator_overflow=saturate", True),
        ("block=40,block_subnormals=flush", False),
        ("format=e4m3,fma=false,accumulator=fp32,block=33", False),
    ],
)
def test_the_very_knobs_are_found(knobs, rounded):
    hidden = load_profile("fp16-acc32,accumulator=fp16").with_knobs(**split_options(f",{knobs}")[1])
    found = fakelowp.probe(as_function(hidden, rounded))
    actual, expected = (each.arithmetic("MatMul") for each in (found, hidden))
    assert actual.for_sums == expected.for_sums
    assert actual == replace(expected, accumulator=actual.accumulator, extreme_constants="round")


HARD = {
    "an unnamed format": "format=e6m9,accumulator=e6m9,rounding=down,subnormals=flush,input_rounding=up",
    "inputs wider than sums": "format=e6m9,accumulator=fp16,rounding=toward_zero,overflow=saturate,"
    "accumulator_rounding=down,accumulator_overflow=inf,block=97",
    "products that pass for sums": "rounding=nearest_away,subnormals=flush_unsigned_and_nan,split=5,"
    "order=pairwise,product_overflow=saturate",
    "products before narrower sums": "accumulator=e4m3,lanes=4",
    "an unnamed accumulator": "format=e4m3,accumulator=e8m15,rounding=down,subnormals=flush_unsigned,"
    "overflow=saturate,lanes=2,product_rounding=up,accumulator_subnormals=flush,input_overflow=inf",
    "a loss of low bits": "format=e2m3,fma=true,accumulator=bf16,subnormals=flush,split=4,order=pairwise",
    "a loss at some positions": "format=e2m1,rounding=toward_zero,split=2,lanes=8,"
    "block_subnormals=flush_unsigned_and_nan",
    "blocks that pass for results": "lanes=20,rounding=up,block_subnormals=flush",
    "a distant overflow": "format=e3m2,fma=true,accumulator=fp16,rounding=up,overflow=saturate",
    "a loss that a saturated term causes": "format=e2m3,accumulator=e5m2,subnormals=flush,block=256,"
    "product_rounding=up",
    "a distant overflow in short blocks": "format=e4m3,accumulator=fp16,block=2",
    "long sums that saturate": "format=e2m1,accumulator=e4m3,overflow=saturate,split=15,lanes=8,"
    "product_subnormals=flush",
    "lanes that only NaN shows": "format=e3m2,accumulator=fp32,split=6,lanes=6,"
    "accumulator_subnormals=flush_unsigned_and_nan",
    "a mode that long sums show": "format=e4m3,accumulator=fp32,accumulator_rounding=up,block=200,lanes=8",
    "a long block that loses bits": "format=e3m2,accumulator=fp16,rounding=nearest_away,block=256",
    "lanes that share a long sum": "format=e2m1,fma=true,accumulator=fp16,rounding=down,lanes=4,"
    "subnormals=flush_unsigned,input_subnormals=keep",
}
ROUNDED = ("an unnamed format", "products that pass for sums", "lanes that only NaN shows")


@pytest.mark.parametrize("name", HARD)
def test_knobs_that_hide_each_other_are_recovered(name):
    hidden, rounded = f"fp16,{HARD[name]}", name in ROUNDED
    report = investigate(as_function(hidden, rounded))
    assert not report.missed
    assert not missed_regimes(hidden, report.profile, rounded)


@pytest.mark.parametrize(
    ("hidden", "rounded"),
    [
        ("v100,accumulator=fp16", False),
        ("a100,format=tf32", True),
        ("h100,format=e5m2", True),
        ("ada,format=e4m3", True),
        ("b200", False),
    ],
)
def test_a_tensor_core_is_recovered(hidden, rounded):
    found = fakelowp.probe(as_function(hidden, rounded))
    actual, expected = (each.arithmetic("MatMul") for each in (found, load_profile(hidden)))
    for name in ("block", "alignment_bits", "kept_bits", "for_sums"):
        assert getattr(actual, name) == getattr(expected, name)
    assert not missed_regimes(hidden, found, rounded)


@pytest.mark.parametrize(
    ("hidden", "rounded"),
    [
        *(
            (each, True)
            for each in ("mi100", "mi300,format=e4m3fnuz", "rdna3", "arm,format=bf16", "wormhole")
        ),
        *(
            (each, False)
            for each in ("mi250", "mi300,format=tf32", "arm-ebf,format=bf16", "blackhole,fidelity=3")
        ),
    ],
)
def test_a_built_in_unit_is_recognised(hidden, rounded):
    report = investigate(as_function(hidden, rounded))
    assert f"profile {hidden.partition(',')[0]}" in report.trials["MatMul"].remarks[0]
    assert not missed_regimes(hidden, report.profile, rounded)


def test_a_tie_in_a_product_is_seen_behind_a_narrower_accumulator():
    hidden = "fp16,format=fp32,accumulator=fp16,rounding=nearest_away,accumulator_rounding=toward_zero"
    found = fakelowp.probe(as_function(hidden, False))
    assert found.arithmetic("MatMul").for_products.mode == "nearest_away"


def test_the_width_of_inputs_is_seen_behind_a_far_narrower_accumulator():
    device, rng = Multiplier(as_function("fp16,format=e6m9,accumulator=e5m2", True)), np.random.default_rng(0)
    singles, close = (Products.measured(device, each(rng)) for each in (single_products, close_factors))
    assert parse_format("e6m9") in input_roundings(singles, close)


def half_loop(a, b):
    """Written without fakelowp, and returns float16."""
    a, b = a.astype(np.float16), b.astype(np.float16)
    return sum((a[:, [k]] * b[k] for k in range(len(b))), np.zeros((len(a), b.shape[1]), np.float16))


def test_the_profile_is_written_with_comments_and_runs(tmp_path):
    path = tmp_path / "loop.toml"
    found = fakelowp.probe(half_loop, output=path)
    assert found == load_profile(path)
    assert "# MatMul: exact, 100% of" in path.read_text()
    assert "x1030" in path.read_text()
    a, b = np.random.default_rng(0).standard_normal((2, 40, 40))
    assert np.array_equal(fakelowp.matmul(a, b, profile=f"emulator:{path}"), half_loop(a, b))


def in_fp32(a, b):
    return fakelowp.matmul(a, b, profile="fp16-acc32")


NOISE = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda a, b: in_fp32(a[:, (order := NOISE.permutation(len(b)))], b[order]), "nondeterministic"),
        (lambda a, b: in_fp32(a, b) if len(a) > 1 else half_loop(a, b), "depends on shape"),
        (as_function("fp16,rounding=stochastic", False), "depends on position"),
        (lambda a, b: in_fp32(a[:, ::-1], b[::-1]), "none that a profile can express"),
    ],
    ids=["shuffled", "by shape", "stochastic", "backwards"],
)
def test_what_no_profile_expresses_is_reported(function, words, tmp_path):
    with pytest.warns(UserWarning, match=words):
        found = fakelowp.probe(function, output=tmp_path / "odd.toml")
    assert "Not modelled: MatMul" in found.description
    assert "MatMul: NOT MODELLED" in (tmp_path / "odd.toml").read_text()
    assert found.format.name == "fp16"


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        (3, "not int"),
        ("tmv", "did you mean 'tvm'"),
        (lambda a: a, "raised TypeError"),
        (lambda a, b: a * b, "does not multiply matrices"),
        (lambda a, b: (a @ b).ravel(), "cannot have the shape"),
        (lambda a, b: None, "the product"),
    ],
)
def test_bad_subjects_are_refused(subject, message):
    with pytest.raises(fakelowp.Error, match=message):
        investigate(subject)
