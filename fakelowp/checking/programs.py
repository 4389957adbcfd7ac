"""Runs a graph on one backend, and says who ran what."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from fakelowp.backends import Backend, Program, load_backend
from fakelowp.backends.builtin import ProfileBackend
from fakelowp.backends.partitioned import Partitioned
from fakelowp.backends.protocol import abilities_of
from fakelowp.errors import BackendFailure, CompileFailure, Error, Unsupported
from fakelowp.float_flags import default_flags, process_flags
from fakelowp.frontends.feeds import as_array
from fakelowp.graph import Graph, Tensors
from fakelowp.graph.custom import is_registered
from fakelowp.graph.nodes import list_by_operator
from fakelowp.graph.plan import assumed_operators
from fakelowp.graph.precision import cast_taken
from fakelowp.profiles import Profile


class Outputs(dict[str, np.ndarray]):
    """A model's outputs by name. `placement` names the backend that ran each node."""

    placement: Mapping[str, str]
    cast: str | None = None  # the rule that a profile took, if the model has several float types
    assumed: tuple[str, ...] = ()  # the operators whose arithmetic the profile only assumes


def as_backend(given: Any) -> Backend:
    """As load_backend, without its check of an object against the protocol, which a sweep would feel."""
    return given if hasattr(given, "supports") else load_backend(given)


def primary(backend: Backend) -> Backend:
    """The backend itself, without its fallback."""
    return backend.backend if isinstance(backend, Partitioned) else backend


def profile_of(backend: Backend) -> Profile | None:
    return abilities_of(backend).profile


def with_fallback(backend: Any, fallback: Any) -> Backend:
    """Loads a backend. What it does not support runs on `fallback`, unless that is None."""
    loaded = load_backend(backend)
    if fallback is not None and abilities_of(loaded).whole_graph:
        raise Error(f"{loaded.name} answers for the whole model, so it takes no fallback")
    return loaded if fallback is None else Partitioned(primary(loaded), load_backend(fallback))


def require_support(backend: Backend, graph: Graph) -> None:
    """Raises Unsupported with every node that the backend lacks."""
    with blaming(backend, CompileFailure):
        lacking = [node for node in graph.nodes if not backend.supports(node, graph)]
    if not lacking:
        return
    message = f"{backend.name} does not support {list_by_operator(lacking)}"
    ask = abilities_of(backend).why_unsupported
    with blaming(backend, CompileFailure):
        message += f" ({why})" if ask and (why := ask(graph, graph.nodes.index(lacking[0]))) else ""
    if any(node.is_custom and not is_registered(node) for node in lacking):
        raise Unsupported(
            f"{message}; a custom operator needs its library, from --library or fakelowp.library.load, "
            "or a runtime that has it, as with --fallback onnxruntime"
        )
    error = Unsupported(message)
    if not isinstance(backend, Partitioned):
        error.remedy = "; to run those elsewhere, name a fallback, as with --fallback onnxruntime"
    raise error


@contextmanager
def blaming(backend: Backend, failure: type[BackendFailure]) -> Iterator[None]:
    """Whatever a backend raises by accident is its failure, not ours."""
    try:
        with process_flags:
            yield
    except (Error, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise failure(
            f"{backend.name} raised {type(error).__name__}: {error}", traceback.format_exc()
        ) from error


class Compiled:
    """A graph that is ready to run on a backend, which must support it."""

    def __init__(self, backend: Backend, graph: Graph) -> None:
        self._backend, self._graph = backend, graph
        with blaming(backend, CompileFailure):
            self._program: Program = backend.compile(graph)
        placed = getattr(self._program, "placement", None)
        self.placement = dict(placed or {node.name: backend.name for node in graph.nodes})
        self._cast = cast_taken(graph, profile_of(backend))

    @cached_property
    def assumed(self) -> tuple[str, ...]:
        return assumed_operators(self._graph, profile_of(self._backend))

    def __call__(self, feeds: Tensors) -> Outputs:
        backend, graph = self._backend, self._graph
        with blaming(backend, BackendFailure):
            if isinstance(backend, ProfileBackend):
                outputs = Outputs(self._program(feeds))
            else:
                results = self._program(private_feeds(backend, graph, feeds))
                outputs = Outputs(received(backend, results, graph.outputs))
        outputs.placement, outputs.cast = self.placement, self._cast
        return outputs


@default_flags
def private_feeds(backend: Backend, graph: Graph, feeds: Tensors) -> Tensors:
    """Copies, in case the backend writes to them. Only one that converts gets floats wider than declared."""
    converts = profile_of(backend) or abilities_of(backend).format
    with np.errstate(all="ignore"):
        return {
            name: np.array(feeds[name], None if converts else type.dtype, order="C")
            for name, type in graph.inputs.items()
        }


def received(backend: Backend, results: Any, names: Any = None) -> Tensors:
    """Copies of a backend's results, which it may write over in its next run."""
    if not isinstance(results, Mapping):
        raise BackendFailure(f"{backend.name} gave a {type(results).__name__}, not a dict of arrays")
    if missing := [name for name in names or () if name not in results]:
        raise BackendFailure(f"{backend.name} gave no output {', '.join(map(repr, missing))}")
    try:
        return {name: as_array(results[name], f"its result {name!r}").copy() for name in names or results}
    except Error as error:
        raise BackendFailure(f"{backend.name}: {error}") from None


def require_work(backend: Backend, placement: Mapping[str, str]) -> None:
    own, runners = primary(backend).name, set(placement.values())
    if own in runners:
        return
    # A backend that partitions inside a worker is named there without the worker's options.
    fallback = backend.fallback.name if isinstance(backend, Partitioned) else None
    if own.partition(",")[0] not in {name.partition(",")[0] for name in runners if name != fallback}:
        raise Unsupported(f"{own} ran no node; {' and '.join(sorted(runners))} ran them all")
