"""Operators that work element by element."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fakelowp.strategies.sketch import Builder, Layer, Sketch, Tensor
from fakelowp.strategies.values import Shape

# Each unary operator, with the values to try for its attributes.
_UNARY: dict[str, dict[str, Sequence[Any]]] = {
    **{op: {} for op in ("Neg", "Abs", "Sign", "Floor", "Ceil", "Round", "Reciprocal", "Sqrt", "Exp", "Log")},
    **{op: {} for op in ("Tanh", "Erf", "Sin", "Cos", "Relu", "Sigmoid", "HardSwish", "Softplus")},
    "Softsign": {},
    "Mish": {},
    "LeakyRelu": {"alpha": (None, 0.5, 0.1, 0.0, -1.7)},
    "Elu": {"alpha": (None, 0.5, 1.3)},
    "Selu": {"alpha": (None, None, 1.3), "gamma": (None, None, 0.7)},
    "HardSigmoid": {"alpha": (None, 0.25, 1 / 6), "beta": (None, 0.3)},
    "Swish": {"alpha": (None, None, None, 1.702)},
    "Gelu": {"approximate": (None, "tanh")},
    "Logit": {"epsilon": (None, None, 1e-3, 0.1)},
}
_POSITIVE = ("Sqrt", "Log", "Logit", "Pow")


def unary(op: str, s: Sketch, x: Tensor) -> Tensor:
    return s.add(op, [x], x.shape, **s.attributes(**_UNARY[op]))


def broadcast_shape(s: Sketch, label: str, shape: Shape) -> Shape:
    """A shape that broadcasts to `shape`: most often that very one."""
    if not s.rarely(f"{label} is broadcast"):
        return shape
    rank = s.pick(f"{label} rank", range(len(shape), -1, -1))
    return tuple(1 if s.rarely(f"{label} lacks {axis}", 3) else shape[axis] for axis in range(-rank, 0))


def binary(op: str, s: Sketch, x: Tensor) -> Tensor:
    shape = broadcast_shape(s, "b", x.shape)
    if x.shape[-1:] == (1,) and s.rarely("both are broadcast"):
        shape = (*shape[:-1], s.size("columns", beside=x.size))
    pair = [x, s.operand("b", shape)]
    return s.add(op, pair[::-1] if s.rarely("swapped", 3) else pair, np.broadcast_shapes(x.shape, shape))


def _variadic(op: str, s: Sketch, x: Tensor) -> Tensor:
    count = s.pick("inputs", (1, 2, 2, 3, 3, 4, 5, 9))
    broadcast = s.rarely("broadcast", 4)
    labels = [f"x{position}" for position in range(1, count)]
    others = [s.operand(name, broadcast_shape(s, name, x.shape) if broadcast else x.shape) for name in labels]
    return s.add(op, [x, *others], x.shape)


def _pow(s: Sketch, x: Tensor) -> Tensor:
    exponent = s.pick("exponent", (2.0, 2.0, 3.0, 0.5, -1.0, -0.5, 0.0, 1.0, 1.7, None, None, None))
    if exponent is None:
        return s.add("Pow", [x, s.parameter("b", broadcast_shape(s, "b", x.shape))], x.shape)
    return s.add("Pow", [x, s.weight("exponent", np.asarray(exponent, s.dtype))], x.shape)


def _clip(s: Sketch, x: Tensor) -> Tensor:
    limits = np.sort(s.values("limits", (2,)).astype(np.float64)).astype(s.dtype)
    low, high = (
        None if s.rarely(f"no {label}", 4) else s.weight(label, limit)
        for label, limit in zip(("min", "max"), limits, strict=True)
    )
    return s.add("Clip", [x, low, high], x.shape)


def per_channel(x: Tensor) -> Shape:
    return (x.shape[1], *(1,) * (x.rank - 2))


def _prelu(s: Sketch, x: Tensor) -> Tensor:
    by_channel = x.rank > 1 and not s.rarely("any slope shape")
    shape = per_channel(x) if by_channel else broadcast_shape(s, "slope", x.shape)
    return s.add("PRelu", [x, s.parameter("slope", shape)], x.shape)


BUILDERS: dict[str, Builder] = {
    **{op: Layer(partial(unary, op), positive=op in _POSITIVE, unary=True) for op in _UNARY},
    **{op: Layer(partial(binary, op)) for op in ("Add", "Sub", "Mul", "Div")},
    **{op: Layer(partial(_variadic, op)) for op in ("Sum", "Mean", "Max", "Min")},
    "Pow": Layer(_pow, positive=True),
    "Clip": Layer(_clip, unary=True),
    "PRelu": Layer(_prelu),
    "Sqr": Layer(lambda s, x: s.add("Mul", [x, x], x.shape), unary=True),
}
