"""The float32 shortcuts of a rounded sum, where they are most likely to be wrong."""

import numpy as np
import pytest

import fakelowp
from tests.bits import assert_same_bits


def few_bits(rng, shape, exponents):
    """Sums of these often cancel, or land on a tie or just beside one."""
    mantissas = rng.choice([-1, 1, -1, 1, 0], shape) * (
        1 + rng.choice([0, 0, 1, 2, 512, 513, 1023], shape) / 1024
    )
    return (mantissas * 2.0 ** rng.integers(*exponents, shape)).astype(np.float32)


@pytest.mark.parametrize("mode", ["nearest_even", "nearest_away", "toward_zero", "up", "down"])
@pytest.mark.parametrize(
    "knobs",
    [
        "fma=false",
        "fma=true",
        "fma=true,accumulator=bf16,overflow=saturate",
        "accumulator=e6m9",
        "format=tf32",
        "format=bf16,fma=true,accumulator=fp16",
    ],
)
def test_ties_and_exact_zeros(mode, knobs):
    rng, profile = np.random.default_rng(0), f"fp16,rounding={mode},{knobs}"
    for exponents in ((-1, 1), (-14, 9), (-16, -8), (6, 9)):
        a, b = few_bits(rng, (100, 4), exponents), few_bits(rng, (4, 100), exponents)
        assert_same_bits(
            *(fakelowp.matmul(a, b, profile=f"{on}:{profile}") for on in ("emulator", "reference"))
        )


def test_a_drawn_sum_of_zeros_keeps_its_sign():
    got = fakelowp.matmul(
        [[0, 0]], [[-1, -1, 1], [-1, -1, -1]], [0.0, -0.0, -0.0], "fp16,rounding=stochastic"
    )
    assert_same_bits(got, np.float32([[0.0, -0.0, 0.0]]))
