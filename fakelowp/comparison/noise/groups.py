"""Tests of an answer's errors by row, column, tile and in all, against those of the noisy runs."""

from collections.abc import Iterator, Sequence
from functools import cache
from math import log, prod
from typing import NamedTuple

import numpy as np

from fakelowp.comparison.noise.jitter import Array

FALSE_ALARMS = 1e-6  # for each output, if the device's errors are like those of the runs

SLACK = 1.5  # a formula of a device's own may round twice as often
_CLIP = 6  # so that a few elements do not fail their group; they have a test of their own
_TESTS = 25  # three for each of eight ways to group, and that of single elements
_ENOUGH_RUNS = 32  # to know how many elements a group counts as
_AT_ONCE = 2**20  # elements

Block = tuple[int, int, int]  # a group's extent in matrices, rows and columns


class Excess(NamedTuple):
    """The group that stands out most."""

    surprise: float  # 1 where chance would give it once in 1 / FALSE_ALARMS outputs
    eventual: float  # the surprise if the figures stay as they are over all further runs
    where: tuple[slice, ...] = ()
    test: int = 0  # 0 for the size of the errors, 1 for a bias, 2 for a bias that follows the value's sign


def rarity(tests: int) -> float:
    """The -log p at which one of this many tests fails."""
    return log(_TESTS * max(tests, 1) / FALSE_ALARMS)


def as_matrices(x: Array, shape: tuple[int, ...]) -> Array:
    """Leading axes of `x` beyond `shape` stay."""
    *batch, rows, columns = (1, 1, *(size for size in shape if size != 1))
    return x.reshape(*x.shape[: x.ndim - len(shape)], prod(batch), rows, columns)


def _blocks(shape: Sequence[int]) -> list[Block]:
    b, r, c = shape
    tiles = ((1, min(r, size), min(c, size)) for size in (64, 16))
    blocks = dict.fromkeys([(b, r, c), (1, r, c), (1, 1, c), (b, 1, c), (1, r, 1), (b, r, 1), *tiles])
    return [block for block in blocks if prod(block) > 2]


def _totals(x: Array, blocks: list[Block]) -> Array:
    """Over the last three axes, with every group of every way to group along one."""

    @cache
    def reduced(extents: tuple[int, ...]) -> Array:
        if not extents:
            return x
        inner, axis = reduced(extents[1:]), -len(extents)
        if extents[0] == 1:
            return inner
        if extents[0] == inner.shape[axis]:
            return inner.sum(axis, keepdims=True)
        return np.add.reduceat(inner, np.arange(0, inner.shape[axis], extents[0]), axis)

    totals = np.concatenate([reduced(block).reshape(*x.shape[:-3], -1) for block in blocks], -1, dtype=float)
    reduced.cache_clear()  # which refers to itself
    return totals


def _moments(errors: Sequence[Array], inverse: Array, lever: Array, blocks: list[Block]) -> Iterator[Array]:
    step = max(_AT_ONCE // inverse.size, 1)
    for first in range(0, len(errors), step):
        z = np.array(errors[first : first + step]).reshape(-1, *inverse.shape) * inverse
        z = np.fmin(np.fmax(z, -_CLIP, dtype=np.float32), _CLIP) * (inverse > 0)
        yield _totals(np.array([z * z, z, z * lever]), blocks)


def worst_group(
    errors: Array,
    plain: Sequence[Array],
    runs: Sequence[Array],
    inverse: Array,
    lever: Array,
    floor: Array,
    most_runs: int,
) -> Excess:
    """`inverse` is 1 over each element's expected error, and 0 to leave it out.

    `lever` is how a wrong scale would show in it, and `floor` the bias that it may have, in expected errors.
    `plain` has the errors of runs that really round, whose bias any device may share.
    """
    if not (blocks := _blocks(inverse.shape)):
        return Excess(0, 0)
    moments = np.concatenate([*_moments([errors, *plain, *runs], inverse, lever, blocks)], 1)
    own, usual, drawn = moments[:, 0], moments[1:, 1 : 1 + len(plain)], moments[:, 1 + len(plain) :]
    weights = np.array([inverse > 0, lever * lever, floor, floor * np.abs(lever)], np.float32) * (inverse > 0)
    totals = _totals(weights, blocks)
    counts = np.maximum(totals[0], 1)

    # Errors that go together count as fewer, by how much their mean square varies from run to run.
    freedom = np.clip(1 / (drawn[0] / counts).var(0, ddof=1), 1, np.maximum(counts / 2, 1))
    f = np.maximum(own[0] / counts / SLACK**2 * (1 - 2 / len(runs)), 1)
    variances = np.maximum(np.square(drawn[1:]).mean(1), np.maximum(np.square(usual / 3).max(1), totals[:2]))
    t2 = np.maximum(np.abs(own[1:]) - totals[2:], 0) ** 2 / np.maximum(variances, 1e-30)
    grids = [
        [-(-size // extent) for size, extent in zip(inverse.shape, block, strict=True)] for block in blocks
    ]
    sizes = list(map(prod, grids))
    limits = np.repeat(list(map(rarity, sizes)), sizes)

    def surprise(count: int) -> Array:
        """By Chernoff's bounds on the tails of F and of t."""
        v = np.maximum(freedom * min(count / _ENOUGH_RUNS, 1), 1)
        size = v / 2 * ((count + 1) * np.log((count + f) / (count + 1)) - np.log(f))
        return np.vstack([size, count / 2 * np.log1p(t2 / count)]) / limits

    now = surprise(len(runs))
    # Too large an error says more than its bias does.
    test, at = np.unravel_index(now[:1].argmax() if now[0].max() > 1 else now.argmax(), now.shape)
    most = float(now[test, at])
    if not test and f[0] > max(f[at] / 2, 1):  # the rest is no better
        at = np.intp(0)
    way = int(np.searchsorted(np.cumsum(sizes), at, "right"))
    index = np.unravel_index(at - sum(sizes[:way]), grids[way])
    where = tuple(slice(int(i) * n, (int(i) + 1) * n) for i, n in zip(index, blocks[way], strict=True))
    return Excess(most, float(surprise(most_runs).max()), where, int(test))


def place(where: tuple[slice, ...], shape: tuple[int, ...]) -> str:
    """A block of `as_matrices`, as an index into the tensor itself."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    parts = [":" if size != 1 else "0" for size in shape]
    for axis, span in zip(axes[::-1][:2], where[::-1], strict=False):
        first, end, _ = span.indices(shape[axis])
        parts[axis] = (
            ":" if end - first == shape[axis] else str(first) if end == first + 1 else f"{first}:{end}"
        )
    if axes[:-2] and where[0].stop == where[0].start + 1:
        for axis, i in zip(
            axes, np.unravel_index(where[0].start, [shape[axis] for axis in axes[:-2]]), strict=False
        ):
            parts[axis] = str(i)
    return "overall" if all(parts[axis] == ":" for axis in axes) else f"at [{', '.join(parts)}]"
