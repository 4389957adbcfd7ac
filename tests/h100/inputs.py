"""The inputs of the H100 recordings. They are rebuilt from seeds, with NumPy's frozen generator."""

from itertools import product
from typing import NamedTuple
from zlib import crc32

import ml_dtypes
import numpy as np

DTYPES = {
    "fp32": np.float32,
    "tf32": np.float32,  # with all its 23 bits, to show what the instruction makes of them
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
PAIRS = [("bf16", "fp32"), ("tf32", "fp32"), *product(("fp16", "e4m3", "e5m2"), ("fp32", "fp16"))]
KINDS = [
    "random",
    "positive",
    "wide",
    "cancelling",
    "subnormal",
    "underflow",
    "overflow",
    "zeros",
    "special",
    "bits",
]
CHAINS = (1, 5)  # instructions
ROWS, COLUMNS = 64, 8


def generator(*key):
    return np.random.RandomState(crc32(repr(key).encode()))


def draw(rng, format, shape, low, high):
    """Finite numbers with exponents from `low` to `high`, as far as the format goes; subnormal below that."""
    info = ml_dtypes.finfo(DTYPES[format])
    exponents = np.clip(rng.randint(low, np.add(high, 1), shape), info.minexp - info.nmant, info.maxexp - 1)
    steps = np.maximum(exponents, info.minexp) - info.nmant
    values = np.ldexp(np.floor(np.ldexp(1 + rng.random_sample(shape), exponents - steps)), steps)
    return np.minimum(values, float(info.max)) * rng.choice([-1, 1], shape)


def sprinkled(rng, x, share, values):
    return np.where(rng.random_sample(x.shape) < share, rng.choice(values, x.shape), x)


def tile(format, accumulator, kind, chain, number):
    """a (64 by k), b (k by 8) and c, in their own dtypes. c is +0 in every other row."""
    rng = generator(format, accumulator, kind, chain, number)
    own, sums = (ml_dtypes.finfo(DTYPES[each]) for each in (format, accumulator))
    k, by_row = chain * 256 // own.bits, np.arange(ROWS)[:, None] // 2

    def operands(*ranges):
        shapes = (ROWS, k), (k, COLUMNS), (ROWS, COLUMNS)
        return [
            draw(rng, *each, *span)
            for *each, span in zip((format, format, accumulator), shapes, ranges, strict=True)
        ]

    a, b, c = operands((-3, 2), (-3, 2), (-6, 6))
    if kind == "positive":  # the most carries
        a, b, c = map(np.abs, operands((0, 0), (0, 0), (by_row - 16, by_row - 16)))
    elif kind == "wide":
        a, b, c = operands((-20, 6), (-20, 6), (-30, 14))
    elif kind == "cancelling":  # large pairs cancel, and leave what the alignment kept of the small terms
        a, b, c = operands((by_row // 4 - 2, by_row // 4), (0, 4), (-24, 0))
        a[:, 2::4], b[2::4] = -a[:, ::4], b[::4]
        a[:, 1::2], b[1::2] = (
            draw(rng, format, (ROWS, k // 2), -12, -2),
            draw(rng, format, (k // 2, COLUMNS), -9, 0),
        )
    elif kind == "subnormal":
        span = own.minexp - own.nmant, own.minexp
        a, b, c = operands(span, (-2, 7), span)
    elif kind == "underflow":
        half, least = sums.minexp // 2, sums.minexp - sums.nmant
        a, b, c = operands(
            (half - 3 - by_row, half - by_row), (half - 2, half + 1), (least, sums.minexp - by_row // 4)
        )
    elif kind == "overflow":
        half = sums.maxexp // 2
        a, b, c = operands(
            (half - by_row // 2, half + 2 - by_row // 2), (half - 3, half), (sums.maxexp - 2, sums.maxexp)
        )
        c = sprinkled(rng, c, 0.3, [float(sums.max), -float(sums.max)])
    elif kind == "zeros":
        a, b, c = operands((-14, 8), (-14, 8), (sums.minexp - sums.nmant, 4))
        a, b = sprinkled(rng, a, 1 - 1 / k, [0.0, -0.0]), sprinkled(rng, b, 0.3, [0.0, -0.0])
        c = sprinkled(rng, c, 0.5, [0.0, -0.0])
        a[:8], b[:, 0] = -0.0, np.abs(b[:, 0])
    elif kind == "special":
        specials = [np.inf, -np.inf, np.inf, -np.inf, np.nan, 0, 0]
        a, b, c = (sprinkled(rng, x, share, specials) for x, share in ((a, 0.7 / k), (b, 0.4 / k), (c, 0.3)))
    elif kind == "bits":
        span = own.minexp - own.nmant, own.maxexp
        a, b, c = operands(span, span, (sums.minexp - sums.nmant, sums.maxexp))
        a = sprinkled(rng, a, 1 - 3 / k, [0.0])
    c[::2] = 0
    return a.astype(DTYPES[format]), b.astype(DTYPES[format]), c.astype(DTYPES[accumulator])


def tiles(format, accumulator, count):
    """For each length of chain, the stacked a, b and c of `count` tiles of every kind."""
    for chain in CHAINS:
        made = [tile(format, accumulator, kind, chain, number) for number in range(count) for kind in KINDS]
        yield tuple(map(np.stack, zip(*made, strict=True)))


class ScaledCall(NamedTuple):
    """One call of torch._scaled_mm on e4m3 matrices of 32 by k and k by 32."""

    k: int
    scales: str
    fast: bool
    output: str

    @property
    def name(self):
        return f"k{self.k}_{self.scales}_{'fast' if self.fast else 'default'}_{self.output}"

    def operands(self):
        """a, b, and their float32 scales."""
        rng, count = generator(self.k), 32 if self.scales == "row" else 1
        a, b = (
            draw(rng, "e4m3", shape, -4, 4).astype(DTYPES["e4m3"]) for shape in ((32, self.k), (self.k, 32))
        )
        return a, b, *(np.float32(abs(draw(rng, "fp32", shape, -6, 0))) for shape in ((count, 1), (1, count)))


SCALED_CALLS = [
    ScaledCall(*each)
    for each in product((48, 256, 640, 4096, 16384), ("tensor", "row"), (False, True), ("bf16", "fp32"))
]
