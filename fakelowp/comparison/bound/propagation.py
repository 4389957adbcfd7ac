"""Carries intervals through a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fakelowp.backends.builtin import Exact
from fakelowp.comparison.bound import (  # noqa: F401 (importing a family registers its rules)
    activations,
    elementwise,
    normalisation,
    products,
    quantised,
    reductions,
    windows,
)
from fakelowp.comparison.bound.claims import Claim, Precision, default_claim, profile_claim
from fakelowp.comparison.bound.discrete import (
    Value,
    as_interval,
    certain,
    either,
    evaluate,
    settled,
    to_integers,
)
from fakelowp.comparison.bound.intervals import ANYTHING, Array, Interval, also, exactly, hull
from fakelowp.comparison.bound.rules import AS_ARRAYS, RULES
from fakelowp.comparison.bound.sums import counted
from fakelowp.comparison.bound.tables import table_range
from fakelowp.comparison.ulps import nearest
from fakelowp.errors import Unsupported
from fakelowp.graph import Graph, Node
from fakelowp.graph.movement import MOVES
from fakelowp.graph.precision import declared_format, made_dtype
from fakelowp.graph.rewrites import rewrite
from fakelowp.graph.walk import Walk
from fakelowp.operators import OWN, PREPARING, PRODUCTS
from fakelowp.profiles import Format, Profile, Rounding, load_builtin
from fakelowp.profiles.formats import FP32, format_of
from fakelowp.reference import ReferenceEngine
from fakelowp.reference.registry import attributes_of

_MERGING = ("Add", "Sub", "Mul", "Div", "BatchNormalization", "LayerNormalization", "LayerNorm", *PRODUCTS)
_COPY = Node("Identity", (), ())
_FOLDING = Profile("folding", rewrites=("fold_batch_norm", "fold_scale_and_shift", "matmul_add_to_gemm"))


def enclose(
    graph: Graph, feeds: Mapping[str, Array], observed: Mapping[str, Array], claimed: Profile | Format | None
) -> tuple[dict[str, Value], Mapping[str, Array]]:
    """The values that each output may have, even if nodes are folded into weights, and its exact ones."""
    for node in graph.nodes:
        if node.domain or node.op in PREPARING:
            raise Unsupported(f"the bound criterion cannot work out the error of {node}")
    graph = (rewrite(graph, claimed) if isinstance(claimed, Profile) else graph).bound_to(feeds)
    written = _Propagation(graph, feeds, claimed)
    found = written.run(observed)
    if (folded := rewrite(graph, _FOLDING)) is graph:
        return found, written.exact
    # The new weights may be computed in the graph's own type.
    own = set(graph.nodes)
    nodes = tuple(node if node in own else replace(node, pinned="") for node in folded.nodes)
    others = _Propagation(replace(folded, nodes=nodes), feeds, claimed).run(observed)
    return {name: either(found[name], others[name], written.largest(name)) for name in found}, written.exact


class _Propagation:
    """The set of values that each tensor of a graph may legitimately hold, for these feeds."""

    def __init__(self, graph: Graph, feeds: Mapping[str, Array], claimed: Profile | Format | None) -> None:
        self._graph = graph
        self._walk = Walk(graph, claimed, ReferenceEngine()) if isinstance(claimed, Profile) else None
        self._format = claimed if isinstance(claimed, Format) else None
        converted = claimed.format if isinstance(claimed, Profile) else claimed
        self._values: dict[str, Value] = {
            **{name: _constant(array, converted) for name, array in graph.constants.items()},
            **feeds,
        }
        self._formats = {name: format_of(array.dtype) for name, array in {**graph.constants, **feeds}.items()}
        for name, type in graph.inputs.items():
            if self._formats.get(name) and type.dtype is not None:
                self._formats[name] = format_of(type.dtype) or self._formats[name]
        # An exact run checks the graph, and gives the shapes of results about which nothing is known.
        self._types: dict[str, tuple[np.dtype, tuple[int, ...]]] = {}
        self.exact = Exact().compile(graph)(
            feeds, lambda node, name, array: self._types.update({name: (array.dtype, array.shape)})
        )

    def run(self, observed: Mapping[str, Array]) -> dict[str, Value]:
        """The outputs' values. Nodes that read an observed tensor start again from its values."""
        graph, values, unread = self._graph, self._values, dict(self._graph.uses)
        found = {name: self._given(name) for name in graph.outputs if name in values}
        for node in graph.nodes:
            for name, value in zip(node.outputs, self._node(node), strict=False):
                values[name] = value
                if name in graph.outputs:
                    found[name] = value
                    if name in observed and unread[name] > 1 and observed[name].shape == value.shape:
                        values[name] = self._before_storing(name, observed[name])
            for name in filter(None, node.inputs):
                unread[name] -= 1
                if not unread[name]:
                    del values[name]
        return found

    def largest(self, name: str) -> float:
        format = self._formats[name]
        return self._claim(_COPY, format).result.largest if format else np.inf

    def _given(self, name: str) -> Value:
        value, format = self._values[name], self._formats[name]
        return self._claim(_COPY, format).input.storing(as_interval(value)) if format else value

    def _before_storing(self, name: str, array: Array) -> Value:
        """What a device may have held, and used, when it stored these values."""
        format = format_of(array.dtype)
        if not format:
            return array
        held = x = exactly(array)
        # A converted graph's results are stored in the claimed format, and only then widened.
        for stored in (Precision(Rounding(format)), self._claim(_COPY, self._formats[name] or format).result):
            near = x.widened(stored.unit * x.most + stored.tiny).limited(-stored.largest, stored.largest)
            held = also(held, nearest(x.lower, stored.rounding.format) == x.lower, near)
        return held

    def _claim(self, node: Node, declared: Format) -> Claim:
        if self._walk:
            claim = profile_claim(node.op, self._walk.arithmetic(node, declared))
        elif node.pinned:
            claim = profile_claim(node.op, load_builtin(node.pinned).arithmetic(node.op))
        else:
            claim = default_claim(node.op, self._format or declared)
        graph = self._graph
        computed = [name for name in node.inputs if name in graph.producers]
        merges = any(graph.producers[name].op in _MERGING and graph.uses[name] == 1 for name in computed)
        return replace(claim, follows=bool(computed), merges=merges)

    def _node(self, node: Node) -> Sequence[Value]:
        formats = [self._formats.get(name) for name in node.inputs]
        declared = declared_format(node, formats)
        claim, made = self._claim(node, declared), made_dtype(node)
        target = formats[1] if node.op == "CastLike" else declared if made is None else format_of(made)
        for name in filter(None, node.outputs):
            self._formats[name] = target if format_of(self._types[name][0]) else None

        computes = node.op in RULES and (bool(formats[0]) or node.op in OWN)
        kept = AS_ARRAYS[node.op] if computes else ()
        inputs = [
            self._input(node, claim, at, at in kept) if name else None for at, name in enumerate(node.inputs)
        ]
        if node.op in ("Cast", "CastLike"):
            return [self._cast(node, self._input(node, claim, 0, False), target)]
        results = self._compute(node, claim, inputs) if computes else evaluate(node, inputs)
        if results is None:
            return [self._anything(name) for name in node.outputs]
        if node.op == "Range" and formats[0]:
            return [claim.result.storing(counted(claim, as_interval(results[0])))]
        rounds = computes or node.op not in MOVES or not any(formats)
        return [
            self._result(name, value, claim.result if rounds else None) if name else value
            for name, value in zip(node.outputs, results, strict=False)
        ]

    def _result(self, name: str, value: Value, stored: Precision | None) -> Value:
        if not self._formats[name]:
            return settled(value, self._types[name][0])
        x = as_interval(value)
        return replace(stored.storing(x), admits=x.admits) if stored else value

    def _input(self, node: Node, claim: Claim, position: int, as_stored: bool) -> Value:
        name = node.inputs[position]
        value = self._values[name]
        if as_stored or not self._formats[name]:
            return value
        return claim.input.storing(as_interval(value))

    def _compute(self, node: Node, claim: Claim, given: list[Value | None]) -> Sequence[Interval] | None:
        inputs: list[Value | None] = []
        for position, value in enumerate(given):
            is_mask = node.op == "Attention" and position == 3 and not self._formats.get(node.inputs[3])
            if value is None or not (position in AS_ARRAYS[node.op] or is_mask):
                inputs.append(None if value is None else as_interval(value))
            elif (array := certain(value)) is not None:
                inputs.append(array)
            else:
                return None
        results = RULES[node.op](claim, *inputs, **attributes_of(node))
        if claim.arithmetic.table and isinstance(inputs[0], Interval):
            results = hull(results, table_range(claim.arithmetic.table, inputs[0]))
        return results if isinstance(results, tuple) else [results]

    def _cast(self, node: Node, value: Value, target: Format | None) -> Value:
        if target:
            rounding = self._claim(node, target).arithmetic.for_input()
            if target.dtype is not None and target.dtype.itemsize == 1 and node.attributes.get("saturate", 1):
                rounding = replace(rounding, overflow="saturate")
            return Precision(rounding).storing(as_interval(value))
        dtype, _ = self._types[node.outputs[0]]
        return (
            settled(to_integers(value, dtype), dtype) if isinstance(value, Interval) else value.astype(dtype)
        )

    def _anything(self, name: str) -> Interval:
        shape = self._types[name][1] if name else ()
        return ANYTHING.map(lambda field: np.full(shape, field))


def _constant(array: Array, converted: Format | None) -> Value:
    """A conversion may turn ±FLT_MAX, as masks have it, into the new format's largest value."""
    if not converted or array.dtype != np.float32 or not (extreme := np.abs(array) == FP32.largest).any():
        return array
    return also(exactly(array), extreme, exactly(array).limited(-converted.largest, converted.largest))
