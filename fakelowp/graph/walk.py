"""Runs a graph node by node on an engine, which is the reference or the emulator.

The walk picks each node's arithmetic, moves data and frees what is dead. All rounding and all
arithmetic on floats is the engine's.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from fakelowp.errors import Error, Unsupported
from fakelowp.float_flags import default_flags
from fakelowp.graph.custom import instantiate_custom
from fakelowp.graph.extremes import with_extremes_clamped
from fakelowp.graph.model import Graph, Node, Tensors
from fakelowp.graph.movement import INTEGER_OPERATORS, MOVES, PREDICATES
from fakelowp.graph.precision import data_positions, declared_format, is_mixed, made_dtype, result_format
from fakelowp.operators import OWN, PREPARING
from fakelowp.profiles import Arithmetic, Profile, Rounding, load_builtin
from fakelowp.profiles.formats import FP32, FP64, Format, format_of

Value = TypeVar("Value")

# Called with a node, the name of one of its outputs or steps, and that tensor.
Observer = Callable[[Node, str, np.ndarray], None]


@dataclass(frozen=True)
class Call(Generic[Value]):
    """One node to compute. The inputs are as they were stored: the operator rounds those it should."""

    node: Node
    arithmetic: Arithmetic
    inputs: Sequence[Value | None]
    constant: Sequence[bool]
    observer: Observer | None = None


class Engine(Protocol[Value]):
    def wrap(self, array: np.ndarray, constant: bool) -> Value:
        """The engine's own form of an array of any dtype, with the same values."""

    def unwrap(self, value: Value) -> np.ndarray: ...

    def share(self, value: Value) -> Value:
        """Prepares a value that will be read more than once."""

    def round(self, value: Value, rounding: Rounding, call: Call[Value]) -> Value:
        """Rounds floats, or integers and booleans, once."""

    def compute(self, call: Call[Value]) -> Sequence[Value]:
        """At least as many results as the node has outputs."""


class _Slot(NamedTuple):
    value: Any
    format: Format | None  # the declared float type; None for other data
    raw: bool = False  # a feed or a constant, which nothing has rounded yet


class Walk:
    """A compiled graph: call it with feeds. What depends on constants alone is computed once."""

    def __init__(self, graph: Graph, profile: Profile, engine: Engine[Any]) -> None:
        self.graph, self.profile, self._engine = graph, profile, engine
        self._mixed = is_mixed(graph)
        self._custom = {node: instantiate_custom(node) for node in graph.nodes if node.domain}
        is_fixed = {node: not graph.constant_names.isdisjoint(node.outputs) for node in graph.nodes}
        self._fixed_nodes = [node for node in graph.nodes if is_fixed[node]]
        self._varying_nodes = [node for node in graph.nodes if not is_fixed[node]]
        self._fixed_slots: dict[str, _Slot] | None = None
        # These may share memory with what is kept between calls, as Reshape(constant, Shape(x)) does.
        self._lasting = set(graph.constant_names)
        for node in self._varying_nodes:
            if self._lasting.intersection(node.inputs[:1]):
                self._lasting.update(filter(None, node.outputs))

    @default_flags
    def __call__(self, feeds: Mapping[str, np.ndarray], observer: Observer | None = None) -> Tensors:
        graph = self.graph
        unread = dict(graph.uses)
        if self._fixed_slots is None or observer:
            fixed = {name: self._constant(array) for name, array in graph.constants.items()}
            self._run(self._fixed_nodes, fixed, dict(unread), observer)
            self._fixed_slots = fixed
        slots = dict(self._fixed_slots)
        for name, type in graph.inputs.items():
            if name not in feeds:
                raise Error(f"the input {name!r} is missing")
            slot = self._slot(feeds[name], constant=False)
            declared = slot.format and type.dtype is not None and format_of(type.dtype)
            slots[name] = slot._replace(format=declared) if declared else slot
        self._run(self._varying_nodes, slots, unread, observer)
        return {name: self._output(name, slots[name], feeds) for name in graph.outputs}

    def _slot(self, array: np.ndarray, constant: bool) -> _Slot:
        return _Slot(self._engine.wrap(array, constant), format_of(array.dtype), raw=True)

    def _constant(self, array: np.ndarray) -> _Slot:
        clamped = array if self._mixed else with_extremes_clamped(array, self.profile.arithmetic())
        return self._slot(clamped, constant=True)

    def _run(
        self, nodes: list[Node], slots: dict[str, _Slot], unread: dict[str, int], observer: Observer | None
    ) -> None:
        for node in nodes:
            inputs = [slots[name] if name else None for name in node.inputs]
            try:
                with np.errstate(all="ignore"):
                    results = self._node(node, inputs, observer)
            except Error as error:
                error.args = (f"{node}: {error}",)
                raise
            except (ValueError, IndexError, TypeError, KeyError, ArithmeticError, MemoryError) as error:
                shapes = ", ".join(str(list(slot.value.shape)) for slot in inputs if slot)
                raise Error(f"{node} cannot run on inputs of shapes {shapes}: {error}") from error
            if any(node.outputs[len(results) :]):
                raise Error(f"{node} has {len(node.outputs)} outputs, but the operator gives {len(results)}")
            for name, slot in zip(node.outputs, results, strict=False):
                if name and observer:
                    observer(node, name, self._engine.unwrap(slot.value))
                if unread.get(name, 0) > 1:
                    slots[name] = slot._replace(value=self._engine.share(slot.value))
                elif unread.get(name):
                    slots[name] = slot
            for name in filter(None, node.inputs):
                unread[name] -= 1
                if not unread[name]:
                    del slots[name]

    def arithmetic(self, node: Node, declared: Format) -> Arithmetic:
        if self.profile.format == FP64:
            return self.profile.arithmetic(node.op)
        if node.pinned:  # Caffe2's fake operators leave float64 data alone
            return load_builtin(node.pinned).arithmetic(node.op, FP64 if declared == FP64 else None)
        return self.profile.arithmetic(node.op, declared if self._mixed else None)

    def _node(self, node: Node, inputs: list[_Slot | None], observer: Observer | None) -> list[_Slot]:
        engine = self._engine
        formats = [slot.format if slot else None for slot in inputs]
        declared = declared_format(node, formats)
        constant = [name in self.graph.constant_names for name in node.inputs]
        values = [slot.value if slot else None for slot in inputs]
        call = Call(node, self.arithmetic(node, declared), values, constant, observer)
        if node.domain:
            results = self._custom[node](*(self._declared_array(slot) if slot else None for slot in inputs))
            return [self._slot(result, constant=False)._replace(raw=False) for result in results]
        if node.op in ("Cast", "CastLike"):
            return [self._cast(call, formats)]
        if node.op in MOVES:
            return self._move(call, inputs, declared)
        if node.op in PREDICATES:
            arrays = [
                self._rounded_array(call, i) if format else self._array(values[i])
                for i, format in enumerate(formats)
            ]
            return self._apply(PREDICATES[node.op], call, arrays, declared)
        if not any(formats[:1]) and node.op not in (*OWN, *PREPARING):
            if node.op not in INTEGER_OPERATORS:
                raise Unsupported("it needs floating-point data")
            return self._apply(INTEGER_OPERATORS[node.op], call, list(map(self._array, values)), declared)
        return [
            _Slot(result, format_of(result.dtype) and result_format(node, position, declared))
            for position, result in enumerate(engine.compute(call))
        ]

    def _array(self, value: Any) -> Any:
        return None if value is None else self._engine.unwrap(value)

    def _rounded(self, call: Call[Any], position: int, value: Any) -> Any:
        return self._engine.round(value, call.arithmetic.for_input(call.constant[position]), call)

    def _rounded_array(self, call: Call[Any], position: int) -> np.ndarray:
        return self._engine.unwrap(self._rounded(call, position, call.inputs[position]))

    def _apply(
        self, function: Callable[..., Any], call: Call[Any], arrays: list[Any], declared: Format
    ) -> list[_Slot]:
        results = function(*arrays, **call.node.attributes)
        constant = all(flag or not name for flag, name in zip(call.constant, call.node.inputs, strict=True))
        return [
            _Slot(self._engine.wrap(array, constant), format_of(array.dtype) and declared)
            for array in map(np.asarray, results if isinstance(results, tuple | list) else [results])
        ]

    def _move(self, call: Call[Any], inputs: list[_Slot | None], declared: Format) -> list[_Slot]:
        """A move rounds the feeds and constants that it reads; computed values pass untouched."""
        data = [(i, slot) for i in data_positions(call.node) if (slot := inputs[i])]
        floats = [i for i, slot in data if slot.format]
        raw = [i for i, slot in data if slot.format and slot.raw]
        # Rounding afterwards gives the same bits, and spares a Gather the rest of its table.
        afterwards = len(floats) == 1 and bool(raw)
        arrays = [
            self._rounded_array(call, i) if i in raw and not afterwards else self._array(value)
            for i, value in enumerate(call.inputs)
        ]
        results = self._apply(MOVES[call.node.op], call, arrays, declared)
        if not floats:  # floats made from nothing, as by ConstantOfShape
            return [
                slot._replace(format=format_of(made), raw=True) if (made := made_dtype(call.node)) else slot
                for slot in results
            ]
        if afterwards:
            return [
                slot._replace(value=self._rounded(call, raw[0], slot.value)) if slot.format else slot
                for slot in results
            ]
        return results

    def _cast(self, call: Call[Any], formats: list[Format | None]) -> _Slot:
        node, value = call.node, call.inputs[0]
        if node.op == "Cast":
            dtype = made_dtype(node)
        else:
            dtype = formats[1].dtype if formats[1] else self._array(call.inputs[1]).dtype
        assert dtype is not None
        target = format_of(dtype)
        if not target:
            array = self._rounded_array(call, 0) if formats[0] else self._array(value)
            return _Slot(self._engine.wrap(array.astype(dtype), call.constant[0]), None)
        if formats[0] and formats[0] != target:
            value = self._rounded(call, 0, value)
        rounding = self.arithmetic(node, target).for_input(call.constant[0])
        if rounding.format == target and dtype.itemsize == 1 and node.attributes.get("saturate", 1):
            rounding = replace(rounding, overflow="saturate")
        return _Slot(self._engine.round(value, rounding, call), target)

    def _declared_array(self, slot: _Slot) -> np.ndarray:
        array = self._engine.unwrap(slot.value)
        return array.astype(slot.format.dtype, copy=False) if slot.format else array

    def _output(self, name: str, slot: _Slot, feeds: Mapping[str, np.ndarray]) -> np.ndarray:
        """An output has its declared dtype, or a wider one if that could not hold the profile's values."""
        format = self.profile.format
        if slot.format and format == FP64:
            slot = slot._replace(format=FP64)
        elif slot.format and not self._mixed and not slot.format.holds(format):
            slot = slot._replace(format=FP32)
        with np.errstate(all="ignore"):
            array = self._declared_array(slot)
        borrowed = name in self._lasting or any(np.may_share_memory(array, each) for each in feeds.values())
        return array.copy() if borrowed or not (array.flags.c_contiguous and array.flags.writeable) else array
