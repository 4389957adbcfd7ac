"""Cases of the reductions and of CumSum."""

from functools import partial

import numpy as np

from fakelowp.strategies.sketch import NEVER, Drawn, Layer, Probe, Sketch, cases, probes

RANKS = (1, 2, 2, 2, 3, 3, 4)
_OF_ANY_SIZE = ("ReduceSum", "ReduceMax", "ReduceMin", "ReduceSumSquare", "ReduceL1", "ReduceL2")


def _reduce(op: str, s: Sketch, x: Drawn) -> Drawn:
    which = s.pick("axes", ("one",) * 10 + ("two",) * 3 + ("all",) * 2 + ("none",))
    which = "one" if s.room and op == "ReduceProd" else which
    axes = [s.axis(x)] if which in ("one", "two") else []
    if which == "two" and x.rank > 1:
        axes.append((axes[0] + s.pick("second axis", range(1, x.rank))) % x.rank)
        if x.rank > 3 and s.rarely("third axis", 3):
            axes.append(min(set(range(x.rank)) - {axis % x.rank for axis in axes}))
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


def _cumulative_sum(s: Sketch, x: Drawn) -> Drawn:
    axis = s.constant("axis", s.axis(x), np.int64)
    return s.add("CumSum", [x, axis], x.shape, **s.attributes(exclusive=(None, 1), reverse=(None, 1)))


cases.update(
    {
        **{op: Layer(partial(_reduce, op), RANKS) for op in (*_OF_ANY_SIZE, "ReduceLogSumExp")},
        # The reference takes the terms of this and of CumSum one by one.
        "ReduceProd": Layer(partial(_reduce, "ReduceProd"), RANKS, most=300),
        "ReduceLogSum": Layer(partial(_reduce, "ReduceLogSum"), RANKS, positive=True),
        # ONNX leaves the mean of nothing undefined.
        "ReduceMean": Layer(partial(_reduce, "ReduceMean"), RANKS, empty=NEVER),
        "CumSum": Layer(_cumulative_sum, RANKS, most=4097),
    }
)
probes.update(
    {
        "ReduceSum": Probe(((64, 70),), 70, as_product=lambda a, b: {"x": a[:, None].astype("f8") * b.T}),
        "ReduceMean": Probe(((64, 70),), 70, long=(16, 2071)),
    }
)
