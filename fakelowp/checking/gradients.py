"""Gradients for given output gradients: a backend's own, or those of a backward graph."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fakelowp.backends import Backend
from fakelowp.backends.protocol import abilities_of
from fakelowp.checking.programs import Compiled, blaming, private_feeds, profile_of, received
from fakelowp.errors import BackendFailure, Error, Unsupported
from fakelowp.frontends.feeds import by_name, checked_feeds
from fakelowp.graph import Graph, Tensors, TensorType
from fakelowp.graph.precision import is_mixed
from fakelowp.operators.backward import backward_of, gradient_name
from fakelowp.profiles.formats import format_of
from fakelowp.records import Trait


def float_outputs(graph: Graph) -> dict[str, TensorType]:
    """The outputs that can take a gradient. A normalisation's statistics cannot."""
    return {
        name: graph.types[name]
        for name in graph.outputs
        if format_of(graph.types[name].dtype) and (node := graph.producers.get(name))
        if name == node.outputs[0] or not node.has(Trait.NORMALISES)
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
        if node.has(Trait.WEIGHTED)
        for name in node.inputs
        if name in graph.constants and format_of(graph.constants[name].dtype)
    }
    inputs = {**graph.inputs, **{name: TensorType.of(array) for name, array in weights.items()}}
    constants = {name: array for name, array in graph.constants.items() if name not in weights}
    return replace(graph, inputs=inputs, constants=constants), feeds | weights


def gradients_on(backend: Backend, graph: Graph, feeds: Tensors, output_gradients: Tensors) -> Tensors:
    """Named as by `gradient_name`."""
    if own := abilities_of(backend).gradients:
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
    upstream = {name: f"{name}.upstream" for name in output_gradients}
    (nodes, constants), reached = backward_of(graph.nodes, graph.types, upstream, graph.inputs)
    backward = Graph(
        (*graph.nodes, *nodes),
        {**graph.inputs, **{given: graph.types[name] for name, given in upstream.items()}},
        tuple(map(gradient_name, reached)),
        {**graph.constants, **constants},
        graph.name,
        is_mixed(graph),
    ).pruned()
    feeds = feeds | {upstream[name]: array for name, array in output_gradients.items()}
    return backward, {name: feeds[name] for name in backward.inputs}
