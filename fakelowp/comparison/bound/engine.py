"""The bound as an engine, which carries intervals through a plan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from fakelowp.backends.builtin import Exact
from fakelowp.comparison.bound.claims import Claim, Precision, default_claim, profile_claim, rule
from fakelowp.comparison.bound.intervals import ANYTHING, ZERO, Array, Interval, also, exactly, hull, jumping
from fakelowp.comparison.bound.tables import table_range
from fakelowp.comparison.bound.values import (
    Value,
    all_certain,
    as_interval,
    certain,
    either,
    settled,
    to_integers,
)
from fakelowp.comparison.ulps import nearest
from fakelowp.errors import Unsupported
from fakelowp.graph import Graph, Node
from fakelowp.graph.execution import Engine, Observer, execute
from fakelowp.graph.nodes import nested
from fakelowp.graph.plan import Step, resolve_as_is
from fakelowp.graph.rewrites import rewrite
from fakelowp.profiles import Arithmetic, Format, Profile, Rounding
from fakelowp.profiles.formats import FP32, format_of
from fakelowp.records import UNROUNDED, Role, Trait

_COPY = Node("", (), ())
_FOLDING = Profile("folding", rewrites=("fold_batch_norm", "fold_scale_and_shift", "matmul_add_to_gemm"))


def forms_of(graph: Graph, feeds: Mapping[str, Array], claimed: Profile | Format | None) -> list[Graph]:
    """The graph as it is written, and then with nodes folded into weights, if any can be."""
    for node in nested(graph.nodes):
        if node.is_custom or node.has(Trait.PREPARES):
            raise Unsupported(f"the error of {node} cannot be worked out")
    graph = (rewrite(graph, claimed) if isinstance(claimed, Profile) else graph).bound_to(feeds)
    if (folded := rewrite(graph, _FOLDING, like_glow=False)) is graph:
        return [graph]
    # The new weights may be computed in the graph's own type.
    own = set(graph.nodes)
    nodes = tuple(node if node in own else replace(node, pinned="") for node in folded.nodes)
    return [graph, replace(folded, nodes=nodes)]


def enclose(
    graph: Graph, feeds: Mapping[str, Array], observed: Mapping[str, Array], claimed: Profile | Format | None
) -> tuple[dict[str, Value], Mapping[str, Array]]:
    """The values that each output may have, in either form of the graph, and its exact ones."""
    graph, *folded = forms_of(graph, feeds, claimed)
    written = IntervalEngine(graph, feeds, observed, claimed)
    found = written.outputs()
    for form in folded:
        others = IntervalEngine(form, feeds, observed, claimed).outputs()
        found = {name: either(found[name], others[name], written.stored(name).largest) for name in found}
    return found, written.exact


def planning_profile(claimed: Profile | Format | None) -> Profile:
    """Without a profile, the claim is the graph's own types or one format, with sums in fp32."""
    if isinstance(claimed, Profile):
        return claimed
    types = {"cast": "all", "format": claimed} if claimed else {"cast": "declared"}
    return Profile("claim", knobs={**types, "steps": "narrow", "accumulator": FP32})


class IntervalEngine(Engine[Any]):
    """The values that each tensor may legitimately hold. A node that reads an observed one starts afresh."""

    def __init__(
        self,
        graph: Graph,
        feeds: Mapping[str, Array],
        observed: Mapping[str, Array],
        claimed: Profile | Format | None,
    ) -> None:
        super().__init__(keeps_constants=False)
        self._graph, self._observed, self._has_profile = graph, observed, isinstance(claimed, Profile)
        self._plan = resolve_as_is(graph, planning_profile(claimed))
        converted = claimed.format if isinstance(claimed, Profile) else claimed
        self._given = {name: _constant(array, converted) for name, array in graph.constants.items()} | {
            **feeds
        }
        self._found: dict[str, Value] = {}
        self._producers: dict[str, Node] = {}
        self._in_body = False
        # An exact run checks the graph, and gives the shapes of results about which nothing is known.
        self._types: dict[str, tuple[np.dtype, tuple[int, ...]]] = {}
        self.exact = Exact().compile(graph)(
            feeds, lambda node, name, array: self._types.update({name: (array.dtype, array.shape)})
        )

    def outputs(self) -> dict[str, Value]:
        for name, value in execute(self._plan, self._given, self).items():
            if name in self._given:
                is_float = self._plan.slots[name].format
                self._found[name] = (
                    self._copying(name).input.storing(as_interval(value)) if is_float else value
                )
        return self._found

    def stored(self, name: str) -> Precision:
        return self._copying(name).result

    def _copying(self, name: str) -> Claim:
        return self._claim(_COPY, self._plan.arithmetic_of(_COPY, self._plan.slots[name].format or FP32))

    def _claim(self, node: Node, arithmetic: Arithmetic) -> Claim:
        if self._has_profile or node.pinned:
            claim = profile_claim(arithmetic, node.operator)
        else:
            claim = default_claim(arithmetic.format, node.operator)
        computed = [name for name in node.inputs if name in self._producers]
        merges = any(
            self._producers[name].has(Trait.FOLDS) and self._graph.uses[name] == 1 for name in computed
        )
        merges |= self._in_body and not node.pinned  # a kernel has its own arrangement of those steps
        return replace(claim, follows=bool(computed), merges=merges)

    def load(self, array: Array, constant: bool) -> Value:
        return array

    def array(self, value: Value) -> Array:
        if (array := certain(value)) is None:
            raise Unsupported("within the bound, what decides its course could have several values")
        return array

    def moved(self, move: Callable[..., Array], *values: Value) -> Value:
        if not any(isinstance(value, Interval) for value in values):
            return move(*values)
        return Interval(*(move(*each) for each in zip(*(as_interval(x).fields for x in values), strict=True)))

    def round(self, value: Value, rounding: Rounding, step: Step) -> Interval:
        return Precision(rounding).storing(as_interval(value))

    def run(self, step: Step, inputs: Sequence[Any], observer: Observer | None) -> Sequence[Value]:
        node, graph, results = step.node, self._graph, [*self.compute(step, inputs, observer)]
        self._producers.update(dict.fromkeys(filter(None, node.outputs), node))
        for at, name in enumerate(node.outputs):
            if name in graph.outputs:
                self._found[name], seen = results[at], self._observed.get(name)
                if seen is not None and graph.uses[name] > 1 and seen.shape == results[at].shape:
                    results[at] = self._before_storing(name, seen)
        return results

    def _before_storing(self, name: str, array: Array) -> Value:
        """What a device may have held, and used, when it stored these values."""
        format = format_of(array.dtype)
        if not format:
            return array
        held = x = exactly(array)
        # A converted graph's results are stored in the claimed format, and only then widened.
        for stored in (Precision(Rounding(format)), self.stored(name)):
            near = x.widened(stored.unit * x.most + stored.tiny).limited(-stored.largest, stored.largest)
            held = also(held, nearest(x.lower, stored.rounding.format) == x.lower, near)
        return held

    def compute(self, step: Step, inputs: Sequence[Any], observer: Observer | None) -> Sequence[Value]:
        node, claim = step.node, self._claim(step.node, step.arithmetic)
        if step.operator.control:
            return self.run_regions(step, inputs, None)
        kept = node.positions_of(*UNROUNDED) if node.has(Trait.COMPUTES) or step.regions else ()
        if (
            step.arithmetic.unquantised
        ):  # an operand with a format of its own is not rounded to the general one
            kept = [*kept, *(at for at, how in enumerate(step.reads[:2]) if not how)]
        inputs = [
            claim.input.storing(as_interval(x)) if slot and slot.format and at not in kept else x
            for at, (x, slot) in enumerate(zip(inputs, step.inputs, strict=True))
        ]
        if node.has(Trait.CASTS):
            return [self._cast(step, inputs[0])]
        if node.has(Trait.SAMPLES) and as_interval(inputs[0]).flags.any():
            results = None
        elif step.regions or step.computes:
            has_rule = step.operator.name in rule.all
            results = by_rule(step, claim, inputs) if has_rule else self._by_body(step, inputs)
            if results and step.arithmetic.table:
                results = [hull(as_interval(results[0]), table_range(step.arithmetic.table, inputs[0]))]
        else:
            results = _discrete(step, claim, inputs)
        if results is None:
            shapes = (self._types[name][1] if name else () for name in node.outputs)
            return [ANYTHING.map(lambda field, shape=shape: np.full(shape, field)) for shape in shapes]  # type: ignore[misc]
        only_copies = node.has(Trait.MOVES) and any(slot and slot.format for slot in step.inputs)
        stored = []
        for name, slot, value in zip(node.outputs, step.outputs, results, strict=False):
            if name and not slot.format:
                value = settled(value, self._types[name][0])
            elif name and not only_copies:
                value = replace(claim.result.storing(x := as_interval(value)), admits=x.admits)
            stored.append(value)
        return stored

    def _by_body(self, step: Step, inputs: Sequence[Any]) -> Sequence[Value] | None:
        """None if the body needs a value that is uncertain."""
        outer, self._in_body = self._in_body, True
        try:
            return self.run_regions(step, inputs, None)
        except Unsupported:
            return None
        finally:
            self._in_body = outer

    def _cast(self, step: Step, value: Value) -> Value:
        if step.writes:
            return self.round(value, step.writes, step)
        dtype, _ = self._types[step.node.outputs[0]]
        if dtype == ml_dtypes.float8_e8m0fnu:  # its casts never fall as the magnitude rises
            x, like = abs(as_interval(value)), [np.zeros((), dtype)] * (len(step.inputs) - 1)
            ends = (step.operator.exactly([end, *like], step.attributes)[0] for end in (x.lower, x.upper))
            return jumping(hull(*map(exactly, ends)).flagged(x.flags), x.narrow)
        return (
            settled(to_integers(value, dtype), dtype) if isinstance(value, Interval) else value.astype(dtype)
        )


def by_rule(step: Step, claim: Claim, given: list[Value | None]) -> Sequence[Value] | None:
    """None if an index is uncertain."""
    inputs, arrays = [*given], step.node.positions_of(*UNROUNDED)
    for at, (value, slot) in enumerate(zip(given, step.inputs, strict=True)):
        if value is None or not slot:
            continue
        is_mask = (
            not slot.format and not step.node.has(Trait.QUANTISED) and step.operator.role(at) is Role.DATA
        )
        inputs[at] = certain(value) if at in arrays or is_mask else as_interval(value)
        if inputs[at] is None:
            return None
    results = rule.all[step.node.op](claim, *inputs, **step.attributes)
    return results if isinstance(results, tuple) else [results]


def _discrete(step: Step, claim: Claim, inputs: list[Any]) -> Sequence[Value] | None:
    """Moves, comparisons and integer arithmetic. None where nothing can be said."""
    node, operator, attributes = step.node, step.operator, step.attributes
    if node.has(Trait.READS_SHAPE):
        return operator.exactly([np.broadcast_to(False, inputs[0].shape)], attributes)
    is_move = node.has(Trait.MOVES) and any(isinstance(value, Interval) for value in inputs)
    if not is_move and (arrays := all_certain(inputs)) is not None:
        return operator.exactly(arrays, attributes)
    own = None if node.has(Trait.COMPUTES) else rule.all.get(node.op)
    if own and (result := own(claim, *inputs, **attributes)):
        return [result]
    copied = {at: as_interval(inputs[at]) for at in node.positions_of(Role.DATA)}
    others = all_certain([None if at in copied else value for at, value in enumerate(inputs)])
    if not is_move or node.has(Trait.FLOAT_SHAPE) or others is None:
        return None
    by_field = [
        operator.exactly(
            [copied[at].fields[i] if at in copied else x for at, x in enumerate(others)], attributes
        )
        for i in range(len(ZERO.fields))
    ]
    return [each[0] if each[0].dtype == bool else Interval(*each) for each in zip(*by_field, strict=True)]


def _constant(array: Array, converted: Format | None) -> Value:
    """A conversion may turn ±FLT_MAX, as masks have it, into the new format's largest value."""
    if not converted or array.dtype != np.float32 or not (extreme := np.abs(array) == FP32.largest).any():
        return array
    return also(exactly(array), extreme, exactly(array).limited(-converted.largest, converted.largest))
