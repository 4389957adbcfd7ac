"""Reductions, running sums and Softmax."""

from functools import partial

import numpy as np

from fakelowp.operators import COMPUTING
from fakelowp.strategies.sketch import NEVER, Builder, Layer, Sketch, Tensor

_RANKS = (1, 2, 2, 2, 3, 3, 4)


def _reduce(op: str, s: Sketch, x: Tensor) -> Tensor:
    which = s.pick("axes", ("one",) * 10 + ("two",) * 3 + ("all",) * 2 + ("none",))
    axes = [s.axis(x)] if which in ("one", "two") else []
    if which == "two" and x.rank > 1:
        axes.append((axes[0] + s.pick("second axis", range(1, x.rank))) % x.rank)
    reduced = range(x.rank) if which == "all" else [axis % x.rank for axis in axes]
    keepdims = s.pick("keepdims", (None, 0))
    kept = [axis for axis in range(x.rank) if keepdims is None or axis not in reduced]
    return s.add(
        op,
        [x, s.constant("axes", axes, np.int64) if axes else None],
        tuple(1 if axis in reduced else x.shape[axis] for axis in kept),
        keepdims=keepdims,
        noop_with_empty_axes=1 if which == "none" else None,
    )


def _cumulative_sum(s: Sketch, x: Tensor) -> Tensor:
    axis = s.constant("axis", s.axis(x), np.int64)
    return s.add("CumSum", [x, axis], x.shape, **s.attributes(exclusive=(None, 1), reverse=(None, 1)))


def softmax(op: str, s: Sketch, x: Tensor) -> Tensor:
    return s.add(op, [x], x.shape, axis=s.axis(x))


BUILDERS: dict[str, Builder] = {
    **{
        op: Layer(partial(_reduce, op), _RANKS, positive=op == "ReduceLogSum")
        for op in COMPUTING
        if op.startswith("Reduce")
    },
    # ONNX leaves the mean of nothing undefined.
    "ReduceMean": Layer(partial(_reduce, "ReduceMean"), _RANKS, empty=NEVER),
    "CumSum": Layer(_cumulative_sum, _RANKS),
    **{op: Layer(partial(softmax, op), _RANKS) for op in ("Softmax", "LogSoftmax")},
}
