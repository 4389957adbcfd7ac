"""Test cases for custom operators. Gradients are ordinary outputs, so they shrink and dump like any other."""

import warnings
import zlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fakelowp.errors import BackendFailure, Unsupported
from fakelowp.graph import Graph, Node, Tensors, TensorType
from fakelowp.graph.custom import CUSTOM_OPERATORS, DOMAIN
from fakelowp.library.baseline import BACKWARD_DOMAIN
from fakelowp.library.devices import has_cuda, sizes_of
from fakelowp.library.operator import LibraryOperator
from fakelowp.operators.backward import differentiable_inputs
from fakelowp.profiles.formats import format_of


def sweepable() -> dict[str, LibraryOperator]:
    """The operators that name a baseline. Where there is a GPU, `Op@cuda` is the CUDA kernel of `Op`."""
    found = {}
    for name, operator in CUSTOM_OPERATORS.items():
        if isinstance(operator, LibraryOperator) and operator.twin:
            found[name] = operator
            if len(operator.kernels) > 1 and has_cuda():
                found[f"{name}@cuda"] = replace(operator, kernels={"cuda": operator.kernels["cuda"]})
    return found


def as_custom(
    operator: LibraryOperator, graph: Graph, feeds: Mapping[str, np.ndarray]
) -> tuple[Graph, Tensors] | None:
    """A case of the baseline as a case of `operator`; None if the operator declines it."""
    assert operator.twin
    graph, nodes = graph.bound_to(feeds), []
    for node in graph.nodes:
        if node.op != operator.baseline or node.domain:
            nodes.append(node)
            continue
        attributes = operator.twin.custom_attributes(node, operator.attributes)
        if attributes is None or not _takes(operator, attributes, node, graph):
            return None
        attributes["seed"] = _checksum(feeds)
        if "cpu" not in operator.kernels:
            attributes["device"] = "cuda"
        outputs = node.outputs[: operator.outputs]
        nodes.append(replace(node, op=operator.name, outputs=outputs, attributes=attributes, domain=DOMAIN))
    lost = graph.producers.keys() - {name for node in nodes for name in node.outputs}
    if not any(node.is_custom for node in nodes) or any(
        name in lost for node in nodes for name in node.inputs
    ):
        return None
    outputs = tuple(name for name in graph.outputs if name not in lost)
    return with_backward(replace(graph, nodes=tuple(nodes), outputs=outputs), feeds)


def with_backward(graph: Graph, feeds: Mapping[str, np.ndarray]) -> tuple[Graph, Tensors]:
    """Makes each custom node that has a backward and a baseline give its inputs' gradients too.

    Each gets an output gradient of its own, as a new feed. A gradient is undefined at an infinity or a NaN,
    so feeds that hold one are left as they are.
    """
    graph, feeds = _without_unchecked_outputs(graph.bound_to(feeds)), dict(feeds)
    given = [*feeds.values(), *graph.constants.values()]
    with np.errstate(invalid="ignore"):
        if not all(np.isfinite(array).all() for array in given if format_of(array.dtype)):
            return graph, feeds
    nodes, inputs, outputs = [], dict(graph.inputs), list(graph.outputs)
    for node in graph.nodes:
        if not (positions := _checked_gradients(node, graph)):
            nodes.append(node)
            continue
        upstream, type = f"{node.outputs[0]}.gradient", graph.types[node.outputs[0]]
        gradients = [
            f"{node.outputs[0]}.gradient_of_input_{position}" if position in positions else ""
            for position in range(len(node.inputs))
        ]
        inputs[upstream], feeds[upstream] = type, _draw_gradient(upstream, type)
        outputs += filter(None, gradients)
        nodes.append(
            replace(
                node,
                inputs=(*node.inputs, upstream),
                outputs=(*gradients, *node.outputs),
                domain=BACKWARD_DOMAIN,
            )
        )
    return replace(graph, nodes=tuple(nodes), inputs=inputs, outputs=tuple(outputs)), feeds


def _without_unchecked_outputs(graph: Graph) -> Graph:
    """Drops results that a node's baseline lacks, such as a counter, unless other nodes read them."""
    nodes, dropped = [], set[str]()
    for node in graph.nodes:
        operator = _with_baseline(node)
        kept = operator.twin.plain(node).outputs if operator and operator.twin else node.outputs
        extra = [name for name in node.outputs[len(kept) :] if name]
        if extra and all(graph.uses[name] == graph.outputs.count(name) for name in extra):
            dropped.update(extra)
            node = replace(node, outputs=kept)
        nodes.append(node)
    for name in dropped.intersection(graph.outputs):
        warnings.warn(f"the output {name!r} has no baseline, so it is not checked", stacklevel=1)
    outputs = tuple(name for name in graph.outputs if name not in dropped)
    return replace(graph, nodes=tuple(nodes), outputs=outputs) if dropped else graph


def _with_baseline(node: Node) -> LibraryOperator | None:
    operator = CUSTOM_OPERATORS.get(node.op) if node.domain not in ("", BACKWARD_DOMAIN) else None
    return operator if isinstance(operator, LibraryOperator) and operator.twin else None


def _takes(operator: LibraryOperator, attributes: Mapping[str, object], node: Node, graph: Graph) -> bool:
    try:
        operator.output_types(attributes, [graph.types[name] if name else None for name in node.inputs])
    except Unsupported:
        return False
    except BackendFailure:  # it fails again when the case runs, and there it is a finding
        pass
    return True


def _checked_gradients(node: Node, graph: Graph) -> list[int]:
    """The positions of the inputs whose gradients both the operator and its baseline give."""
    operator = _with_baseline(node)
    if not (operator and operator.twin and any(node.outputs[:1])):
        return []
    if not operator.kernels[operator.device_of(node.attributes)].backward:
        return []
    names = filter(None, (*node.inputs, node.outputs[0]))
    if not all(graph.types[name].is_static for name in names):
        return []
    try:
        return differentiable_inputs(operator.twin.plain(node), graph.types)
    except Unsupported as reason:
        warnings.warn(f"the backward of {operator.name} is not checked: {reason}", stacklevel=1)
        return []


def _draw_gradient(name: str, type: TensorType) -> np.ndarray:
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(sizes_of(type)).astype(type.dtype)


def _checksum(feeds: Mapping[str, np.ndarray]) -> int:
    return zlib.crc32(b"".join(array.tobytes() for array in feeds.values()))
