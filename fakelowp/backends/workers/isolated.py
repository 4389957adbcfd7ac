"""Any backend, in a worker process."""

import itertools
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fakelowp.backends.protocol import Abilities, Program
from fakelowp.backends.workers.graphs import graph_to_message, types_to_message
from fakelowp.backends.workers.process import Worker
from fakelowp.errors import Error
from fakelowp.graph import Graph, Node, Tensors, TensorType
from fakelowp.graph.custom import LIBRARY_PATHS, is_registered
from fakelowp.profiles import Profile, parse_format


class Isolated:
    """The worker loads `inner`, a backend string. It keeps graphs and programs while we do."""

    def __init__(self, name: str, inner: str, timeout: float, profile: Profile | None = None) -> None:
        self.name = name
        self._keys = itertools.count()
        self._graph_keys: weakref.WeakKeyDictionary[Graph, int] = weakref.WeakKeyDictionary()
        self._supported: weakref.WeakKeyDictionary[Graph, dict[Node, bool]] = weakref.WeakKeyDictionary()
        path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._worker = Worker(name, [sys.executable], Path(__file__).with_name("host.py"), timeout, path)
        description = self._worker.start(f"{inner},isolate=false", list(map(str, LIBRARY_PATHS)))
        self.abilities = Abilities(
            description["versions"],
            profile,
            parse_format(description["format"]) if description["format"] else None,
            description["preferred_format"],
            **{name: self._method(name) for name in description["methods"]},
        )

    def _method(self, name: str) -> Any:
        """One that takes a graph first can be passed on as it is."""
        own = {"supports_operator": self._supports_operator, "compile_net": self._compile_net}
        return own.get(name) or partial(self._ask, name)

    def supports(self, node: Node, graph: Graph) -> bool:
        if graph not in self._supported:
            self._supported[graph] = dict(zip(graph.nodes, self._ask("supports", graph), strict=True))
        supported = self._supported[graph][node]
        if not supported and self.abilities.profile and node.is_custom and is_registered(node):
            raise Error(f"{node} was registered from Python, so the worker of {self.name} cannot run it")
        return supported

    def compile(self, graph: Graph) -> Program:
        return self._program(lambda key: self._worker.call("compile", key, self._sent(graph)))

    def _supports_operator(self, operator: Any, types: Mapping[str, TensorType], weights: Tensors) -> bool:
        return self._worker.call(
            "supports_operator", operator.SerializeToString(), types_to_message(types), weights
        )

    def _compile_net(
        self,
        net: Any,
        input_types: Mapping[str, TensorType],
        weights: Tensors,
        output_types: Mapping[str, TensorType],
        max_seq_size: int = 1,
        timeout_ms: int = 0,
    ) -> Program:
        arguments = (
            net.SerializeToString(),
            types_to_message(input_types),
            weights,
            types_to_message(output_types),
        )
        limits = max_seq_size, timeout_ms
        return self._program(lambda key: self._worker.call("compile_net", key, *arguments, *limits))

    def _program(self, build: Callable[[int], Any]) -> Program:
        key = next(self._keys)

        def run(feeds: Mapping[str, np.ndarray]) -> Tensors:
            with self._worker.lock:
                if not self._has(key):  # the process that compiled it has died
                    build(key)
                return self._worker.call("run", key, feeds)

        self._release_with(run, key)
        with self._worker.lock:
            placement = build(key)
        if placement is not None:
            run.placement = placement  # type: ignore[attr-defined]
        return run

    def _ask(self, function: str, graph: Graph, *arguments: Any) -> Any:
        with self._worker.lock:
            return self._worker.call(function, self._sent(graph), *arguments)

    def _sent(self, graph: Graph) -> int:
        if graph not in self._graph_keys:
            self._graph_keys[graph] = next(self._keys)
            self._release_with(graph, self._graph_keys[graph])
        key = self._graph_keys[graph]
        if not self._has(key):
            self._worker.call("keep", key, graph_to_message(graph))
        return key

    def _has(self, key: int) -> bool:
        return self._worker.call("prepare", list(map(str, LIBRARY_PATHS)), key)

    def _release_with(self, owner: object, key: int) -> None:
        weakref.finalize(owner, _release, weakref.ref(self._worker), key).atexit = False


def _release(worker: "weakref.ref[Worker]", key: int) -> None:
    if alive := worker():
        alive.call_when_idle("release", key)
