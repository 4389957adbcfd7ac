"""Tensors of values that strain a format, one recipe for each way to strain it.

Everything is computed in float64 by exact operations on uniform draws, so a seed gives the same
values on every machine.
"""

from collections.abc import Callable
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from fakelowp.float_flags import default_flags
from fakelowp.profiles.formats import BF16, FP16, FP32, Format, format_of

Shape = tuple[int, ...]
Use = Literal["first", "factor", "addend"]
Flavour = Callable[[np.random.Generator, Shape, Format], np.ndarray]

EXHAUSTIVE = "exhaustive"
PATTERNS = 2**16


def _signs(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return np.where(rng.random(shape) < 0.5, -1.0, 1.0)


def _between(rng: np.random.Generator, shape: Shape, low: int, high: int) -> np.ndarray:
    """Either sign, with exponents spread evenly from `low` to `high`."""
    return np.ldexp(_signs(rng, shape) * (1 + rng.random(shape)), rng.integers(low, high + 1, shape))


def _mixed(rng: np.random.Generator, base: np.ndarray, others: np.ndarray, share: float) -> np.ndarray:
    return np.where(rng.random(np.shape(base)) < share, others, base)


def _spacing(values: np.ndarray, format: Format) -> np.ndarray:
    exponents = np.maximum(np.frexp(values)[1] - 1, format.min_exponent)
    return np.ldexp(1.0, exponents - format.mantissa_bits)


def _on_grid(values: np.ndarray, format: Format, halves: bool = False) -> np.ndarray:
    """Cut to values of the format, or to those and the ties between them."""
    spacing = _spacing(values, format) / (1 + halves)
    return np.trunc(values / spacing) * spacing


def _integers(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    return rng.integers(-4, 5, shape) * 1.0


def _bell(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    return 2 * (rng.random(shape) + rng.random(shape) + rng.random(shape)) - 3


def _spread(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    return _between(rng, shape, -5, min(3, format.max_exponent - 1))


def _one_sign(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    return (0.5 + rng.random(shape)) * _signs(rng, ())


def _all_equal(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    return np.full(shape, _between(rng, (), -2, 2) if rng.random() < 0.5 else 1.0)


def _subnormal(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    return _between(rng, shape, format.min_exponent - format.mantissa_bits - 2, format.min_exponent)


def _barely_normal(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    """Normal numbers whose sums and differences are subnormal."""
    return _between(rng, shape, format.min_exponent, format.min_exponent + 1)


def _tiny_products(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    root = format.min_exponent // 2
    return _between(rng, shape, root - format.mantissa_bits // 3 - 1, root)


def _huge(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    steps = rng.integers(-6, 4, shape) * 2.0 ** (format.max_exponent - format.mantissa_bits - 2)
    below = _between(rng, shape, format.max_exponent - 2, format.max_exponent)
    return _mixed(rng, below, _signs(rng, shape) * (format.largest + steps), 0.25)


def _huge_products(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    root = (format.max_exponent + 1) // 2
    return _between(rng, shape, root - 3, root - int(rng.integers(2)))


def _few_huge(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    return _mixed(rng, _bell(rng, shape, format), _huge(rng, shape, format), 0.2)


def _midpoints(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    """Halfway between two values of the format, or a hair to either side, which double rounding loses."""
    below = _on_grid(_spread(rng, shape, format), format)
    hair = rng.integers(-1, 2, shape) * 2.0 ** min(format.mantissa_bits - FP32.mantissa_bits, -2)
    return below + np.sign(below) * _spacing(below, format) * (0.5 + hair)


def _short(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    """Odd numbers of about half the format's bits, so that many products are ties."""
    bits = (format.mantissa_bits + 3) // 2
    odd = rng.integers(2 ** (bits - 2), 2 ** (bits - 1), shape) * 2 + 1
    return np.ldexp(_signs(rng, shape) * odd, 1 - bits)


def _dust(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    """Too small for fp32 to keep beside a product of `_triples`."""
    return _between(rng, shape, -2 * format.mantissa_bits - 4, -2 * format.mantissa_bits)


def _triples(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    """Three times an odd mantissa is often a tie, which dust decides unless something rounds twice."""
    triples = 3 * _signs(rng, shape) * 2.0 ** min(format.max_exponent - 3, 8)
    return _mixed(rng, triples, _dust(rng, shape, format), max(0.5, 1 - 2 / max((*shape[-1:], 1))))


def _halves(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    return rng.integers(-12, 13, shape) / 2


def _clustered(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    """A few steps from one value, which is the same in every tensor of a size."""
    centre = 1.5 * 2.0 ** (prod(shape) % max(format.max_exponent // 2, 1) % 12)
    return centre + rng.integers(-8, 9, shape) * _spacing(np.array(centre), format)


def _opposed(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    return _clustered(rng, shape, format) * _signs(rng, shape)


def _balanced(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    """Cancels along its longest axis, so that a computed sum is little but its rounding errors."""
    top = min(format.max_exponent - 2, (13, 13, 13, 5)[rng.integers(4)])
    values = _on_grid(_between(rng, shape, top - 16, top), format)
    if not values.size or not shape:
        return values
    axis = len(shape) - 1 - int(np.argmax(shape[::-1]))
    lines, half = np.moveaxis(values, axis, -1), shape[axis] // 2
    lines[..., half : 2 * half] = -lines[..., np.argsort(rng.random(half))]
    lines[..., 2 * half :] *= 2.0**-16
    return values


def _signed_zeros(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    zeros = np.where(rng.random(shape) < (0.5, 1)[rng.integers(2)], -0.0, 0.0)
    return _mixed(rng, zeros, _integers(rng, shape, format), (0, 0.3)[rng.integers(2)])


def _any_exponent(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    return _between(rng, shape, format.min_exponent - format.mantissa_bits, format.max_exponent)


def _half_range(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    return _between(rng, shape, max(format.min_exponent, -20), min(format.max_exponent // 2, 12))


def _non_finite(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    # One NaN hides all else in a sum, so some tensors have few specials, and some have no NaN.
    specials = np.array([np.inf, -np.inf, np.inf, -np.inf, 0.0, -0.0, -format.largest, np.nan, np.nan])
    drawn = specials[rng.integers((7, 9)[rng.integers(2)], size=shape)]
    share = (0.5, 0.15, 2 / max(prod(shape), 2))[rng.integers(3)]
    return _mixed(rng, _bell(rng, shape, format), drawn, share)


def _every_pattern(rng: np.random.Generator, shape: Shape, format: Format) -> np.ndarray:
    sixteen_bits = FP16 if FP16.holds(format) else BF16
    return (
        np.resize(np.arange(PATTERNS, dtype=np.uint16), shape)
        .view(np.dtype(sixteen_bits.dtype))
        .astype(np.float64)
    )


class _Regime(NamedTuple):
    """The flavours for a case's first tensor, and for the later ones. Those default to the first's."""

    first: tuple[Flavour, ...]
    factor: tuple[Flavour, ...] = ()
    addend: tuple[Flavour, ...] = ()


_SMALL = (_subnormal, _subnormal, _barely_normal, _tiny_products)
_LARGE = (_huge, _huge_products, _few_huge)
_REGIMES = {
    "integers": _Regime((_integers,)),
    "ordinary": _Regime((_bell, _bell, _spread)),
    "one_sign": _Regime((_one_sign, _one_sign, _all_equal)),
    "subnormal": _Regime(_SMALL, (*_SMALL, _tiny_products, _bell, _spread)),
    "near_overflow": _Regime(_LARGE, (*_LARGE, _huge_products, _bell, _bell)),
    "ties": _Regime((_midpoints, _midpoints, _short, _halves), (_midpoints, _short, _short, _halves)),
    "cancellation": _Regime((_balanced,), (_all_equal,), (_bell, _dust)),
    "zeros": _Regime((_signed_zeros,), (_signed_zeros, _signed_zeros, _integers)),
    "wide": _Regime((_any_exponent, _half_range), (_any_exponent, _half_range, _half_range, _bell)),
    "non_finite": _Regime((_non_finite,), (_non_finite, _non_finite, _bell), (_non_finite, _bell)),
    "double_rounding": _Regime((_triples,), (_one_sign,), (_dust,)),
    "clustered": _Regime((_clustered, _opposed), (_clustered, _opposed, _bell)),
}
# What they show grows with the length of a sum.
FOR_LONG_SUMS = ("cancellation", "one_sign")
REGIMES = tuple(_REGIMES)


@default_flags
def draw_values(
    rng: np.random.Generator,
    regime: str,
    shape: Shape,
    format: Format,
    dtype: np.dtype,
    *,
    role: Use = "first",
    scale: float = 1.0,
) -> np.ndarray:
    """`scale` tames ordinary weights. A dtype wider than the format often gets values that need rounding."""
    known = _Regime((_every_pattern,), (_bell,), (_bell,)) if regime == EXHAUSTIVE else _REGIMES[regime]
    flavours = getattr(known, role) or known.first
    flavour = flavours[rng.integers(len(flavours))]
    with np.errstate(all="ignore"):
        values = flavour(rng, shape, format)
        if flavour is not _every_pattern:
            if flavour in (_bell, _spread, _one_sign):
                values = values * scale
            if flavour is not _midpoints and (chance := rng.random()) < 0.6:
                values = _on_grid(values, format, halves=chance < 0.2)
            largest = (format_of(dtype) or FP32).largest
            values = np.where(np.isfinite(values), np.minimum(np.maximum(values, -largest), largest), values)
        return np.asarray(values).astype(dtype)
