"""Settles each node's precision once: `resolve(graph, profile)` gives a plan that any engine can run."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.builder import TRIPS, Builder
from fakelowp.graph.model import Graph
from fakelowp.graph.nodes import Node, TensorType
from fakelowp.graph.precision import cast_rule, with_extremes_clamped
from fakelowp.graph.rewrites import rewrite
from fakelowp.profiles import Arithmetic, Profile, Rounding, load_builtin
from fakelowp.profiles.formats import FP32, FP64, Format, format_of
from fakelowp.profiles.profile import ASSUMED
from fakelowp.records import UNKNOWN, UNROUNDED, Operator, Role, Trait

# The arithmetic of a node whose data is declared to have this format.
Chooser = Callable[[Node, Format], Arithmetic]

_REMEMBERED_BODIES = 8


class Slot(NamedTuple):
    """What is known of a tensor before anything runs."""

    format: Format | None  # the declared float type; None for other data
    constant: bool = False
    raw: bool = False  # a feed or a constant, which nothing has rounded yet


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """A node whose precision is settled."""

    operator: Operator
    node: Node
    attributes: Mapping[str, Any]  # with the defaults
    arithmetic: Arithmetic
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot, ...]
    reads: tuple[Rounding | None, ...]  # how each input is rounded first
    writes: Rounding | None  # how the float results are rounded, unless the engine `computes` them
    computes: bool  # the engine has its own code for it
    regions: Mapping[Any, "Plan"]  # of the node's subgraphs by attribute, or its operator's Bodies

    @property
    def is_constant(self) -> bool:
        return bool(self.outputs) and self.outputs[0].constant

    def __str__(self) -> str:
        def rounded(name: str, rounding: Rounding | None) -> str:
            return f"{rounding.format}({name})" if rounding else name

        arithmetic, node = self.arithmetic, self.node
        call = f"{node.op}({', '.join(map(rounded, node.inputs, self.reads))})"
        result = rounded(call, arithmetic.for_results if self.computes else self.writes)
        line = f"{', '.join(node.outputs)} = {result}"
        if self.computes and node.has(Trait.SUMS):
            line += f", summed in {arithmetic.for_sums.format}"
        if self.computes and arithmetic.unquantised:
            line += ", from {} and {}".format(*arithmetic.operand_formats)
            line += "" if arithmetic.native else f" widened to {arithmetic.format}"
        named = ((key if isinstance(key, str) else "body", plan) for key, plan in self.regions.items())
        inner = (f"\n  {name}: {step}" for name, plan in named for step in plan.steps)
        return line + "".join(inner)


class Scheduled(NamedTuple):
    step: Step
    shares: list[str]  # its outputs that are read more than once
    frees: list[str]  # the tensors that nothing reads after it


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph  # after the profile's rewrites
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    slots: Mapping[str, Slot] = field(repr=False)
    arithmetic_of: Chooser = field(repr=False)
    converts: Arithmetic | None = None  # the profile's general arithmetic, if all floats take its format

    def __str__(self) -> str:
        return "\n".join(map(str, self.steps))

    def constant(self, name: str) -> np.ndarray:
        array = self.graph.constants[name]
        return with_extremes_clamped(array, self.converts) if self.converts else array

    def part(self, steps: Iterable[Step], outputs: Iterable[str]) -> "Plan":
        """Some of the steps. Whatever else they read must be fed, or be one of the graph's constants."""
        return replace(self, steps=tuple(steps), outputs=tuple(outputs))

    @cached_property
    def schedule(self) -> list[Scheduled]:
        uses = Counter([*self.outputs, *(name for step in self.steps for name in step.node.inputs)])
        last = {name: step for step in self.steps for name in (*step.node.inputs, *step.node.outputs) if name}
        rows = {
            step: Scheduled(step, [name for name in step.node.outputs if uses[name] > 1], [])
            for step in self.steps
        }
        for name in last.keys() - set(self.outputs):
            rows[last[name]].frees.append(name)
        return list(rows.values())

    @cached_property
    def lasting(self) -> set[str]:
        """The tensors that may be views of what is kept between runs, as Reshape(constant, Shape(x)) is."""
        names = {name for name, slot in self.slots.items() if slot.constant}
        for step in self.steps:
            if step.regions or names.intersection(step.node.inputs[:1]):
                names.update(step.node.outputs)
        return names

    @cached_property
    def halves(self) -> tuple["Plan", "Plan"]:
        """What follows from the constants alone, and the rest."""
        varying = [step for step in self.steps if not step.is_constant]
        read = dict.fromkeys(
            [*self.outputs, *(name for step in varying for name in step.node.inputs if name)]
        )
        fixed = (step for step in self.steps if step.is_constant)
        rest = self if len(varying) == len(self.steps) else self.part(varying, self.outputs)
        return self.part(fixed, (name for name in read if self.slots[name].constant)), rest


def resolve(graph: Graph, profile: Profile) -> Plan:
    """The graph's inputs need dtypes. Shapes matter only to rewrites and to custom operators."""
    return resolve_as_is(rewrite(graph, profile), profile)


def assumed_operators(graph: Graph, profile: Profile | None) -> tuple[str, ...]:
    """Those that compute in this graph by rules which the profile has neither measured nor simulated."""

    def computing(plan: Plan) -> Iterator[str]:
        for step in plan.steps:
            if not step.node.pinned and step.node.has(Trait.COMPUTES) and (step.computes or step.regions):
                yield step.operator.name
            elif step.operator.control:
                yield from (name for region in step.regions.values() for name in computing(region))

    if not profile or profile.format == FP64:
        return ()
    try:
        return tuple(
            sorted(set(computing(resolve_as_is(graph, profile))).intersection(profile.graded(ASSUMED)))
        )
    except Error:  # then nothing took part, and running it says why
        return ()


def describe_assumed(names: Iterable[str], profile: Profile | None) -> str:
    return f"Assumed by the profile {profile}, and neither measured nor simulated: {', '.join(names)}."


@np.errstate(all="ignore")
def resolve_as_is(graph: Graph, profile: Profile) -> Plan:
    """As `resolve`, with no rewrites."""
    keeps_types, is_exact = cast_rule(graph, profile) == "declared", profile.format == FP64

    def arithmetic_of(node: Node, declared: Format) -> Arithmetic:
        if node.pinned and not is_exact:  # Caffe2's fake operators leave float64 data alone
            return load_builtin(node.pinned).arithmetic(node.op, FP64 if declared == FP64 else None)
        return profile.arithmetic(node.op, declared if keeps_types and not is_exact else None)

    inputs = {name: Slot(format_of(type.dtype), raw=True) for name, type in graph.inputs.items()}
    return _plan(graph, inputs, arithmetic_of, None if keeps_types else profile.arithmetic())


def _plan(graph: Graph, inputs: dict[str, Slot], arithmetic_of: Chooser, converts: Arithmetic | None) -> Plan:
    slots = inputs | {
        name: Slot(format_of(array.dtype), True, True) for name, array in graph.constants.items()
    }
    steps = []
    for node in graph.nodes:
        try:
            steps.append(step := _step(node, graph, slots, arithmetic_of, converts))
        except Error as error:
            error.args = (f"{node}: {error}",)
            raise
        slots.update(zip(node.outputs, step.outputs, strict=False))
    return Plan(graph, tuple(steps), graph.outputs, slots, arithmetic_of, converts)


def _step(
    node: Node, graph: Graph, slots: Mapping[str, Slot], arithmetic_of: Chooser, converts: Arithmetic | None
) -> Step:
    operator, attributes = node.operator, node.settings
    inputs = tuple([slots[name] if name else None for name in node.inputs])
    floats = {at: slot for at, slot in enumerate(inputs) if slot and slot.format}
    data = [at for at in floats if operator.role(at) is Role.DATA]
    typed = node.made_dtype if operator.typed_by else None
    declared = (floats[data[0]].format if data else None) or FP32
    if typed is not None and not node.has(Trait.QUANTISES):
        declared = format_of(typed) or declared
    of_data = declared
    if "state" in operator.results:
        declared = max([floats[at].format or of_data for at in data], key=lambda each: each.mantissa_bits)
    arithmetic = arithmetic_of(node, declared)
    if arithmetic.unquantised:
        arithmetic = _quantising(node, inputs, arithmetic)
    kinds = map(operator.result, range(len(node.outputs)))
    formats = [
        declared if kind == "state" else _format_of_result(kind, of_data, bool(data), floats)
        for kind in kinds
    ]
    if typed is not None:
        formats[0] = format_of(typed)
    read: Iterable[int] = floats
    writes, computes, regions = None, False, dict[Any, Plan]()

    if operator is UNKNOWN:  # a custom operator, or one for a fallback, takes and gives the declared types
        read = ()
        formats = [_custom_format(graph.types[name], declared) if name else None for name in node.outputs]
    elif operator.control:
        read = ()
        for name, subgraph in node.subgraphs.items():
            # What is not captured changes from trip to trip.
            varying = len(subgraph.inputs) - node.captures
            outer = inputs[len(inputs) - len(subgraph.inputs) :]
            given = [
                slot if slot and at >= varying else Slot(slot and slot.format, raw=True)
                for at, slot in enumerate(outer)
            ]
            region = _plan(subgraph, dict(zip(subgraph.inputs, given, strict=True)), arithmetic_of, converts)
            regions[name] = region
            formats = [region.slots[each].format for each in region.outputs[-len(node.outputs) :]]
    elif node.has(Trait.CASTS):
        made = node.made_dtype
        formats = [target := format_of(made) if made is not None else slots[node.inputs[1]].format]
        read = [0] if 0 in floats and floats[0].format != target else []
        if target:
            writes = arithmetic_of(node, target).for_input(slots[node.inputs[0]].constant)
            is_byte = writes.format == target and np.dtype(target.dtype).itemsize == 1
            if is_byte and attributes.get("saturate", 1):
                writes = writes.overflowing("saturate")
    elif node.has(Trait.MOVES):  # it rounds the feeds and constants that it reads, and passes on the rest
        read = [at for at in data if floats[at].raw]
        if operator.makes:
            formats = [format_of(node.made_dtype)]
        elif len(data) == 1 and read:  # rounding afterwards gives the same bits, and spares a Gather's table
            read, writes = (), arithmetic.for_input(floats[data[0]].constant)
    elif operator.body or (
        node.has(Trait.COMPUTES | Trait.PREPARES) and (0 in floats or node.has(Trait.OWN))
    ):
        read = [at for at in floats if operator.role(at) not in UNROUNDED and at not in operator.unrounded]
        if node.has(Trait.WEIGHTED):  # these two are rounded to their own formats instead
            own = {0: arithmetic.activations, 1: arithmetic.weights}
            read = [at for at in read if operator.body or not own.get(at)]
        computes = not operator.body or bool(arithmetic.table)
        if operator.body:
            regions = Bodies(node, inputs, arithmetic, arithmetic_of, declared)
            writes = None if node.has(Trait.QUANTISES) else arithmetic.for_results
    elif not node.has(Trait.COMPARES):
        read = ()

    reads = tuple(
        [arithmetic.for_input(floats[at].constant) if at in read else None for at in range(len(inputs))]
    )
    constant = bool(inputs) and node.is_pure and all(slot.constant for slot in inputs if slot)
    raw = bool(operator.makes) and not node.has(Trait.CASTS)
    outputs = tuple([Slot(format, constant, raw) for format in formats])
    return Step(operator, node, attributes, arithmetic, inputs, outputs, reads, writes, computes, regions)


def _quantising(node: Node, inputs: tuple[Slot | None, ...], arithmetic: Arithmetic) -> Arithmetic:
    """A scaled format applies only to a product that has a weight, on whichever side that is."""
    left, right, *others = (*(bool(slot and slot.constant) for slot in inputs), False)
    has_weight = (left or right) and (node.has(Trait.WEIGHTED) or len(others) == 1)
    needs_weight = arithmetic.scalings and arithmetic.scaled_products == "weighted"
    if arithmetic.leaves_alone(node.name, node.module, *node.inputs[:2]) or (needs_weight and not has_weight):
        return arithmetic.unquantised or arithmetic
    if has_weight and not right:
        return replace(arithmetic, activations=arithmetic.weights, weights=arithmetic.activations)
    return arithmetic


def _format_of_result(
    kind: str | int, declared: Format, has_float_data: bool, floats: Mapping[int, Slot]
) -> Format | None:
    if isinstance(kind, int):
        return floats[kind].format if kind in floats else None
    if kind in ("data", "float"):
        return declared if has_float_data or kind == "float" else None
    if kind == "statistic":
        return FP32 if declared.is_narrow else declared
    return format_of(np.dtype(kind))


def _custom_format(type: TensorType, declared: Format) -> Format | None:
    """A result whose type depends on sizes that are not known yet is taken to be like the data."""
    return declared if type.dtype is None else format_of(type.dtype)


@dataclass(eq=False)
class Bodies(dict[Any, Plan]):
    """The plans of one node's body, by what the body asked of its inputs and was told.

    Its nodes are the operator's steps, except that a matrix product is one as anywhere else.
    """

    node: Node
    inputs: Sequence[Slot | None]
    arithmetic: Arithmetic
    arithmetic_of: Chooser
    declared: Format
    questions: tuple[tuple[int, str], ...] = ()

    def __bool__(self) -> bool:
        return True

    def plan_for(self, answer: Callable[[int, str], Any]) -> Plan:
        """`answer` is as a Builder's `ask`, but takes the input's position."""

        def key(questions: Iterable[tuple[int, str]]) -> Hashable:
            trips = TRIPS.get() if self.node.has(Trait.RANDOM) else ()
            return *trips, *[(each, _hashable(answer(*each))) for each in questions]

        if plan := self.get(key(self.questions)):
            return plan
        node, asked = self.node, dict.fromkeys(self.questions)
        names = [name and f"{node.name}/input_{at}" for at, name in enumerate(node.inputs)]

        def ask(name: str, question: str) -> Any:
            asked[names.index(name), question] = None
            return answer(names.index(name), question)

        builder = Builder(node.name, node, ask, self.arithmetic.format.is_narrow)
        results = builder.expand(names)
        outputs = [inner for inner, outer in zip(results, node.outputs, strict=False) if outer]
        slots = {
            name: slot._replace(raw=False) for name, slot in zip(names, self.inputs, strict=True) if slot
        }
        graph = Graph(tuple(builder.nodes), {}, tuple(outputs), builder.constants).pruned()
        plan = _plan(replace(graph, inputs=dict.fromkeys(slots, TensorType())), slots, self._inside, None)
        if len(self) >= _REMEMBERED_BODIES:
            self.clear()
        self.questions, self[key(asked)] = tuple(asked), plan
        return plan

    def _inside(self, inner: Node, format: Format) -> Arithmetic:
        if inner.pinned and format == format_of(inner.made_dtype) and np.dtype(format.dtype).itemsize == 1:
            return Arithmetic(format=format)  # it makes codes, even where nothing else rounds
        if inner.pinned or inner.has(Trait.PRODUCT):
            return self.arithmetic_of(replace(inner, pinned=inner.pinned or self.node.pinned), self.declared)
        return self.arithmetic.in_body


def _hashable(value: Any) -> Hashable:
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value
