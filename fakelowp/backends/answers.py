"""Backends that answer for one graph only: a plain function, and results that a device has saved."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fakelowp.backends.protocol import Abilities, Program
from fakelowp.errors import BackendFailure
from fakelowp.frontends.feeds import is_torch_tensor
from fakelowp.graph import Graph, Node, Tensors
from fakelowp.profiles import Format, parse_format

_NAME = re.compile(r"(saved|function \w+)(?:,format=(\w+))?")


class Saved:
    """Gives these tensors, whatever it is fed. `format` is the type that all floats may have had."""

    def __init__(self, tensors: Tensors, format: Format | None = None, name: str = "saved") -> None:
        self.tensors, self.name = tensors, f"{name},format={format}" if format else name
        self.abilities = Abilities(format=format, whole_graph=True)

    def supports(self, node: Node, graph: Graph) -> bool:
        return True

    def compile(self, graph: Graph) -> Program:
        return lambda feeds: self.tensors


class Function(Saved):
    """Calls a function with the graph's inputs, in order.

    They are NumPy arrays, unless `arguments` has the originals, whose nesting, types and devices they take.
    `first` is what the function gave for those, if it has been called already.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any] = (),
        format: Format | None = None,
        first: Tensors | None = None,
    ) -> None:
        name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
        super().__init__(first or {}, format, f"function {name or 'unnamed'}")
        self._function, self._arguments, self._originals = function, arguments, arguments

    def compile(self, graph: Graph) -> Program:
        def run(feeds: Mapping[str, np.ndarray]) -> Tensors:
            if self.tensors:
                first, self.tensors, self._originals = self.tensors, {}, ()
                return first
            arrays = [feeds[name] for name in graph.inputs]
            # The first call gets the originals themselves, with their strides.
            arguments, self._originals = self._originals or _like(self._arguments, arrays) or arrays, ()
            return named_results(self._function(*arguments), graph.outputs)

        return run


def is_answer(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def as_recorded(name: str, tensors: Tensors) -> Saved:
    """What stands in for either backend when a dump is replayed."""
    label, format = _NAME.findall(name)[0]
    return Saved(tensors, parse_format(format) if format else None, label)


def leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        value = tuple(value.values())
    is_nested = isinstance(value, tuple | list) and not all(map(np.isscalar, value))
    return (
        [leaf for each in value for leaf in leaves(each)] if is_nested else [] if value is None else [value]
    )


def named_results(results: Any, names: Sequence[str]) -> dict[str, Any]:
    """Takes one tensor, several in order, or a mapping."""
    if isinstance(results, Mapping) and results.keys() >= set(names):
        return dict(results)
    if len(found := leaves(results)) != len(names):
        raise BackendFailure(f"it gave {len(found)} results, where the reference has {len(names)}")
    return dict(zip(names, found, strict=True))


def _like(original: Any, arrays: list[np.ndarray]) -> Any:
    """Takes an array for each tensor in `original`."""
    if isinstance(original, Mapping):
        return {key: _like(each, arrays) for key, each in original.items()}
    if isinstance(original, tuple | list):
        return [_like(each, arrays) for each in original]
    if is_torch_tensor(original):
        from fakelowp.backends.pytorch.tensors import to_tensor

        return to_tensor(arrays.pop(0), original.device).to(original.dtype)
    return arrays.pop(0) if is_tensor(original) else original


def is_tensor(value: object) -> bool:
    return hasattr(value, "__dlpack__")
