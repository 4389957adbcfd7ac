"""Gradients for given output gradients: a backend's own, or those of a backward graph."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fakelowp.backends import Backend
from fakelowp.checking.running import Compiled, blaming, private_feeds, profile_of, received
from fakelowp.errors import BackendFailure, Error, Unsupported
from fakelowp.frontends.feeds import by_name, checked_feeds
from fakelowp.graph import Graph, Node, Tensors, TensorType
from fakelowp.graph.gradients import differentiable_inputs, gradient_nodes
from fakelowp.graph.precision import is_mixed
from fakelowp.profiles.formats import format_of

_WEIGHTED = ("Conv", "Gemm", "MatMul", "PRelu", "Normalization")


def gradient_name(name: str) -> str:
    return f"{name}.grad"


def float_outputs(graph: Graph) -> dict[str, TensorType]:
    """The outputs that can take a gradient. A normalisation's statistics cannot."""
    return {
        name: graph.types[name]
        for name in graph.outputs
        if format_of(graph.types[name].dtype) and (node := graph.producers.get(name))
        if name == node.outputs[0] or "Norm" not in node.op
    }


def checked_output_gradients(graph: Graph, given: Any) -> Tensors:
    """Takes what `feeds` may be. Outputs that are left out count as having a gradient of zero."""
    named, outputs = by_name(given), float_outputs(graph)
    if not (named and outputs):
        raise Error("comparing gradients needs a gradient for at least one floating-point output")
    wanted = {name: outputs[name] for name in named} if named.keys() <= outputs.keys() else outputs
    try:
        return checked_feeds(Graph((), wanted, ()), named)
    except Error as error:
        raise Error(f"in the output gradients, {error}".replace("input", "output")) from None


def with_weights_as_inputs(graph: Graph, feeds: Tensors) -> tuple[Graph, Tensors]:
    """Only inputs get gradients, and those of a module's weights matter as much."""
    weights = {
        name: graph.constants[name]
        for node in graph.nodes
        if any(part in node.op for part in _WEIGHTED)
        for name in node.inputs
        if name in graph.constants and format_of(graph.constants[name].dtype)
    }
    inputs = {**graph.inputs, **{name: TensorType.of(array) for name, array in weights.items()}}
    constants = {name: array for name, array in graph.constants.items() if name not in weights}
    return replace(graph, inputs=inputs, constants=constants), feeds | weights


def gradients_on(backend: Backend, graph: Graph, feeds: Tensors, output_gradients: Tensors) -> Tensors:
    """Named as by `gradient_name`."""
    if own := getattr(backend, "gradients", None):
        with blaming(backend, BackendFailure):
            results = received(backend, own(graph, private_feeds(backend, graph, feeds), output_gradients))
        return {gradient_name(name): array for name, array in results.items()}
    if not profile_of(backend):
        raise Unsupported(f"{backend.name} computes no gradients")
    backward, all_feeds = backward_case(graph, feeds, output_gradients)
    return dict(Compiled(backend, backward)(all_feeds))


def backward_case(
    graph: Graph, feeds: Tensors, output_gradients: Mapping[str, np.ndarray]
) -> tuple[Graph, Tensors]:
    """A graph of forward operators whose outputs are the inputs' gradients, and its feeds."""
    upstream = {f"{name}.upstream": array for name, array in output_gradients.items()}
    terms = defaultdict(list, {name: [f"{name}.upstream"] for name in output_gradients})
    nodes = list(graph.nodes)

    def total(name: str) -> str:
        nodes.append(
            Node("Sum" if terms[name][1:] else "Identity", tuple(terms[name]), (gradient_name(name),))
        )
        return gradient_name(name)

    varying = _reached_from(graph, [name for name, type in graph.inputs.items() if format_of(type.dtype)])
    for node in reversed(graph.nodes):
        if not any(terms[name] for name in node.outputs if name in varying):
            continue
        if any(terms[name] for name in node.outputs[1:]):
            raise Unsupported(f"there is no gradient rule for the later outputs of {node}")
        results = [""] * len(node.inputs)
        for position in differentiable_inputs(node, graph.types):
            if node.inputs[position] in varying:
                results[position] = f"{node.outputs[0]}.grad_of_input_{position}"
                terms[node.inputs[position]].append(results[position])
        nodes += gradient_nodes(node, graph.types, total(node.outputs[0]), results)
    outputs = tuple(total(name) for name in graph.inputs if terms[name])
    lifted = {node.outputs[0]: node.attributes["value"] for node in nodes if node.op == "Constant"}
    backward = Graph(
        tuple(node for node in nodes if node.op != "Constant"),
        {**graph.inputs, **{f"{name}.upstream": graph.types[name] for name in output_gradients}},
        outputs,
        {**graph.constants, **lifted},
        graph.name,
        is_mixed(graph),
    ).pruned()
    return backward, {name: (feeds | upstream)[name] for name in backward.inputs}


def _reached_from(graph: Graph, names: Collection[str]) -> set[str]:
    """The float tensors that depend on these."""
    reached = set(names)
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(name for name in node.outputs if name and format_of(graph.types[name].dtype))
    return reached
