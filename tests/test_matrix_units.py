"""The matrix units other than NVIDIA's fused block, which tests/test_matmul.py has."""

import random
import subprocess
import sys

import numpy as np
import pytest

import fakelowp
from fakelowp.comparison.bound.engine import enclose
from fakelowp.graph.model import single_node
from fakelowp.profiles import KNOBS, load_profile
from fakelowp.strategies import case_at
from tests.bits import assert_same_bits
from tests.shared_material import shared_path
from tests.test_matmul import ENGINES, assert_engines_agree

UNITS = [
    *("turing", "rtx-blackwell,format=e2m3", "mi100", "mi100,format=bf16", "mi250", "mi250,format=bf16"),
    *(
        "mi300",
        "mi300,format=bf16",
        "mi300,format=tf32",
        "mi300,format=e5m2fnuz",
        "rdna3",
        "rdna3,format=bf16",
    ),
    *("arm", "arm,subnormals=flush", "arm,format=bf16", "arm-ebf,format=bf16"),
    *("wormhole", "wormhole,format=tf32,fidelity=3", "blackhole,accumulator=bf16,fidelity=1"),
]


@pytest.mark.parametrize(
    "arguments", [["matrix-units"], ["matrix-units", "--reference"], ["scaled-formats"], ["scaled-products"]]
)
def test_recorded_results(arguments):
    command = [sys.executable, shared_path("tools/check_devices.py"), shared_path("goldens", arguments[0])]
    result = subprocess.run([*command, *arguments[1:]], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("profile", "a", "b", "c", "expected"),
    [
        ("rdna3", [3, 8], [8, 4], -1, 55 + 2**-18),
        ("wormhole", [1], [1], -1 - 2**-23, -16),
        ("blackhole", [1], [1], -1 - 2**-23, -(2**-23)),
        ("blackhole,fidelity=1", [1], [1 + 2**-5], 0, 1),
        ("blackhole,fidelity=1", [1 + 2**-5], [1], 0, 1 + 2**-5),
        ("blackhole", [np.inf], [2**-100], 0, 2**28),
        ("mi250", [2**-15], [1024], 0, 0),
        ("mi250", [-1, -1, -1, -1], [0, 0, 0, 0], -0.0, 0),
        ("mi100", [2**-15], [1024], 0, 2**-5),
        ("mi100,format=bf16", [2**-24, 2**-100], [1, 1], 1, 1 + 2**-23),
        ("mi100,format=bf16", [2.0**100, -(2.0**100)], [2.0**100] * 2, 3, 3),
        ("mi300,format=bf16", [2.0**100, -(2.0**100)], [2.0**100] * 2, 3, np.nan),
        ("blackhole,core_products=exact,min_exponent=-10", [np.inf], [2**-20], 1, np.inf),
        ("blackhole,core_products=exact", [np.inf], [0], 1, np.nan),
        ("blackhole,join=added", [1], [-(2.0**127)], np.inf, 2.0**127),
        # Empty blocks, and blocks that only look empty in float32.
        ("rdna3", [0, -1], [1, 0], 0, 0),
        ("mi300,format=bf16", [2**-130], [2**20], 0, 2**-110),
        ("h100,format=bf16", [2**-130], [2**20], 0, 2**-110),
        ("h100,format=bf16", [0], [1], 2**-140, 2**-140),
        ("wormhole", [0], [1], 2**-100, 2**-100),
        ("arm,format=bf16", [2**-40], [1], 1, 1 + 2**-23),
        ("arm-ebf,format=bf16", [2**-40], [1], 1, 1),
        ("arm,subnormals=flush", [2**-14], [-(2**-13)], 2**-14, 0),
        ("fp16,fma=true,subnormals=flush", [2**-14], [-(2**-13)], 2**-14, 2**-14),
    ],
)
def test_directed_cases(engine, profile, a, b, c, expected):
    assert_same_bits(fakelowp.matmul(a, b, c, f"{engine}:{profile}"), np.float32(expected))


@pytest.mark.parametrize("profile", UNITS)
def test_engines_agree(profile):
    for seed in range(3):
        assert_engines_agree(profile, seed)


@pytest.mark.parametrize("seed", range(12))
def test_engines_agree_on_a_sibling_chip(seed):
    chooser = random.Random(seed)
    names = ("block_sum", "core_products", "alignment", "join", "tininess", "fidelity")
    knobs = {name: chooser.choice(KNOBS[name].values) for name in names} | {
        "format": chooser.choice(["fp16", "bf16", "e4m3"]),
        "accumulator": chooser.choice(["fp32", "fp32", "bf16"]),
        "accumulator_rounding": chooser.choice(["nearest_even", "toward_zero", "odd"]),
        "accumulator_subnormals": chooser.choice(["keep", "flush"]),
        "block": chooser.choice([2, 3, 8]),
        "groups": chooser.choice(["one", "halves", "even_odd"]),
        "alignment_bits": chooser.choice([0, 12, 24]),
        "join_bits": chooser.choice([0, 26]),
    }
    assert_engines_agree(",".join(["fp32", *(f"{name}={value}" for name, value in knobs.items())]), seed)


@pytest.mark.parametrize("profile", ["bf16", "h100,format=bf16", "mi300", "arm,format=bf16"])
def test_one_row_gives_the_bits_that_it_has_among_many(profile):
    a, b = np.random.default_rng(0).normal(size=(2, 130, 130))
    assert_same_bits(fakelowp.matmul(a[:1], b, profile=profile), fakelowp.matmul(a, b, profile=profile)[:1])


def assert_within_the_bound(profile, graph, feeds):
    loaded = load_profile(profile)
    got = fakelowp.run(graph, feeds, f"emulator:{profile}")
    for name, expected in fakelowp.run(graph, feeds, f"reference:{profile}").items():
        assert_same_bits(got[name], expected, profile)
    with np.errstate(all="ignore"):
        allowed, _ = enclose(graph, feeds, {}, loaded)
    for name, y in got.items():
        inside = (allowed[name].lower <= y) & (y <= allowed[name].upper)
        assert (inside | (~np.isfinite(y) & (allowed[name].flags != 0))).all(), (profile, graph.nodes)


@pytest.mark.parametrize("profile", UNITS)
def test_every_product_agrees_and_lies_within_its_bound(profile):
    for operator in ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Attention"):
        for index in range(3):
            case = case_at(operator, 19, index, format=str(load_profile(profile).format))
            assert_within_the_bound(profile, case.graph, case.feeds)


@pytest.mark.parametrize("format", ["nvfp4", "e4m3@row", "int8@row"])
@pytest.mark.parametrize("size", [3.4e38, 3e30, 1e-19])
def test_the_bound_allows_for_scales_that_leave_fp32_together(format, size):
    profile = f"b200,activations={format},weights={format},scaled_products=all,format=bf16"
    feeds = {"a": np.float32([[-1, 0.3, 0]]) * size, "b": np.float32([[0, 0.7], [0, 0.2], [1, 1]]) * size}
    assert_within_the_bound(profile, single_node("MatMul", feeds), feeds)


def test_scan_blames_a_low_fidelity_and_not_the_format():
    feeds = dict(zip("ab", np.random.default_rng(0).normal(size=(2, 32, 32)).astype(np.float32), strict=True))
    (finding,) = fakelowp.scan(single_node("MatMul", feeds), feeds, "wormhole,fidelity=1").harmful
    assert "fidelity=1" in finding.detail


def test_the_bound_tells_a_low_fidelity_from_a_high_one():
    feeds = dict(
        zip("ab", np.random.default_rng(0).uniform(1, 2, (2, 16, 16)).astype(np.float32), strict=True)
    )
    graph, lofi = single_node("MatMul", feeds), "emulator:blackhole,fidelity=1"
    fakelowp.check(graph, feeds, lofi, criterion="bound:blackhole,fidelity=1")
    with pytest.raises(fakelowp.Mismatch):
        fakelowp.check(graph, feeds, lofi, criterion="bound:blackhole")
