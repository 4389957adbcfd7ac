"""Gradients of the sum and the mean."""

import math

from fakelowp.operators.backward import Backward, gradient


def spread_back(b: Backward) -> list[str]:
    shape, dy = b.shape(b.x), b.dy
    if any(b.inputs[1:]) and not b.settings["keepdims"]:
        dy = b("Unsqueeze", dy, b.inputs[1])
    if b.node.op != "ReduceSum" and 0 not in shape:
        dy = b("Mul", dy, math.prod(b.shape(b.y)) / math.prod(shape))
    return [b("Expand", dy, shape)]


gradient.update({"ReduceSum": spread_back, "ReduceMean": spread_back})
