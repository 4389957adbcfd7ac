"""Operators that move or select data. Between computing operators, they expose faults of layout."""

from functools import partial
from itertools import permutations
from math import prod

import numpy as np

from fakelowp.strategies.sketch import NEVER, Drawn, Layer, Sketch, cases
from fakelowp.strategies.values import Shape

_RANKS = (1, 2, 2, 3, 3, 4)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], size, *shape[axis + 1 :])


def _indices(s: Sketch, label: str, *numbers: int) -> Drawn:
    return s.constant(label, numbers, np.int64)


def permute(s: Sketch, x: Drawn, order: tuple[int, ...]) -> Drawn:
    return s.add("Transpose", [x], tuple(x.shape[axis] for axis in order), perm=order)


def swap_last_axes(s: Sketch, x: Drawn) -> Drawn:
    return permute(s, x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def reshape_to(s: Sketch, x: Drawn, shape: Shape) -> Drawn:
    return s.add("Reshape", [x, _indices(s, "shape", *shape)], shape, allowzero=None if x.size else 1)


def any_transpose(s: Sketch, x: Drawn) -> Drawn:
    return permute(s, x, s.pick("perm", list(permutations(range(x.rank)))[1:]))


def any_reshape(s: Sketch, x: Drawn) -> Drawn:
    rest, shape = x.size, []
    for axis in range(s.pick("new rank", _RANKS) - 1):
        shape.append(s.pick(f"factor {axis}", [size for size in range(1, 10) if rest % size == 0]))
        rest //= shape[-1]
    return reshape_to(s, x, (*shape, rest))


def _flatten(s: Sketch, x: Drawn) -> Drawn:
    axis = s.axis(x)
    return s.add("Flatten", [x], (prod(x.shape[:axis]), prod(x.shape[axis:])), axis=axis)


def _concat(s: Sketch, x: Drawn) -> Drawn:
    axis = s.axis(x)
    size = x.shape[axis] if s.rarely("equal parts") else s.size("other size", most=17)
    other = s.operand("b", _resized(x.shape, axis, size))
    parts = [x, other, *[x] * s.pick("more parts", (0, 0, 0, 1, 3) if not s.in_net else (0,))]
    return s.add("Concat", parts, _resized(x.shape, axis, sum(each.shape[axis] for each in parts)), axis=axis)


def _slice(s: Sketch, x: Drawn) -> Drawn:
    axis = s.axis(x)
    size = x.shape[axis]
    start, step = s.pick("start", range(min(size, 4))), s.pick("step", (1, 1, 2, 3, -1, -2))
    start, end = (size - 1 - start, -size - 1) if step < 0 else (start, size)
    if step > 0 and s.rarely("from the end", 3):
        start, end = start - size, -1 if size - start > 1 else 2**63 - 1
    bounds = {"starts": start, "ends": end, "axes": axis, "steps": step}
    shape = _resized(x.shape, axis, len(range(size)[start:end:step]))
    return s.add("Slice", [x, *(_indices(s, *bound) for bound in bounds.items())], shape)


def _split(s: Sketch, x: Drawn) -> Drawn:
    axis = s.axis(x)
    size = x.shape[axis]
    first = s.pick("first part", range(1, max(size, 2)))
    parts = (first, size - first) if size > 1 else (1,)
    inputs = [x, _indices(s, "parts", *parts)]
    return s.add("Split", inputs, _resized(x.shape, axis, first), also=("rest",)[: size - 1], axis=axis)


def _gather(s: Sketch, x: Drawn) -> Drawn:
    axis, count = s.axis(x), s.size("count", most=17, beside=x.size // min(x.shape) if s.room else 1)
    shape = ((count,), (), (2, count))[s.pick("indices' rank", (0, 0, 0, 1, 2) if not s.in_net else (0,))]
    indices = s.weight("indices", s.integers("indices", shape, 2 * x.shape[axis]) - x.shape[axis])
    at = axis % x.rank
    return s.add("Gather", [x, indices], (*x.shape[:at], *shape, *x.shape[at + 1 :]), axis=axis)


def _scatter(op: str, s: Sketch) -> Drawn:
    x, count = s.data("x", s.shape((1, 2, 3), most=9)), s.size("updates", most=33)
    shape = (count, *x.shape[1:])
    indices = s.integers("indices", (count, 1) if op == "ScatterND" else shape, 2 * x.shape[0]) - x.shape[0]
    inputs = [x, s.weight("indices", indices), s.parameter("updates", shape)]
    return s.add(op, inputs, x.shape, reduction=s.pick("reduction", ("add", "add", "mul", "max", "min")))


def _pad(s: Sketch, x: Drawn) -> Drawn:
    axis, mode = s.axis(x), s.pick("mode", (None, None, "edge", "reflect", "wrap"))
    widths = range(min(x.shape[axis], 4) if mode in ("reflect", "wrap") else 4)
    before, after = s.pick("before", widths), s.pick("after", widths)
    nothing = (0,) * x.rank
    pads = _indices(s, "pads", *_resized(nothing, axis, before), *_resized(nothing, axis, after))
    value = s.constant("value", s.values("value", ())) if not mode and s.rarely("has a value") else None
    return s.add("Pad", [x, pads, value], _resized(x.shape, axis, x.shape[axis] + before + after), mode=mode)


def _expand(s: Sketch, x: Drawn) -> Drawn:
    shape = (s.size("copies", most=3), *x.shape)
    return s.add("Expand", [x, _indices(s, "shape", *shape)], shape)


def _tile(s: Sketch, x: Drawn) -> Drawn:
    axis, copies = s.axis(x), s.size("copies", most=3)
    repeats = _indices(s, "repeats", *_resized((1,) * x.rank, axis, copies))
    return s.add("Tile", [x, repeats], _resized(x.shape, axis, x.shape[axis] * copies))


def _unsqueeze(s: Sketch, x: Drawn) -> Drawn:
    axis = s.pick("new axis", range(x.rank + 1))
    return s.add("Unsqueeze", [x, _indices(s, "axes", axis)], (*x.shape[:axis], 1, *x.shape[axis:]))


def _where(s: Sketch, x: Drawn) -> Drawn:
    other = s.operand("b", x.shape)
    predicate = s.pick("predicate", ("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"))
    return s.add("Where", [s.add(predicate, [x, other], x.shape, is_float=False), x, other], x.shape)


def _squeeze(s: Sketch) -> Drawn:
    shape = s.shape(_RANKS[:-1])
    axis = s.pick("axis", range(len(shape) + 1))
    return s.add(
        "Squeeze", [s.data("x", (*shape[:axis], 1, *shape[axis:])), _indices(s, "axes", axis)], shape
    )


def _triangle(s: Sketch, x: Drawn) -> Drawn:
    diagonal = s.constant("k", s.pick("k", (0, 1, -1, 2)), np.int64)
    return s.add("Trilu", [x, diagonal], x.shape, **s.attributes(upper=(None, 0)))


def _position_of(op: str, s: Sketch) -> Drawn:
    x = s.data("x", s.shape(_RANKS))
    axis = s.axis(x)
    attributes = s.attributes(select_last_index=(None, 1))
    return s.add(op, [x], _resized(x.shape, axis, 1), is_float=False, axis=axis, **attributes)


def _cast(s: Sketch) -> Drawn:
    x = s.data("x", s.shape(_RANKS, empty=slice(None)))
    # ONNX's codes for float32, float16 and bfloat16.
    return s.add("Cast", [x], x.shape, to=s.pick("to", (1, 10, 10, 16)))


cases.update(
    {
        "Transpose": Layer(any_transpose, _RANKS[1:]),
        "Flatten": Layer(_flatten, _RANKS),
        "Concat": Layer(_concat, _RANKS),
        "Where": Layer(_where),
        "Identity": Layer(lambda s, x: s.add("Identity", [x], x.shape), unary=True),
        "Trilu": Layer(_triangle, _RANKS[1:], most=65),
        "Squeeze": _squeeze,
        "Cast": _cast,
        **{op: partial(_scatter, op) for op in ("ScatterElements", "ScatterND")},
        **{op: partial(_position_of, op) for op in ("ArgMax", "ArgMin")},
        "Tile": Layer(_tile, _RANKS),
        **{op: Layer(apply, _RANKS[:-1]) for op, apply in (("Expand", _expand), ("Unsqueeze", _unsqueeze))},
        "Reshape": Layer(any_reshape, _RANKS, empty=NEVER),
        "Slice": Layer(_slice, _RANKS, empty=NEVER),
        "Split": Layer(_split, _RANKS, empty=NEVER),
        "Gather": Layer(_gather, _RANKS, empty=NEVER),
        "Pad": Layer(_pad, _RANKS, empty=NEVER),
    }
)
