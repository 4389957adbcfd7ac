"""The Reduce operators and CumSum."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fakelowp.emulator.folds import fold
from fakelowp.emulator.steps import Steps, lowers
from fakelowp.emulator.sums import average, chain, largest, total
from fakelowp.emulator.tensors import ZERO, Tensor, apply, literal
from fakelowp.graph.shapes import axes_of, axis_of

Axes = Sequence[int]


def _sum_of_squares(s: Steps, x: Tensor, axes: Axes) -> Tensor:
    return s.named("sum", total(s, s.named("square", s.mul(x, x)), axes))


def _extreme(primitive: str, start: float, s: Steps, x: Tensor, axes: Axes) -> Tensor:
    def better(best: Tensor, other: Tensor) -> Tensor:
        ieee = apply(primitive, best, other)
        return (
            apply("select", apply("equal", best, other), best, ieee)
            if s.arithmetic.maximum == "glow"
            else ieee
        )

    return chain(s, x, axes, better, start)


def _log_sum_exp(s: Steps, x: Tensor, axes: Axes) -> Tensor:
    peak = largest(s, x, axes)
    shift = s.kept("shift", s.where_less(apply("absolute", peak), literal(math.inf), peak, ZERO))
    return s.add(s.function("log", s.named("sum", total(s, s.function("exp", s.sub(x, shift)), axes))), shift)


_FORMULAS: dict[str, Callable[[Steps, Tensor, Axes], Tensor]] = {
    "ReduceSum": lambda s, x, axes: s.named("sum", total(s, x, axes)),
    "ReduceMean": average,
    "ReduceMax": partial(_extreme, "maximum", -math.inf),
    "ReduceMin": partial(_extreme, "minimum", math.inf),
    "ReduceProd": lambda s, x, axes: chain(s, x, axes, s.mul, 1, s.arithmetic.for_steps),
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda s, x, axes: s.named("sum", total(s, apply("absolute", x), axes)),
    "ReduceL2": lambda s, x, axes: s.sqrt(_sum_of_squares(s, x, axes)),
    "ReduceLogSum": lambda s, x, axes: s.function("log", s.named("sum", total(s, x, axes))),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce(
    name: str, s: Steps, x: Tensor, axes: Tensor | None = None, *, keepdims: int, noop_with_empty_axes: int
) -> Tensor:
    every = range(x.ndim)
    reduced = sorted(axes_of(axes.array() if axes else (), x.ndim)) or (() if noop_with_empty_axes else every)
    kept = [axis for axis in every if axis not in reduced]
    rows = x.transpose([*kept, *reduced]).reshape(
        [math.prod(x.shape[at] for at in each) for each in (kept, reduced)]
    )
    shape = [x.shape[axis] if axis in kept else 1 for axis in (every if keepdims else kept)]
    return s.result(_FORMULAS[name](s, rows, [1])).reshape(shape)


for _name in _FORMULAS:
    lowers(_name)(partial(_reduce, _name))


@lowers("CumSum")
def cumulative_sum(s: Steps, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    along, sums = axis_of(axis.array().item(), x.ndim), s.arithmetic.for_sums
    x = x.moved(np.flip, along) if reverse else x
    running = fold(s, [x], [along], s.at(sums).add, totals=sums, running=True)
    running = running.moved(_delayed, along) if exclusive else running
    return s.result(s.step(running.moved(np.flip, along) if reverse else running))


def _delayed(array: np.ndarray, axis: int) -> np.ndarray:
    delayed = np.roll(array, 1, axis)
    delayed.swapaxes(0, axis)[:1] = 0
    return delayed
