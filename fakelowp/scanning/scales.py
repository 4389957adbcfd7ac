"""The scale at which each value of an output is judged: the largest magnitude among its peers.

One output may hold several quantities, such as boxes and scores, or logits and a mask. Judged against the
largest of all, the small ones could be ruined unnoticed. Judged against itself, any value that happens to
lie near zero would raise an alarm. docs/scan.md states the rules.
"""

import math
from collections.abc import Iterator

import numpy as np

from fakelowp.scanning.measures import relative_error

_APART = 16  # how many times smaller than the rest a row or a cluster must be
_PEERS = 16  # the fewest values that give a row a scale of its own
_DENSE = 0.75  # of the values up to _APART times a cluster's largest, the share that must be in it
_PART_CHANCE, _CLUSTER_CHANCE = 0.05, 1e-4  # values likelier than this to be so small by chance are no group

# Beside values of 1 or more, no scale is smaller than these. Rows and clusters are only inferred, and may
# be the tail of a Softmax or a Gelu, whose error is that of rounding numbers near 1.
_PART_FLOOR, _INFERRED_FLOOR_ULPS = 2.0**-10, 128


class Scales:
    """`each` has every value's scale. The values are those of fp32."""

    def __init__(self, values: np.ndarray, ulp: float, parts: np.ndarray | None = None) -> None:
        """`ulp` is the format's spacing at 1. `parts` numbers the tensor that each value was copied from."""
        sizes = np.where(np.isfinite(values), np.abs(values), 0).astype(np.float64)
        largest = float(sizes.max(initial=0)) or 1.0
        unit = min(largest, 1.0)
        known = np.full(sizes.shape, largest)
        if parts is not None and sizes.any():
            known = np.maximum(_part_scales(sizes, parts), _PART_FLOOR * unit)
        relative = sizes / known
        rows = _row_scales(relative)
        # What a row explains must not make a cluster, or boxes that lie near zero would be judged as scores.
        rest = rows == 1
        clusters = [*_clusters(np.sort(relative[rest & (relative > 0)]))]
        edges = np.array([*(edge for edge, _ in clusters), 1.0])
        inferred = np.where(rest, edges[np.searchsorted(edges, relative)], rows)
        # A group that is only just apart may be a quiet channel of one quantity, so it comes in by degrees.
        inferred = np.maximum(inferred, (_APART * inferred) ** 2)
        floor = min(_INFERRED_FLOOR_ULPS * ulp, 1.0) * unit
        self.each = np.minimum(known, np.maximum(known * inferred, floor))
        self._values, self._known = values, known
        self._clustered = np.flatnonzero(rest & (self.each < known))
        expected = sum(strays for _, strays in clusters)
        self._strays = min(int(2 * expected + 3 * math.sqrt(expected)), self._clustered.size // 4)

    def error(self, got: np.ndarray) -> float:
        """The larger of the relative errors as the values stand, and with each divided by its scale."""
        error, scale = relative_error(got, self._values), self.each.flatten()
        if np.all(scale == scale.max(initial=0)):
            return error
        got, values = got.ravel(), self._values.ravel()
        if self._strays:
            # Some of a cluster are larger values that lie near zero, and bring the larger values' error.
            errors = (np.abs(got - values) / scale)[self._clustered]
            worst = self._clustered[np.argpartition(errors, -self._strays)[-self._strays :]]
            scale[worst] = self._known.ravel()[worst]
        return max(error, relative_error(got / scale, values / scale))


def _part_scales(sizes: np.ndarray, parts: np.ndarray) -> np.ndarray:
    counts = np.bincount(parts.ravel())
    peaks = np.zeros(counts.size)
    np.maximum.at(peaks, parts.ravel(), sizes.ravel())
    chance = (peaks / peaks.max()) ** counts * np.count_nonzero(counts)
    return np.where((peaks > 0) & (chance < _PART_CHANCE), peaks, peaks.max())[parts]


def _row_scales(sizes: np.ndarray) -> np.ndarray:
    """Sizes are at most 1. A row runs along one axis, or along all but one."""
    result, axes = np.ones(sizes.shape), range(sizes.ndim)
    for along in {*((axis,) for axis in axes), *(tuple(k for k in axes if k != axis) for axis in axes)}:
        if math.prod(sizes.shape[axis] for axis in along) >= _PEERS:
            peaks = sizes.max(along, keepdims=True)
            apart = (peaks * _APART <= 1) & (np.count_nonzero(sizes, along, keepdims=True) >= _PEERS)
            result = np.minimum(result, np.where(apart, peaks, 1))
    return result


def _clusters(ordered: np.ndarray) -> Iterator[tuple[float, float]]:
    """For each cluster but the last, in rising order: its largest size, and the strays to expect in it.

    Values that only happen to be near zero lie evenly, so few are below a size and many are just above it.
    """
    within = np.searchsorted(ordered, ordered * _APART, side="right")
    within = within[within < ordered.size]
    below = np.arange(1, within.size + 1)
    log_ways = np.minimum(within * math.log(2), (within - below) * np.log(within))
    log_chance = log_ways + below * np.log(ordered[: within.size] / ordered[within])
    density = np.where(log_chance < math.log(_CLUSTER_CHANCE), below / within, 0)
    if density.max(initial=0) >= _DENSE:
        count = density.size - int(np.argmax(density[::-1]))
        yield from _clusters(ordered[:count])
        yield float(ordered[count - 1]), float(within[count - 1] - count) / (_APART - 1)
        yield from _clusters(ordered[count:])
