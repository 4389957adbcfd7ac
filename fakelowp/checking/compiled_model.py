"""`fakelowp.compile`, and `fakelowp.run`, which keeps the last ONNX model that it compiled."""

import copy
import os
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fakelowp.backends import Backend
from fakelowp.backends.builtin import ProfileBackend
from fakelowp.checking.defaults import DEFAULT_BACKEND
from fakelowp.checking.programs import Compiled, Outputs, profile_of, require_support, with_fallback
from fakelowp.deadlines import outside_deadline
from fakelowp.errors import BackendFailure, Unsupported
from fakelowp.float_flags import default_flags
from fakelowp.frontends import ModelLoader
from fakelowp.graph import Graph
from fakelowp.graph.precision import why_nothing_is_narrow
from fakelowp.graph.program import REMEMBERED_KINDS

# A ModelProto is recognised by a copy. A larger one than this is copied only once it has come twice.
_CHEAP_TO_COPY = 2**24
# A file that changed this recently could change again without its times showing it.
_SETTLED_NANOSECONDS = 2 * 10**9


class CompiledModel:
    """Call it with feeds. A real backend compiles anew for each new shape, and ours do not."""

    def __init__(self, model: Any, backend: Backend, init_net: Any) -> None:
        self._load, self._backend = ModelLoader(model, init_net), backend
        self._programs: dict[object, Compiled] = {}
        self._graph: Graph | None = None

    @outside_deadline
    @default_flags
    def __call__(self, feeds: Any) -> Outputs:
        graph, tensors = self._load(feeds)
        self._graph, takes_any_shape = graph, isinstance(self._backend, ProfileBackend)
        key = graph, *[(x.dtype, takes_any_shape or x.shape) for x in tensors.values()]
        try:
            if key not in self._programs:
                require_support(self._backend, bound := graph.bound_to(tensors))
                warn_if_nothing_is_narrow(bound, self._backend)
                if len(self._programs) >= REMEMBERED_KINDS:
                    self._programs.clear()
                self._programs[key] = Compiled(self._backend, graph if takes_any_shape else bound)
            outputs = self._programs[key](tensors)
            outputs.assumed = self._programs[key].assumed
            return outputs
        except (Unsupported, BackendFailure) as error:
            clear_the_model(graph.bound_to(tensors), self._backend)
            if isinstance(error, Unsupported) and error.remedy:
                raise Unsupported(f"{error}{error.remedy}") from None
            raise


@outside_deadline
@default_flags
def compile(
    model: Any, backend: Any = DEFAULT_BACKEND, *, init_net: Any = None, fallback: Any = None
) -> CompiledModel:
    """A function of the feeds that gives what `run` gives, and reads and packs the weights only once.

    An ONNX model is read now. A module or a net is read when it first meets feeds of each shape.
    """
    compiled = CompiledModel(model, with_fallback(backend, fallback), init_net)
    compiled._load.preload()
    return compiled


class _Kept(NamedTuple):
    compiled: CompiledModel
    call: tuple[object, ...]
    content: object  # a copy of the ModelProto, or the stamps of the files


_kept: _Kept | None = None
_last_model = 0


@outside_deadline
@default_flags
def run(
    model: Any, feeds: Any, backend: Any = DEFAULT_BACKEND, *, init_net: Any = None, fallback: Any = None
) -> Outputs:
    """The model's outputs by name; their `.placement` says which backend ran each node.

    `model` is a path, a ModelProto, a NetDef (with `init_net`) or an nn.Module. Operators that the
    backend does not support are an error, unless `fallback` names a backend for them.
    """
    global _kept, _last_model
    loaded, is_path, kept = with_fallback(backend, fallback), isinstance(model, str | os.PathLike), _kept
    call = loaded, os.path.realpath(model) if is_path else id(model), init_net is None
    if kept and kept.call == call and kept.content == (_stamps(kept.compiled._graph) if is_path else model):
        return kept.compiled(feeds)
    _kept = kept = None  # before the next model is read, so that two are never in memory
    started, compiled = time.time_ns(), CompiledModel(model, loaded, init_net)
    outputs, graph = compiled(feeds), compiled._graph
    came_before, _last_model = id(model) == _last_model, id(model)
    # Only these are pure: a real backend or a custom operator may have state.
    if (
        graph
        and graph.opset
        and isinstance(loaded, ProfileBackend)
        and not any(n.is_custom for n in graph.nodes)
    ):
        if is_path and (stamps := _stamps(graph)) and max(stamps)[0] < started - _SETTLED_NANOSECONDS:
            _kept = _Kept(compiled, call, stamps)
        elif type(model).__name__ == "ModelProto" and (came_before or _weight_bytes(graph) <= _CHEAP_TO_COPY):
            _kept = _Kept(compiled, call, copy.deepcopy(model))
    return outputs


def _weight_bytes(graph: Graph) -> int:
    return sum(array.nbytes for array in graph.constants.values())


def _stamps(graph: Graph | None) -> list[tuple[int, ...]]:
    with suppress(OSError):
        stats = map(Path.stat, graph.sources if graph else ())
        return [(each.st_ctime_ns, each.st_mtime_ns, each.st_size, each.st_ino) for each in stats]
    return []


def clear_the_model(graph: Graph, *backends: Backend) -> None:
    """Only our own engines define what an invalid model computes."""
    if not all(map(profile_of, backends)):
        from fakelowp.frontends.validation import require_valid

        require_valid(graph)


def warn_if_nothing_is_narrow(graph: Graph, backend: Backend) -> None:
    profile, is_pinned = profile_of(backend), any(node.pinned for node in graph.nodes)
    if (
        profile
        and profile.format.is_narrow
        and not is_pinned
        and (reason := why_nothing_is_narrow(graph, profile))
    ):
        warnings.warn(reason, stacklevel=1)
