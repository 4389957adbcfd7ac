"""The backward of built-in operators, written as forward nodes, so that any backend or bound can take it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fakelowp.errors import Unsupported
from fakelowp.graph.gradients.builder import Backward
from fakelowp.graph.gradients.rules import RULES
from fakelowp.graph.model import Node, TensorType


def _apply_rule(backward: Backward) -> list[str]:
    if backward.node.op not in RULES:
        raise Unsupported(f"there is no gradient rule for {backward.node.op}")
    return RULES[backward.node.op](backward)


def differentiable_inputs(node: Node, types: Mapping[str, TensorType]) -> list[int]:
    """The positions of the inputs that get a gradient. The types around the node must be known."""
    pairs = zip(node.inputs, _apply_rule(Backward(node, types, "dy")), strict=False)
    return [position for position, pair in enumerate(pairs) if all(pair)]


def gradient_nodes(
    node: Node, types: Mapping[str, TensorType], upstream: str, results: Sequence[str]
) -> list[Node]:
    """Nodes that take `upstream`, the gradient of the first output, to `results`, those of the inputs.

    A result of "" is not wanted. Constants come as Constant nodes, for the caller to lift out.
    """
    backward = Backward(node, types, upstream)
    needed = set(results)
    for result, gradient in zip(results, _apply_rule(backward), strict=False):
        if result:
            backward.nodes.append(Node("Identity", (gradient,), (result,)))
    kept = []
    for each in reversed(backward.nodes):
        if each.outputs[0] in needed:
            needed.update(each.inputs)
            kept.append(replace(each, module=node.module))
    return kept[::-1]
