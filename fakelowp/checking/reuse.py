"""Keeps the last ONNX model that `run` compiled, so that a loop reads and packs its weights once."""

import copy
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fakelowp.backends import Backend
from fakelowp.backends.builtin import ProfileBackend
from fakelowp.checking.running import Compiled
from fakelowp.graph import Graph

# A ModelProto is recognised by a copy. A larger one than this is copied only once it has come twice.
_CHEAP_TO_COPY = 2**24
# A file that changed this recently could change again without its times showing it.
_SETTLED_NANOSECONDS = 2 * 10**9


class Ready(NamedTuple):
    graph: Graph
    compiled: Compiled


class _Kept(NamedTuple):
    ready: Ready
    call: tuple[object, ...]
    content: object  # a copy of the ModelProto, or the stamps of the files


_kept: _Kept | None = None
_last_model = 0


def recall(model: Any, feeds: Mapping[str, Any], backend: Backend) -> Ready | None:
    """What the last call compiled, if this one has the same model, backend, and kinds of feeds."""
    global _kept
    kept = _kept
    if kept and kept.call == _call(model, feeds, backend):
        with suppress(OSError):
            if kept.content == (_stamps(kept.ready.graph) if _is_path(model) else model):
                return kept.ready
    _kept = None  # before the next model is read, so that two are never in memory
    return None


def keep(model: Any, feeds: Mapping[str, Any], backend: Backend, ready: Ready, started: int) -> None:
    """`started` is time.time_ns() from before the model was read."""
    global _kept, _last_model
    graph, came_before = ready.graph, id(model) == _last_model
    _last_model = id(model)
    # Only these are pure: a real backend or a custom operator may have state.
    if not isinstance(backend, ProfileBackend) or any(node.domain for node in graph.nodes):
        return
    if _is_path(model):
        with suppress(OSError):
            stamps = _stamps(graph)
            if stamps and all(changed < started - _SETTLED_NANOSECONDS for changed, *_ in stamps):
                _kept = _Kept(ready, _call(model, feeds, backend), stamps)
    elif type(model).__name__ == "ModelProto" and (came_before or _weight_bytes(graph) <= _CHEAP_TO_COPY):
        _kept = _Kept(ready, _call(model, feeds, backend), copy.deepcopy(model))


def _weight_bytes(graph: Graph) -> int:
    return sum(array.nbytes for array in graph.constants.values())


def _is_path(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def _call(model: Any, feeds: Mapping[str, Any], backend: Backend) -> tuple[object, ...]:
    kinds = [
        (name, type(each), getattr(each, "dtype", object()), getattr(each, "shape", None))
        for name, each in feeds.items()
    ]
    return backend, os.path.realpath(model) if _is_path(model) else type(model), kinds


def _stamps(graph: Graph) -> list[tuple[int, ...]]:
    return [(s.st_ctime_ns, s.st_mtime_ns, s.st_size, s.st_ino) for s in map(Path.stat, graph.sources)]
