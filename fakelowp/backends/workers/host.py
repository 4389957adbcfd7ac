"""What a worker does for an isolated backend. Each function answers the request of its name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from fakelowp.backends import load_backend
from fakelowp.backends.protocol import abilities_of
from fakelowp.backends.workers.graphs import Message, graph_from_message, types_from_message
from fakelowp.errors import BackendFailure
from fakelowp.graph import Tensors
from fakelowp.graph.custom import LIBRARY_PATHS

_backend: Any
_abilities: Any
_kept: dict[int, Any] = {}  # graphs and programs, by the parent's key for them


def start(spec: str, libraries: Sequence[str]) -> Message:
    global _backend, _abilities
    prepare(libraries, 0)
    _backend = load_backend(spec)
    _abilities = abilities_of(_backend)
    return {
        "versions": _abilities.versions,
        "preferred_format": _abilities.preferred_format,
        "format": str(_abilities.format or ""),
        "methods": [name for name, value in vars(_abilities).items() if callable(value)],
    }


def prepare(libraries: Sequence[str], wanted: int) -> bool:
    """Catches up with the parent, and says whether this process has what it wants."""
    for path in libraries:
        if Path(path) not in LIBRARY_PATHS:
            resolve_name("fakelowp.library:load")(path)  # by name, since that layer is above this one
    return wanted in _kept


def release(key: int) -> None:
    _kept.pop(key, None)


def keep(key: int, graph: Message) -> None:
    _kept[key] = graph_from_message(graph)


def supports(graph: int) -> list[bool]:
    return [bool(_backend.supports(node, _kept[graph])) for node in _kept[graph].nodes]


def compile(key: int, graph: int) -> dict[str, str] | None:
    _kept[key] = _backend.compile(_kept[graph])
    return getattr(_kept[key], "placement", None)


def run(program: int, feeds: Tensors) -> Tensors:
    results = _kept[program](feeds)
    if not isinstance(results, Mapping):
        raise BackendFailure(f"the backend gave a {type(results).__name__}, not a dict of arrays")
    return {name: np.asarray(array) for name, array in results.items()}


def gradients(graph: int, feeds: Tensors, output_gradients: Tensors) -> Tensors:
    return _abilities.gradients(_kept[graph], feeds, output_gradients)


def review(graph: int) -> bool:
    return bool(_abilities.review(_kept[graph]))


def why_unsupported(graph: int, position: int) -> str:
    return str(_abilities.why_unsupported(_kept[graph], position))


def supports_operator(operator: bytes, types: Message, weights: Tensors) -> bool:
    return bool(_abilities.supports_operator(operator, types_from_message(types), weights))


def compile_net(
    key: int, net: bytes, inputs: Message, weights: Tensors, outputs: Message, *limits: int
) -> None:
    _kept[key] = _abilities.compile_net(
        net, types_from_message(inputs), weights, types_from_message(outputs), *limits
    )
