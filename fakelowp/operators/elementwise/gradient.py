"""Gradients of the elementwise operators."""

import math

from fakelowp.operators.backward import Backward, gradient


def gaussian(b: Backward, exponent: float, scale: float) -> str:
    return b("Mul", b("Exp", b("Mul", b("Mul", b.x, b.x), exponent)), scale)


def _one_less_square(b: Backward) -> str:
    return b("Mul", b("Sub", 1.0, b.x), b("Add", 1.0, b.x))


gradient.update(
    {
        "Add": lambda b: b.broadcast_back(b.dy, b.dy),
        "Sum": lambda b: b.broadcast_back(*[b.dy] * len(b.inputs)),
        "Sub": lambda b: b.broadcast_back(b.dy, b("Neg", b.dy)),
        "Mul": lambda b: b.broadcast_back(b("Mul", b.dy, b.inputs[1]), b("Mul", b.dy, b.x)),
        "Div": lambda b: b.broadcast_back(
            b("Div", b.dy, b.inputs[1]), b("Neg", b("Mul", b.dy, b("Div", b.y, b.inputs[1])))
        ),
        "Neg": lambda b: [b("Neg", b.dy)],
        "Abs": lambda b: b.times_dy(b("Sign", b.x)),
        "Sqrt": lambda b: [b("Div", b.dy, b("Mul", b.y, 2.0))],
        "Reciprocal": lambda b: b.times_dy(b("Neg", b("Mul", b.y, b.y))),
        "Exp": lambda b: b.times_dy(b.y),
        "Log": lambda b: [b("Div", b.dy, b.x)],
        "Sin": lambda b: b.times_dy(b("Cos", b.x)),
        "Cos": lambda b: b.times_dy(b("Neg", b("Sin", b.x))),
        "Atan": lambda b: [b("Div", b.dy, b("Add", b("Mul", b.x, b.x), 1.0))],
        "Tan": lambda b: b.times_dy(b("Add", b("Mul", b.y, b.y), 1.0)),
        "Asin": lambda b: [b("Div", b.dy, b("Sqrt", _one_less_square(b)))],
        "Acos": lambda b: [b("Div", b("Neg", b.dy), b("Sqrt", _one_less_square(b)))],
        "Sinh": lambda b: b.times_dy(b("Cosh", b.x)),
        "Cosh": lambda b: b.times_dy(b("Sinh", b.x)),
        "Asinh": lambda b: [b("Div", b.dy, b("Sqrt", b("Add", b("Mul", b.x, b.x), 1.0)))],
        "Acosh": lambda b: [b("Div", b.dy, b("Sqrt", b("Neg", _one_less_square(b))))],
        "Atanh": lambda b: [b("Div", b.dy, _one_less_square(b))],
        "Expm1": lambda b: b.times_dy(b("Add", b.y, 1.0)),
        "Log1p": lambda b: [b("Div", b.dy, b("Add", b.x, 1.0))],
        "Erf": lambda b: b.times_dy(gaussian(b, -1.0, 2 / math.sqrt(math.pi))),
        "Tanh": lambda b: b.times_dy(b("Sub", 1.0, b("Mul", b.y, b.y))),
    }
)
