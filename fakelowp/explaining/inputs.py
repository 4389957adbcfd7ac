"""Fresh inputs for a graph, of the kinds that bring out a device's arithmetic."""

from collections.abc import Iterator
from itertools import cycle
from typing import get_args

import numpy as np

from fakelowp.graph import Graph, Tensors
from fakelowp.graph.precision import data_positions
from fakelowp.profiles import Format
from fakelowp.profiles.formats import format_of
from fakelowp.strategies.values import Role, draw_values

# Devices differ on NaN and infinity in ways that no profile describes, so inputs are finite.
_REGIMES = ("ordinary", "subnormal", "near_overflow", "ties", "wide", "cancellation", "subnormal", "zeros")
_ROLES: tuple[Role, ...] = get_args(Role)
_ALL_DATA = ("Pow", "BatchNormalization")


def varied_names(graph: Graph, feeds: Tensors) -> list[str]:
    """The inputs that may have any value. Indices, sizes and scales may not."""
    fixed, quantized = set(), set()
    for node in graph.nodes:
        if node.op.startswith("Int8"):
            quantized.add(node.inputs[0])
        if node.op not in _ALL_DATA:
            free = [] if node.op == "Range" else [0, *data_positions(node)]
            fixed.update(name for position, name in enumerate(node.inputs) if position not in free)
    return [
        name
        for name, array in feeds.items()
        if array.size
        and name not in fixed
        and (format_of(array.dtype) or (name in quantized and array.dtype == np.uint8))
    ]


def fresh_inputs(graph: Graph, feeds: Tensors, format: Format, seed: int) -> Iterator[Tensors]:
    """Endless new values for `varied_names`; none if there are no such inputs."""
    names = varied_names(graph, feeds)
    rng = np.random.default_rng(seed)
    for regime in cycle(_REGIMES if names else ()):
        leading = names[rng.integers(len(names)) if rng.random() < 0.5 else 0]
        roles = {name: _ROLES[0 if name == leading else rng.integers(1, len(_ROLES))] for name in names}
        yield {name: _like(feeds[name], rng, regime, format, roles[name]) for name in names}


def _like(
    original: np.ndarray, rng: np.random.Generator, regime: str, format: Format, role: Role
) -> np.ndarray:
    if original.dtype == np.uint8:
        return np.asarray(rng.integers(256, size=original.shape), np.uint8)
    values = draw_values(rng, regime, original.shape, format, original.dtype, role=role)
    # A variance or the argument of a logarithm would otherwise give little but NaN.
    keeps_sign = not np.signbit(original).any() and rng.random() < 0.5
    return np.asarray(np.abs(values)) if keeps_sign else values
