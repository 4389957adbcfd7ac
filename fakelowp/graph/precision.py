"""Which float types a graph declares, and whether they stand under a profile."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from fakelowp.graph.model import Graph
from fakelowp.graph.nodes import Node
from fakelowp.profiles import Arithmetic, Profile
from fakelowp.profiles.formats import FP32, FP64, Format, format_of
from fakelowp.records import Role, Trait

_FORMATS = WeakKeyDictionary[Graph, set[Format]]()  # a sweep asks several times an example


def float_formats(graph: Graph) -> set[Format]:
    """The float types that the graph's data has anywhere.

    Exporters leave Python's floats in float64 and cast them, which says nothing of the model's precision.
    So beside another type, float64 does not count if only constants have it.
    """
    if graph not in _FORMATS:
        formats = _formats_in(graph, graph.nodes)
        if FP64 in formats and len(formats) > 1:
            varying = [node for node in graph.nodes if not _gives_a_constant(node, graph)]
            formats = formats if FP64 in _formats_in(graph, varying) else formats - {FP64}
        _FORMATS[graph] = formats
    return _FORMATS[graph]


def _gives_a_constant(node: Node, graph: Graph) -> bool:
    read = node.inputs[:1] if node.has(Trait.CASTS) else node.outputs
    return not graph.constant_names.isdisjoint(read)


def _formats_in(graph: Graph, nodes: Sequence[Node]) -> set[Format]:
    data = {name for node in nodes for name in node.inputs_as(Role.DATA)}
    dtypes = [
        *(type.dtype for name, type in graph.inputs.items() if name in data),
        *(array.dtype for name, array in graph.constants.items() if name in data),
        *(node.made_dtype for node in nodes if not node.has(Trait.QUANTISES)),
    ]
    inner = (float_formats(subgraph) for node in nodes for subgraph in node.subgraphs.values())
    return {format for dtype in dtypes if (format := format_of(dtype))}.union(*inner)


def is_mixed(graph: Graph) -> bool:
    return len(float_formats(graph)) > 1 if graph.mixed is None else graph.mixed


def cast_rule(graph: Graph, profile: Profile) -> str:
    """The `cast` knob, with `auto` decided: "declared" or "all"."""
    rule = profile.arithmetic().cast
    return rule if rule != "auto" else "declared" if is_mixed(graph) else "all"


def cast_taken(graph: Graph, profile: Profile | None) -> str | None:
    """The rule that a result should mention: none unless a profile meets several float types."""
    return cast_rule(graph, profile) if profile and profile.format != FP64 and is_mixed(graph) else None


def describe_cast(rule: str) -> str:
    effect = "each tensor kept its own" if rule == "declared" else "all took the profile's format"
    return f"The model has several float types, and {effect} (cast={rule})."


def why_nothing_is_narrow(graph: Graph, profile: Profile) -> str | None:
    """A warning for the model that no profile changes, though its author may expect one to."""
    if profile.arithmetic().cast != "auto" or graph.mixed is not None or float_formats(graph) != {FP32, FP64}:
        return None
    return (
        "the model mixes float32 and float64, so it keeps those types and nothing is narrow; "
        "export it with float32 alone, or add cast=all to the profile"
    )


def with_extremes_clamped(array: np.ndarray, arithmetic: Arithmetic) -> np.ndarray:
    """Models write "the lowest number" into masks as -FLT_MAX; in a narrow model it is that type's."""
    extreme = FP32.largest
    converts = arithmetic.extreme_constants == "clamp" and array.dtype == np.float32
    if not converts or -extreme < array.min(initial=0) <= array.max(initial=0) < extreme:
        return array
    largest = np.copysign(np.float32(min(arithmetic.format.largest, extreme)), array)
    return np.where(np.abs(array) == extreme, largest, array)
