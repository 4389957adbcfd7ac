"""Gradients of the activations."""

import math

from fakelowp.errors import Unsupported
from fakelowp.operators.backward import Backward, gradient
from fakelowp.operators.elementwise.gradient import gaussian


def _gelu(b: Backward) -> list[str]:
    if b.settings["approximate"] != "none":
        raise Unsupported("there is no gradient rule for Gelu with approximate=tanh")
    below = b("Mul", b("Add", b("Erf", b("Mul", b.x, math.sqrt(0.5))), 1.0), 0.5)
    return b.times_dy(b("Add", below, b("Mul", b.x, gaussian(b, -0.5, 1 / math.sqrt(2 * math.pi)))))


def _swish(b: Backward) -> list[str]:
    scaled = b("Mul", b.x, b.settings["alpha"])
    gate = b("Sigmoid", scaled)
    return b.times_dy(b("Mul", gate, b("Add", b("Mul", scaled, b("Sub", 1.0, gate)), 1.0)))


def _row_sum(b: Backward, name: str) -> str:
    return b("ReduceSum", name, [b.settings["axis"]], keepdims=1)


gradient.update(
    {
        "Sigmoid": lambda b: b.times_dy(b("Mul", b.y, b("Sub", 1.0, b.y))),
        "Softplus": lambda b: b.times_dy(b("Sigmoid", b.x)),
        "Relu": lambda b: [b.above_zero(b.dy, 0.0)],
        "LeakyRelu": lambda b: [b.above_zero(b.dy, b("Mul", b.dy, b.settings["alpha"]))],
        "Elu": lambda b: [b.above_zero(b.dy, b("Mul", b.dy, b("Add", b.y, b.settings["alpha"])))],
        "PRelu": lambda b: b.broadcast_back(
            b.above_zero(b.dy, b("Mul", b.dy, b.inputs[1])), b.above_zero(0.0, b("Mul", b.dy, b.x))
        ),
        "Gelu": _gelu,
        "Swish": _swish,
        "Softmax": lambda b: [b("Mul", b.y, b("Sub", b.dy, _row_sum(b, b("Mul", b.dy, b.y))))],
        "LogSoftmax": lambda b: [b("Sub", b.dy, b("Mul", b("Exp", b.y), _row_sum(b, b.dy)))],
    }
)
