import random

import numpy as np
import pytest

import fakelowp
from fakelowp.profiles import KNOBS, load_profile
from tests.bits import assert_same_bits
from tests.shared_material import shared_path

ENGINES = ["emulator", "reference"]


def dots(a, b, c, profile):
    return fakelowp.matmul(a[:, None, :], b[:, :, None], c[:, None, None], profile).ravel()


@pytest.mark.parametrize("engine", ENGINES)
def test_vectors_measured_on_gpus(engine):
    files = sorted(shared_path("goldens", "tensorcore").glob("*.npz"))
    assert len(files) == 24
    for path in files:
        gpu, format, accumulator = path.stem.split("_")
        with np.load(path) as rows:
            profile = f"{engine}:{gpu},format={format},accumulator={accumulator}"
            assert_same_bits(dots(rows["a"], rows["b"], rows["c"], profile), rows["d"], path.stem)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("a", "b", "c", "by_gpu"),
    [
        ([1, 1, 2**-12], [1, -1, 2**-12], 0, (0, 2**-24, 2**-24)),
        ([1, 1, 2**-12], [1, -1, 2**-13], 0, (0, 0, 2**-25)),
        ([1, 1, *[0] * 6, 2**-14], [1, -1, *[0] * 6, 2**-14], 0, (2**-28, 2**-28, 0)),
        ([2.25, 2.25, 2**-12], [1, -1, 2**-11], 0, (0, 2**-23, 2**-23)),
        ([3 * 2**-13], [2**-12], 1, (1, 1, 1)),
    ],
)
def test_directed_tensor_core_cases(engine, a, b, c, by_gpu):
    assert tuple(fakelowp.matmul(a, b, c, f"{engine}:{gpu}") for gpu in ("v100", "a100", "h100")) == by_gpu


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("profile", "tiny"),
    [("h100,accumulator=fp16", 2**-14), ("a100,format=bf16", 2**-76), ("h100,format=tf32", 2**-76)],
)
def test_a_tensor_core_underflows_to_plus_zero(engine, profile, tiny):
    assert_same_bits(fakelowp.matmul([tiny], [-tiny], profile=f"{engine}:{profile}"), np.float32(0))


@pytest.mark.parametrize("engine", ENGINES)
def test_reported_cases(engine):
    tiny, large, ones = [2**-15] * 4, [1024] * 4, np.ones(3000)
    assert fakelowp.matmul(tiny, large, profile=f"{engine}:fp16") == 0.125
    assert fakelowp.matmul(tiny, large, profile=f"{engine}:fp16,subnormals=flush") == 0
    assert fakelowp.matmul(ones, ones, profile=f"{engine}:fp16") == 2048
    assert fakelowp.matmul(ones, ones, profile=f"{engine}:fp16,block=128") == 3000
    assert fakelowp.matmul([2048, 2**-24], [1, -1], profile=f"{engine}:fp16,rounding=toward_zero") == 2047


def operands(rng, format, m, k, n):
    """Few bits make ties; the scales reach the subnormals and overflow."""
    for scale, bits in ((1, 30), (1, 5), (format.smallest_normal**0.5, 4), (format.largest**0.5 / 2, 8)):
        a, b, c = (np.round(rng.normal(size=size) * 2**bits) / 2**bits for size in ((m, k), (k, n), (m, n)))
        yield a * scale, b * scale, None if bits == 5 else c * scale**2
    a, b = rng.normal(size=(m, k)) * (rng.random((m, k)) < 0.5), rng.normal(size=(k, n))
    a[0], b[:, 0] = -0.0, 1
    yield a, b, np.full(n, -0.0)
    yield np.full((m, k), 1.999), np.full((k, n), 1.999), 1.99 * 2.0 ** np.arange(-9, n - 9)
    yield a, b, rng.normal(size=(m, n)) * 2.0 ** rng.integers(-149, 127, (m, n))
    a[1, :1], a[2, -1:], b[:1, 1] = np.inf, np.nan, 0
    yield a, b, None


def assert_engines_agree(profile, seed=0):
    rng = np.random.default_rng(seed)
    for a, b, c in operands(rng, load_profile(profile).format, 7, int(rng.choice([0, 1, 37, 70, 133])), 19):
        expected = fakelowp.matmul(a, b, c, f"reference:{profile}")
        assert_same_bits(fakelowp.matmul(a, b, c, profile), expected, profile)


@pytest.mark.parametrize("seed", range(40))
def test_engines_agree_under_random_knobs(seed):
    chooser = random.Random(seed)
    choices = {
        name: [value for value in knob.values if value != "stochastic"]
        for name, knob in KNOBS.items()
        if name.endswith(("rounding", "subnormals", "overflow", "lane_fold")) or name == "order"
    }
    knobs = {name: chooser.choice(values) for name, values in choices.items() if chooser.random() < 0.2}
    knobs |= {
        "format": chooser.choice(["fp16", "fp16", "bf16", "tf32", "e4m3", "e5m2fnuz", "fp32"]),
        "accumulator": chooser.choice(["fp16", "fp16", "bf16", "fp32", "fp32", "e6m15", "fp64"]),
        "fma": chooser.choice([True, False]),
        "block": chooser.choice([0, 0, 3, 32]),
        "split": chooser.choice([1, 1, 3]),
        "lanes": chooser.choice([1, 1, 5, 8]),
    }
    assert_engines_agree(",".join(["fp16", *(f"{name}={value}" for name, value in knobs.items())]), seed)


@pytest.mark.parametrize(
    "profile",
    [
        *(f"fp16,subnormals={word},lanes=2" for word in KNOBS["subnormals"].values),
        *("fp16", "fp16,fma=true", "fp16,overflow=saturate", "v100,accumulator=fp16", "a100,format=bf16"),
        *(
            f"fp16,rounding={mode}{more}"
            for mode in ("toward_zero", "down")
            for more in (",lanes=2", ",fma=true")
        ),
        *(
            f"bf16,accumulator_rounding={mode}"
            for mode in ("toward_zero", "up", "down", "nearest_away", "odd")
        ),
        *("fp16,format=tf32", "fp16,rounding=nearest_away"),
        *("h100", "h100,format=tf32", "ada,format=e4m3", "b200,format=e5m2", "h100,overflow=saturate"),
    ],
)
def test_engines_agree_on_the_tuned_paths(profile):
    for seed in range(4):
        assert_engines_agree(profile, seed)


def test_every_half_sum_near_a_tie_is_rounded_to_even():
    halves = np.arange(0x7400, dtype=np.uint16).view(np.float16)
    offsets = np.spacing(halves)[:, None] * np.float16([0.5, -0.5, -0.25, 1.5, 0.4998, 0.5005])
    terms = np.stack(np.broadcast_arrays(halves[:, None], offsets), axis=-1)
    assert_same_bits(
        fakelowp.matmul(terms, [1, 1], profile="fp16"), np.float32(terms[..., 0] + terms[..., 1])
    )


def test_a_truncated_sum_feels_the_smallest_term_of_the_other_sign():
    halves = np.arange(1, 0x7C00, 7, dtype=np.uint16).view(np.float16)[:, None]
    terms = np.stack(np.broadcast_arrays(halves, np.float16([2**-24, -(2**-24), -0.003, -900])), axis=-1)
    for each in (terms, -terms[..., ::-1]):
        got, expected = (
            fakelowp.matmul(each, [1, 1], profile=f"{on}:fp16,rounding=toward_zero") for on in ENGINES
        )
        assert_same_bits(got, expected)


@pytest.mark.parametrize(("term", "step"), [(2**-13, 2), (-(2**-13), -1), (0.3, 2)])
def test_a_stochastic_sum_has_no_bias_even_below_float32s_last_bit(term, step):
    shape = (400, 8) if term > 0.1 else (400, 4096)
    sums = fakelowp.matmul(
        np.ones(shape), np.full((shape[1], 50), np.float16(term)), 2048, "fp16,rounding=stochastic"
    )
    chance = term / step
    spread = abs(step) * np.sqrt(shape[1] * chance * (1 - chance))
    assert abs(sums.mean() - 2048 - shape[1] * term) < 4 * spread / np.sqrt(sums.size)
    for lines in (sums, sums.T):  # neither rows nor columns draw alike
        assert lines.mean(0).std() < 1.4 * spread / np.sqrt(len(lines))
        assert abs(np.corrcoef(lines[1:].ravel(), lines[:-1].ravel())[0, 1]) < 0.03
    assert sums.std() == pytest.approx(spread, rel=0.05)


def test_a_stochastic_sum_is_the_same_beside_one_that_overflows():
    a, b = np.random.default_rng(0).normal(size=(2, 20, 20))
    expected = fakelowp.matmul(a, b, profile="fp16,rounding=stochastic")
    assert abs(expected - a @ b).max() < 0.05
    a[0] = 60000
    assert_same_bits(fakelowp.matmul(a, b, profile="fp16,rounding=stochastic")[1:], expected[1:])


def test_a_stochastic_sum_does_not_stall():
    sums = fakelowp.matmul(np.ones((20, 6000)), np.ones((6000, 20)), profile="fp16,rounding=stochastic")
    assert abs(sums.mean() - 6000) < 20
    assert len(np.unique(sums)) > 30


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 5, 3), (3,)),
        ((2, 1, 5, 3), (4, 3, 2)),
        ((0, 3), (3, 2)),
        ((2, 3), (3, 0)),
    ],
)
def test_shapes_follow_numpy(left, right):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, left), rng.integers(-9, 9, right)
    assert_same_bits(fakelowp.matmul(a, b, 1), np.float32(a @ b + 1))


@pytest.mark.parametrize("profile", ["fp16", "nnpi", "h100", "fp16,rounding=stochastic"])
def test_threads_do_not_change_the_bits(profile, monkeypatch):
    a, b = np.random.default_rng(0).normal(size=(2, 300, 300))
    results = []
    for threads in "15":
        monkeypatch.setenv("FAKELOWP_THREADS", threads)
        results.append(fakelowp.matmul(a, b, profile=profile))
    assert_same_bits(*results)


@pytest.mark.parametrize(("left", "right"), [((), ()), ((3,), (3,)), ((3, 1), (1, 2))])
def test_each_thread_packs_the_columns_that_it_multiplies(left, right, monkeypatch):
    monkeypatch.setenv("FAKELOWP_THREADS", "2")
    rng = np.random.default_rng(0)
    a, b = (
        rng.integers(-4, 5, shape).astype(np.float32) for shape in ((*left, 9, 1030), (*right, 1030, 1100))
    )
    assert np.array_equal(fakelowp.matmul(a, b, profile="fp16-acc32"), a @ b)


def test_mx_operands_are_rounded_along_k():
    a, b = np.random.default_rng(0).normal(size=(2, 40, 40))
    expected = fakelowp.matmul(fakelowp.round(a, "mxfp4"), fakelowp.round(b.T, "mxfp4").T, profile="fp32")
    assert_same_bits(fakelowp.matmul(a, b, profile="fp16-acc32,format=mxfp4"), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"b": np.ones((3, 2))}, r"\[2, 2\] and \[3, 2\]"),
        ({"c": np.ones(3)}, r"\[3\]"),
        ({"profile": "v100,format=bf16"}, "cannot sum bf16 products"),
        ({"profile": "h10"}, "did you mean 'h100'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(fakelowp.Error, match=message):
        fakelowp.matmul(**{"a": np.ones((2, 2)), "b": np.ones((2, 2)), **arguments})


def test_an_mx_format_may_be_written_in_capitals():
    assert fakelowp.matmul([2.1], [1], profile="FP16-ACC32,FORMAT=MXFP4,ROUNDING=UP") == 3
