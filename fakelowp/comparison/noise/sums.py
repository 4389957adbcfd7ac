"""How far a sum is likely to be off, in any order. docs/criteria.md gives the reasons."""

from typing import NamedTuple

import numpy as np

from fakelowp.comparison.bound.claims import Claim
from fakelowp.comparison.noise.jitter import Array
from fakelowp.emulator.direct import multiply_matrices
from fakelowp.float_flags import blas_matmul

_SAMPLED_TERMS = 64
_FEW_TERMS = 16
# A lean is a limit, where a scatter is a typical size. The tests allow some eight typical sizes.
LEAN = 1 / 6


class Spread(NamedTuple):
    scatter: Array  # the half-width of a uniform error of each element's own
    lean: Array | None  # an error that they all have, or all have with the other sign


def summed(claim: Claim, a: Array, b: Array, start: Array | None, multiplies: bool) -> tuple[Array, Spread]:
    """A plain run's a @ b + start, which is NaN where a partial sum could overflow, and its spread."""
    accumulator, n = claim.accumulator, a.shape[-1]
    sums, magnitudes = blas_matmul(a, b), blas_matmul(np.abs(a), np.abs(b))
    if start is not None:
        sums, magnitudes = sums + start, magnitudes + np.abs(start)
    farthest = (magnitudes + np.abs(sums)) / 2  # that a partial sum can go
    unit, is_narrow = accumulator.unit, accumulator.rounding.format.is_narrow
    left, right = _repeats(a, unit), _repeats(b.mT, unit).mT
    lean = None
    if is_narrow:  # the worst order would excuse anything, so this is a random one
        norms = _norms(a, b)
        one_signed = np.square(np.nan_to_num(sums / magnitudes))
        scatter = (np.abs(sums) + norms) * np.sqrt(1 + np.maximum(left, right) * one_signed)
    else:
        scatter = farthest * np.sqrt(1 + np.minimum(left, right) if multiplies else 1 + left)
    scatter *= 0.5 * unit * np.sqrt(n + 1)
    arithmetic = claim.arithmetic
    reads_narrow = arithmetic.format.is_narrow or arithmetic.activations or arithmetic.weights
    if multiplies and reads_narrow and not is_narrow and n > _SAMPLED_TERMS:  # a tensor core's sums truncate
        lean = sums * (LEAN * 0.5 * n * unit)
    scatter += np.minimum(magnitudes, n * accumulator.tiny) / 2
    is_special = multiplies and (claim.product or arithmetic.has_core or arithmetic.unquantised)
    if is_narrow or is_special or not accumulator.nearest:
        errors, norms = _errors_of_the_unit(claim, a, b, start, sums), _norms(a, b)
        product = claim.product.unit if multiplies and claim.product else 0
        scatter = np.hypot(scatter, norms * np.hypot(2 * _usual(errors / norms), product))
        sums, lean = sums + errors, 1.5 * LEAN * errors + (0 if lean is None else lean)
    sums[farthest > 0.98 * min(accumulator.largest, (claim.product or accumulator).largest)] = np.nan
    return sums, Spread(_finite(scatter, a.dtype), None if lean is None else _finite(lean, a.dtype))


def _finite(x: Array, dtype: np.dtype) -> Array:
    return np.asarray(np.where(np.isfinite(x), x, 0), dtype, order="C")


def _norms(a: Array, b: Array) -> Array:
    return np.sqrt(blas_matmul(np.square(a, dtype=np.float64), np.square(b, dtype=np.float64)))


def _errors_of_the_unit(claim: Claim, a: Array, b: Array, start: Array | None, sums: Array) -> Array:
    """Measured on the emulator, which so stands for every matrix unit and every scaled format."""
    first = None if start is None else np.broadcast_to(start, sums.shape).astype(np.float32)
    return (
        multiply_matrices(a.astype(np.float32), b.astype(np.float32), first, claim.arithmetic) - sums
    ).astype(a.dtype)


def _usual(ratios: Array) -> Array:
    """The larger of the root mean squares of an element's row and column."""
    squares = np.square(_finite(ratios, ratios.dtype))
    rows, columns = (squares.sum(axis, keepdims=True) / max(squares.shape[axis], 1) for axis in (-1, -2))
    return np.sqrt(np.maximum(rows, columns))


def _repeats(x: Array, unit: float) -> Array:
    """For each row, with how many others a value is equal, as finely as their sum can tell."""
    n = x.shape[-1]
    if n <= _FEW_TERMS:
        return np.full((*x.shape[:-1], 1), n / 2, x.dtype)
    sample = np.abs(x[..., np.random.default_rng(0).permutation(n)[:_SAMPLED_TERMS]])
    count, places = sample.shape[-1], np.arange(sample.shape[-1])
    steps = np.rint(sample / (2 * unit * n * sample.mean(-1, keepdims=True)))
    steps = np.sort(np.where(sample > 0, steps, np.nan))
    firsts = np.maximum.accumulate(np.where(np.diff(steps, prepend=np.nan) == 0, 0, places), -1)
    return ((places - firsts).sum(-1, keepdims=True) * (2 * (n - 1) / count / (count - 1))).astype(x.dtype)
