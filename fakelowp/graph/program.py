"""A graph compiled for an engine: a function from arrays to arrays."""

from collections.abc import Hashable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fakelowp.errors import Error
from fakelowp.float_flags import default_flags
from fakelowp.graph.execution import Engine, Observer, execute
from fakelowp.graph.model import Graph
from fakelowp.graph.nodes import Tensors, TensorType
from fakelowp.graph.plan import Plan, resolve_as_is
from fakelowp.graph.rewrites import rewrite
from fakelowp.profiles import Profile
from fakelowp.profiles.formats import FP32, FP64
from fakelowp.records import Trait

Kinds = tuple[tuple[np.dtype, tuple[int, ...]], ...]  # the dtype and shape of each feed

REMEMBERED_KINDS = 64
# The two engines of a check run one plan, so that its bodies are expanded once.
_in_use = WeakValueDictionary[Hashable, Plan]()


class PlannedProgram:
    """Feeds of any shapes share one plan, and so its prepared weights, unless a rewrite tells them apart."""

    def __init__(self, graph: Graph, profile: Profile, engine: Engine[Any]) -> None:
        self.graph, self.profile, self.engine = graph, profile, engine
        self._plans: dict[Hashable, Plan] = {}
        self._by_kinds: dict[Kinds, Plan] = {}
        self.is_narrow = False  # whether any plan so far rounds to a narrow format
        self.is_custom = bool([engine.custom(node) for node in graph.nodes if node.is_custom])

    @default_flags
    def __call__(self, feeds: Mapping[str, np.ndarray], observer: Observer | None = None) -> Tensors:
        try:
            arrays = [feeds[name] for name in self.graph.inputs]
        except KeyError as error:
            raise Error(f"the input {error.args[0]!r} is missing") from None
        return self.run(tuple([(array.dtype, array.shape) for array in arrays]), arrays, observer)

    @np.errstate(all="ignore")
    def run(self, kinds: Kinds, arrays: list[np.ndarray], observer: Observer | None) -> Tensors:
        plan, engine, outputs = self.plan_for(kinds), self.engine, {}
        feeds = {
            name: engine.load(x, constant=False) for name, x in zip(self.graph.inputs, arrays, strict=True)
        }
        for name, value in execute(plan, feeds, engine, observer).items():
            array = engine.array(value)
            borrowed = name in plan.lasting or any(np.may_share_memory(array, each) for each in arrays)
            copy = True if borrowed or not array.flags.writeable else None
            outputs[name] = np.array(array, self.output_dtype(plan, name), copy=copy, order="C")
        return outputs

    def output_dtype(self, plan: Plan, name: str) -> np.dtype | None:
        """The declared float type, or a wider one if that could not hold the profile's values."""
        declared, format = plan.slots[name].format, self.profile.format
        if not declared or format == FP64:
            return FP64.dtype if declared else None
        is_code = name in plan.graph.producers and plan.graph.producers[name].has(Trait.QUANTISES)
        return (FP32 if plan.converts and not (is_code or declared.holds(format)) else declared).dtype

    def plan_for(self, kinds: Kinds) -> Plan:
        if kinds not in self._by_kinds:
            if len(self._by_kinds) >= REMEMBERED_KINDS:
                self._by_kinds.clear()
            types = {
                name: declared if declared.is_static else TensorType(*kind)
                for (name, declared), kind in zip(self.graph.inputs.items(), kinds, strict=True)
            }
            graph = rewrite(self.graph.bound_to(types), self.profile)
            dtypes = [type.dtype for type in (graph.types if self.is_custom else graph.inputs).values()]
            key = (*dtypes, *[(node.op, node.inputs, node.outputs) for node in graph.nodes])
            if key not in self._plans:
                shared = self.graph, id(self.profile), kinds
                plan = _in_use.get(shared) or resolve_as_is(graph, self.profile)
                self._plans[key] = _in_use[shared] = plan
                roundings = (each for step in plan.steps for each in (*step.reads, step.writes) if each)
                formats = [step.arithmetic.format for step in plan.steps if step.computes]
                self.is_narrow |= any(step.arithmetic.unquantised for step in plan.steps) or any(
                    each.is_narrow for each in (*formats, *(each.format for each in roundings))
                )
            self._by_kinds[kinds] = self._plans[key]
        return self._by_kinds[kinds]
