"""Faults that no profile can express.

A faulty kernel takes a step and its inputs, and returns None where it computes what the reference does.
"""

from dataclasses import replace

import numpy as np

from fakelowp.profiles import Rounding, parse_format
from fakelowp.reference import ReferenceEngine

_ENGINE = ReferenceEngine()
_VECTOR = 16


class Call:
    def __init__(self, step, inputs):
        self.step, self.inputs, self.node, self.arithmetic = step, inputs, step.node, step.arithmetic


def _right(call, inputs=None, **attributes):
    step = replace(call.step, attributes={**call.step.attributes, **attributes})
    return list(_ENGINE.compute(step, inputs or call.inputs, None))


def _inputs(call):
    return [_ENGINE.round(x, call.arithmetic.for_input(), call.step) for x in call.inputs]


def _result(call, values, **changes):
    return _ENGINE.round(np.asarray(values), replace(call.arithmetic.for_results, **changes), call.step)


def _tail(array):
    """The elements after the last whole vector, if there is one."""
    places = np.arange(array.size).reshape(array.shape)
    return (places >= array.size // _VECTOR * _VECTOR) & (array.size > _VECTOR)


def _batch_norm(call, deviation_of, product_of):
    x, *parameters = _inputs(call)
    scale, bias, mean, var = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in parameters)
    alpha = scale / deviation_of(var, np.float32(call.node.attributes.get("epsilon", 1e-5)))
    exact = x.astype(np.float64) * _result(call, alpha) + _result(call, bias - alpha * mean)
    return _result(call, product_of(exact)) + np.float32(0)


def batch_norm_by_fp32(call):
    return _batch_norm(call, lambda var, epsilon: np.sqrt(var + epsilon), np.float32)


def epsilon_outside(call):
    return _batch_norm(call, lambda var, epsilon: np.sqrt(var) + epsilon, np.float64)


def fma_by_fp32(call):
    a, b = _inputs(call)
    if a.ndim < 2 or b.ndim < 2 or not a.shape[-1]:
        return None
    total = np.float16(0)
    for k in range(a.shape[-1]):
        total = (a[..., k : k + 1] * b[..., k : k + 1, :] + total).astype(np.float16)
    return total.astype(np.float32)


def inputs_rounded_twice(call):
    on_the_way = Rounding(parse_format("e8m15"))  # a 24-bit bus
    return _right(call, [_ENGINE.round(x, on_the_way, call.step) for x in call.inputs])


def tail_skipped(call):
    [y] = _right(call)
    return np.where(_tail(y), 0, y)


def tail_unsaturated(call):
    [y], (a, b) = _right(call), _inputs(call)
    return np.where(_tail(y), _result(call, a * b, overflow="inf"), y)


def terms_tail_skipped(call):
    a, b = call.inputs
    return _right(call, [np.where(_tail(np.empty(a.shape[-1])), 0, a), b])


def long_sum_cut(call):
    x, *others = call.inputs
    for axis in range(x.ndim):
        x = np.where(np.indices(x.shape, sparse=True)[axis] < 2048, x, 0)
    return _right(call, [x, *others])


def empty_sum_unwritten(call):
    return None if call.inputs[0].shape[-1] else np.full_like(_right(call)[0], 7)


def ignoring(attribute):
    def kernel(call):
        attributes = {name: value for name, value in call.node.attributes.items() if name != attribute}
        return _right(call, **replace(call.node, attributes=attributes).settings)

    return kernel


def zero_unsigned(call):
    return _right(call)[0] + np.float32(0)


def nan_lost(call):
    return _right(call, [np.where(np.isnan(x), -np.inf, x) for x in call.inputs])


def wrong_entry(bits):
    def kernel(call):
        [y], [x] = _right(call), _inputs(call)
        neighbour = np.nextafter(y.astype(np.float16), np.float16(0))
        return np.where(x == np.uint16(bits).view(np.float16), neighbour, y)

    return kernel


def halves_away(call):
    [x] = _inputs(call)
    return np.copysign(np.floor(np.abs(x) + np.float32(0.5)), x)


def by_reciprocal(call):
    a, b = _inputs(call)
    return _result(call, a * _result(call, 1 / b)) if b.size < a.size else None


def softmax_unshifted(call):
    [y], [x] = _right(call), _inputs(call)
    overflowed = np.isinf(np.exp(x)).any(axis=call.node.attributes["axis"], keepdims=True)
    return np.where(overflowed, np.float32(np.nan), y)


def stale_segment(call):
    [y] = _right(call)
    for segment in np.flatnonzero(call.inputs[2][1:] == 0):
        y[segment + 1] = y[segment]
    return y


def fused_multiply_add(call):
    if "fused" not in call.node.attributes:
        return None
    a, b, c = _inputs(call)
    return _result(call, a.astype(np.float64) * b + c)


def _producer(graph, node, op):
    producer = graph.producers.get(node.inputs[0])
    return producer if producer and producer.op == op else None


def fuse_mul_add(graph):
    def fused(node):
        product = node.op == "Add" and _producer(graph, node, "Mul")
        inputs = product and (*product.inputs, node.inputs[1])
        return replace(node, op="Sum", inputs=inputs, attributes={"fused": 1}) if product else node

    return replace(graph, nodes=tuple(map(fused, graph.nodes)))


def relu_in_place(graph):
    """Whoever reads the Relu's input after it, the caller included, gets its output."""
    nodes, overwritten = [], {}
    for node in graph.nodes:
        nodes.append(replace(node, inputs=tuple(overwritten.get(name, name) for name in node.inputs)))
        if node.op == "Relu":
            overwritten[node.inputs[0]] = node.outputs[0]
    for name in overwritten.keys() & set(graph.outputs):
        position = next(i for i, node in enumerate(nodes) if name in node.outputs)
        outputs = tuple(f"{each}.before" if each == name else each for each in nodes[position].outputs)
        relu = replace(nodes[position], op="Relu", inputs=(f"{name}.before",), outputs=(name,), attributes={})
        nodes[position : position + 1] = [replace(nodes[position], outputs=outputs), relu]
    return replace(graph, nodes=tuple(nodes))


def reshape_ignores_transpose(graph):
    """The Transpose only set strides, and the Reshape takes the buffer to be contiguous."""

    def rewired(node):
        transpose = node.op == "Reshape" and _producer(graph, node, "Transpose")
        return replace(node, inputs=(transpose.inputs[0], node.inputs[1])) if transpose else node

    return replace(graph, nodes=tuple(map(rewired, graph.nodes)))
