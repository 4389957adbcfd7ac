"""A backend that runs what it supports, beside a fallback that runs the rest."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fakelowp.backends.protocol import Abilities, Backend, Program, abilities_of
from fakelowp.errors import Error, Unsupported
from fakelowp.float_flags import default_flags, process_flags
from fakelowp.graph import Graph, Node, Tensors
from fakelowp.graph.partition import cutter, partition


class Partitioned:
    def __init__(self, backend: Backend, fallback: Backend) -> None:
        self.backend, self.fallback = backend, fallback
        self.name = f"{backend.name}+{fallback.name}"
        own = abilities_of(backend)
        self.abilities = Abilities(
            {**abilities_of(fallback).versions, **own.versions}, own.profile, own.format
        )

    @process_flags
    def supports(self, node: Node, graph: Graph) -> bool:
        return self.backend.supports(node, graph) or self.fallback.supports(node, graph)

    @process_flags
    def compile(self, graph: Graph) -> "PartitionedProgram":
        cut, review = cutter(graph), abilities_of(self.backend).review
        parts = partition(
            graph.nodes,
            lambda node: self.backend.supports(node, graph),
            (lambda nodes: review(cut(nodes))) if review else None,
        )
        for node in (node for part in parts if not part.taken for node in part.nodes):
            if not self.fallback.supports(node, graph):
                raise Unsupported(f"neither {self.backend.name} nor {self.fallback.name} runs {node}")
        return PartitionedProgram(
            graph, [(self.backend if part.taken else self.fallback, cut(part.nodes)) for part in parts]
        )


class PartitionedProgram:
    """Runs `parts` in order. `placement` names the backend of each node."""

    def __init__(self, graph: Graph, parts: Sequence[tuple[Backend, Graph]]) -> None:
        self.graph = graph
        self._stages = [_Stage(backend, part, graph.constant_names) for backend, part in parts]
        self.placement = {node: name for stage in self._stages for node, name in stage.placement.items()}
        self._reads = Counter(name for _, part in parts for name in part.inputs) + Counter(graph.outputs)

    @process_flags
    def __call__(self, feeds: Mapping[str, np.ndarray]) -> Tensors:
        graph = self.graph
        for name in graph.inputs:
            if name not in feeds:
                raise Error(f"the input {name!r} is missing")
        live, unread = dict(feeds), self._reads.copy()
        for stage in self._stages:
            live.update((name, array) for name, array in stage(live).items() if unread[name])
            for name in stage.graph.inputs:
                unread[name] -= 1
                if not unread[name]:
                    del live[name]
        return {
            name: live[name]
            if name in graph.producers
            else np.array(graph.constants.get(name, live.get(name)))
            for name in graph.outputs
        }


class _Stage:
    """One part. It is compiled when it first runs if it needs shapes or constants that earlier parts make."""

    def __init__(self, backend: Backend, graph: Graph, constant_names: frozenset[str]) -> None:
        self.backend, self.graph = backend, graph
        self._constants = [name for name in graph.inputs if name in constant_names]
        self._programs: dict[tuple[object, ...], Program] = {}
        if not self._constants and all(type.is_static for type in graph.inputs.values()):
            self._programs[tuple(type.shape for type in graph.inputs.values())] = backend.compile(graph)

    def __call__(self, live: Mapping[str, np.ndarray]) -> Tensors:
        feeds = {name: self._as_declared(name, live[name]) for name in self.graph.inputs}
        shapes = tuple(array.shape for array in feeds.values())
        constants = {name: feeds.pop(name) for name in self._constants}
        if shapes not in self._programs:
            inputs = {name: self.graph.inputs[name] for name in feeds}
            graph = replace(self.graph, inputs=inputs, constants={**self.graph.constants, **constants})
            self._programs[shapes] = self.backend.compile(graph.bound_to(feeds))
        return self._programs[shapes](feeds)

    @property
    def placement(self) -> Mapping[str, str]:
        """The backend may have a fallback of its own, which shows once the part is compiled."""
        inner = getattr(next(iter(self._programs.values()), None), "placement", None)
        return inner or {node.name: self.backend.name for node in self.graph.nodes}

    @default_flags
    def _as_declared(self, name: str, array: np.ndarray) -> np.ndarray:
        """A profile may give results wider than their declared type, which only a profile can take."""
        dtype = self.graph.inputs[name].dtype
        if dtype is None or (abilities_of(self.backend).profile and name not in self._constants):
            return array
        with np.errstate(all="ignore"):
            return array.astype(dtype, copy=False)
