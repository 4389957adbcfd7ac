"""The one loop that runs a plan. All rounding and all arithmetic on floats is the engine's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.custom import Forward, instantiate_custom
from fakelowp.graph.nodes import Node
from fakelowp.graph.plan import Bodies, Plan, Slot, Step
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import format_of
from fakelowp.records import Role, Trait

Value = TypeVar("Value")

# Called with a node, the name of one of its outputs or of a step inside it, and that tensor.
Observer = Callable[[Node, str, np.ndarray], None]


class Engine(ABC, Generic[Value]):
    """One interpretation of plans. Its values have NumPy's `shape`, `ndim` and `size`."""

    def __init__(self, keeps_constants: bool = True) -> None:
        # For each plan, what follows from its constants alone, so that weights are prepared once.
        self.kept: MutableMapping[Plan, dict[str, Value]] | None = (
            WeakKeyDictionary() if keeps_constants else None
        )
        self._custom: dict[Node, Forward] = {}

    @abstractmethod
    def load(self, array: np.ndarray, constant: bool) -> Value:
        """The engine's own form of an array of any dtype, with the same values."""

    @abstractmethod
    def array(self, value: Value) -> np.ndarray: ...

    @abstractmethod
    def round(self, value: Value, rounding: Rounding, step: Step) -> Value:
        """Rounds floats, or integers and booleans, once."""

    @abstractmethod
    def compute(self, step: Step, inputs: Sequence[Any], observer: Observer | None) -> Sequence[Value]:
        """Rounds the inputs as `step.reads` says, and gives a result for each output, or more."""

    def share(self, value: Value) -> Value:
        """Prepares a value that will be read more than once."""
        return value

    def exactly(self, step: Step, inputs: Sequence[Any]) -> Sequence[Value]:
        arrays = [None if each is None else self.array(each) for each in inputs]
        return [self.load(each, step.is_constant) for each in step.operator.exactly(arrays, step.attributes)]

    def moved(self, move: Callable[..., np.ndarray], *values: Value) -> Value:
        """Applies a NumPy function that only rearranges elements."""
        return self.load(move(*map(self.array, values)), constant=False)

    def custom(self, node: Node) -> Forward:
        """A custom node's function, which keeps its state for as long as the engine lives."""
        if node not in self._custom:
            self._custom[node] = instantiate_custom(node)
        return self._custom[node]

    def run(self, step: Step, inputs: Sequence[Any], observer: Observer | None) -> Sequence[Value]:
        if check := step.operator.check:
            read = step.node.positions_of(Role.INDEX) if step.node.has(Trait.FLOAT_SHAPE) else ()
            check(*(self.array(x) if at in read else x for at, x in enumerate(inputs)), **step.attributes)
        if step.computes:
            return self.compute(step, inputs, observer)
        if step.node.is_custom:
            return self._run_custom(step, inputs)
        inputs = [self.round(x, how, step) if how else x for x, how in zip(inputs, step.reads, strict=True)]
        if step.regions:
            results = self.run_regions(step, inputs, observer)
        else:
            results = inputs[:1] if step.writes and step.node.has(Trait.CASTS) else self.exactly(step, inputs)
        if not step.writes:
            return results
        rows = zip(results, step.outputs, step.node.outputs, strict=False)
        return [self.round(x, step.writes, step) if name and slot.format else x for x, slot, name in rows]

    def run_regions(self, step: Step, inputs: Sequence[Any], observer: Observer | None) -> Sequence[Value]:
        def run(region: Plan, observer: Observer | None, *values: Value) -> list[Value]:
            results = execute(region, dict(zip(region.graph.inputs, values, strict=True)), self, observer)
            return [results[name] for name in region.outputs]

        if step.operator.control:
            subgraphs = {name: partial(run, region, observer) for name, region in step.regions.items()}
            return step.operator.control(subgraphs, self, *inputs, **step.attributes)
        assert isinstance(step.regions, Bodies)
        body = step.regions.plan_for(lambda at, question: self._answer(inputs[at], step.inputs[at], question))
        as_steps = observer and (lambda _, name, array: observer(step.node, name, array))
        results: list[Any] = run(body, as_steps, *(value for value in inputs if value is not None))
        for at, name in enumerate(step.node.outputs):
            if not name:
                results.insert(at, None)
        return results

    def _answer(self, value: Any, slot: Any, question: str) -> Any:
        if question == "dtype":  # a value that stands for several integers may have none
            return slot.format.dtype if slot.format else getattr(value, "dtype", np.dtype(np.int64))
        if question == "value":
            return self.array(value)
        return len(value.shape) if question == "rank" else value.shape

    def _run_custom(self, step: Step, inputs: Sequence[Any]) -> list[Value]:
        def declared(value: Value, slot: Slot) -> np.ndarray:
            array = self.array(value)
            return array.astype(slot.format.dtype, copy=False) if slot.format else array

        pairs = zip(inputs, step.inputs, strict=True)
        results = self.custom(step.node)(*(slot and declared(value, slot) for value, slot in pairs))
        for name, array, slot in zip(step.node.outputs, results, step.outputs, strict=False):
            if name and format_of(array.dtype) != slot.format:
                raise Error(f"it gave {array.dtype}, which could not be inferred before the graph ran")
        return [self.load(array, constant=False) for array in results]


@np.errstate(all="ignore")
def execute(
    plan: Plan, feeds: Mapping[str, Value], engine: Engine[Value], observer: Observer | None = None
) -> dict[str, Value]:
    """The plan's outputs. The feeds are the engine's values; a constant that is not among them is loaded."""
    if observer or engine.kept is None or not plan.lasting:
        return _run(plan, dict(feeds), engine, observer)
    fixed, varying = plan.halves
    if plan not in engine.kept:
        engine.kept[plan] = _run(fixed, dict(feeds), engine, None)
    return _run(varying, {**engine.kept[plan], **feeds}, engine, None)


def _run(
    plan: Plan, live: dict[str, Value], engine: Engine[Value], observer: Observer | None
) -> dict[str, Value]:
    def read(name: str) -> Value:
        if name not in live:
            live[name] = engine.load(plan.constant(name), constant=True)
        return live[name]

    for step, shares, frees in plan.schedule:
        node = step.node
        inputs: list[Any] = [read(name) if name else None for name in node.inputs]
        try:
            results = engine.run(step, inputs, observer)
        except Error as error:
            error.args = (f"{node}: {error}",)
            raise
        except (ValueError, IndexError, TypeError, KeyError, ArithmeticError, MemoryError) as error:
            shapes = ", ".join(str(list(value.shape)) for value in inputs if value is not None)
            raise Error(f"{node} cannot run on inputs of shapes {shapes}: {error}") from error
        if any(node.outputs[len(results) :]):
            raise Error(f"{node} has {len(node.outputs)} outputs, but the operator gives {len(results)}")
        for name, value in zip(node.outputs, results, strict=False):
            if name:
                live[name] = engine.share(value) if name in shares else value
                if observer:
                    observer(node, name, engine.array(value))
        for name in frees:
            del live[name]
    return {name: read(name) for name in plan.outputs}
