"""Operators that work element by element."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fakelowp.strategies.sketch import Drawn, Layer, Probe, Sketch, cases, probes
from fakelowp.strategies.values import Shape

_FUNCTIONS: tuple[str, ...] = ("Neg", "Abs", "Sign", "Floor", "Ceil", "Round", "Reciprocal")
_FUNCTIONS += ("Exp", "Tanh", "Erf", "Sin", "Cos", "Atan")
_FUNCTIONS += ("Expm1", "Tan", "Asin", "Acos", "Sinh", "Cosh", "Asinh", "Atanh")


def unary(op: str, positive: bool = False, **options: Sequence[Any]) -> Layer:
    """`options` are the values to try for its attributes."""
    return Layer(
        lambda s, x: s.add(op, [x], x.shape, **s.attributes(**options)), positive=positive, unary=True
    )


def broadcast_shape(s: Sketch, label: str, shape: Shape) -> Shape:
    """A shape that broadcasts to `shape`: most often that very one."""
    if not s.rarely(f"{label} is broadcast"):
        return shape
    rank = s.pick(f"{label} rank", range(len(shape), -1, -1))
    return tuple(1 if s.rarely(f"{label} lacks {axis}", 3) else shape[axis] for axis in range(-rank, 0))


def binary(op: str, s: Sketch, x: Drawn) -> Drawn:
    shape = broadcast_shape(s, "b", x.shape)
    if x.shape[-1:] == (1,) and s.rarely("both are broadcast"):
        shape = (*shape[:-1], s.size("columns", beside=x.size))
    elif not (s.room or s.in_net) and x.rank < 5 and s.rarely("b is larger", 8):
        shape = (
            2,
            *(
                3 if size == 1 else own
                for size, own in zip(x.shape[x.rank - len(shape) :], shape, strict=True)
            ),
        )
        shape = (2, *[1] * (x.rank + 1 - len(shape)), *shape[1:])
    pair = [x, s.operand("b", shape)]
    return s.add(op, pair[::-1] if s.rarely("swapped", 3) else pair, np.broadcast_shapes(x.shape, shape))


def _variadic(op: str, s: Sketch, x: Drawn) -> Drawn:
    count = s.pick("inputs", (1, 2, 2, 3, 3, 4, 5, 9))
    broadcast = s.rarely("broadcast", 4)
    labels = [f"x{position}" for position in range(1, count)]
    others = [s.operand(name, broadcast_shape(s, name, x.shape) if broadcast else x.shape) for name in labels]
    return s.add(op, [x, *others], x.shape)


def _pow(s: Sketch, x: Drawn) -> Drawn:
    exponent = s.pick(
        "exponent", (2.0, 2.0, 3.0, 0.5, -1.0, -0.5, 0.0, 1.0, 1.7, 4.0, -2.0, None, None, None)
    )
    if exponent is None:
        return s.add("Pow", [x, s.parameter("b", broadcast_shape(s, "b", x.shape))], x.shape)
    return s.add("Pow", [x, s.weight("exponent", np.asarray(exponent, s.dtype))], x.shape)


def _clip(s: Sketch, x: Drawn) -> Drawn:
    limits = np.sort(s.values("limits", (2,)).astype(np.float64)).astype(s.dtype)
    low, high = (
        None if s.rarely(f"no {label}", 4) else s.weight(label, limit)
        for label, limit in zip(("min", "max"), limits, strict=True)
    )
    return s.add("Clip", [x, low, high], x.shape)


cases.update(
    {
        **{op: unary(op) for op in _FUNCTIONS},
        **{op: unary(op, positive=True) for op in ("Sqrt", "Log", "Log1p", "Acosh")},
        **{op: Layer(partial(binary, op)) for op in ("Add", "Sub", "Mul", "Div")},
        **{op: Layer(partial(_variadic, op)) for op in ("Sum", "Mean", "Max", "Min")},
        "Pow": Layer(_pow, positive=True),
        "Clip": Layer(_clip, unary=True),
        "Sqr": Layer(lambda s, x: s.add("Mul", [x, x], x.shape), unary=True),
    }
)
probes.update(dict.fromkeys(("Add", "Sub", "Mul", "Div"), Probe(((40, 40), (40,)))))
