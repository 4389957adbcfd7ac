"""Fresh inputs for a graph, of the kinds that bring out a device's arithmetic."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import cycle
from typing import get_args

import numpy as np

from fakelowp.graph import Graph, Tensors
from fakelowp.profiles import Format
from fakelowp.profiles.formats import format_of
from fakelowp.records import Role, Trait
from fakelowp.strategies.values import Use, draw_values

_NEARBY = "nearby"  # the failing case, disturbed: where a story that fits it by luck is likeliest to break
_SCALED = "scaled"  # the failing case, smaller each time, which shows where the fault sets in
_SCALE_STEP = 0.6
# Devices differ on NaN and infinity in ways that no profile describes, so none are drawn.
_REGIMES = (
    *("ordinary", "subnormal", _NEARBY, "near_overflow", "ties", _NEARBY),
    *("wide", "cancellation", _NEARBY, "subnormal", "zeros"),
)
_USES: tuple[Use, ...] = get_args(Use)
_RUNS_OF_ONE_COMPILATION = 10


def _varied(graph: Graph, tensors: Mapping[str, np.ndarray]) -> Tensors:
    """Those of the tensors that may have any value. Indices, sizes and scales may not."""
    fixed, quantised = set[str](), set[str]()
    for node in graph.nodes:
        if node.has(Trait.QUANTISED):
            quantised.add(node.inputs[0])
        is_range = node.has(Trait.FLOAT_SHAPE) and node.has(Trait.MOVES)
        fixed.update(node.inputs if is_range else node.inputs_as(Role.INDEX))
    return {
        name: array
        for name, array in tensors.items()
        if array.size
        and name not in fixed
        and (format_of(array.dtype) or (name in quantised and array.dtype == np.uint8))
    }


def fresh_inputs(
    graph: Graph, feeds: Tensors, format: Format, seed: int
) -> Iterator[tuple[Tensors, Tensors]]:
    """Endless new values for the inputs and for the constants, unless neither may vary.

    New constants need a new compilation, so the same dict comes for several inputs in a row.
    """
    inputs, originals = _varied(graph, feeds), _varied(graph, graph.constants)
    constants = originals
    rng = np.random.default_rng(seed)
    names, scale = list(inputs), 1.0
    for number, regime in enumerate(cycle((*_REGIMES, _SCALED) if inputs or constants else ())):
        if constants and number and number % _RUNS_OF_ONE_COMPILATION == 0:
            for_weights = rng.choice([*_REGIMES, *["ordinary", _NEARBY] * 3])
            constants = _drawn(originals, rng, for_weights, format, leading="")
        leading = names[rng.integers(len(names)) if rng.random() < 0.5 else 0] if names else ""
        if regime == _SCALED:
            scale *= _SCALE_STEP
            yield {name: _scaled(array, scale) for name, array in inputs.items()}, constants
        else:
            yield _drawn(inputs, rng, regime, format, leading), constants


def with_constants(graph: Graph, tensors: Mapping[str, np.ndarray]) -> Graph:
    """The graph with new values for those of its constants that are among the tensors."""
    changed = {name: tensors[name] for name in graph.constants if name in tensors}
    return replace(graph, constants={**graph.constants, **changed}) if changed else graph


def _drawn(
    originals: Tensors, rng: np.random.Generator, regime: str, format: Format, leading: str
) -> Tensors:
    roles = {name: _USES[0 if name == leading else rng.integers(1, len(_USES))] for name in originals}
    return {name: _like(array, rng, regime, format, roles[name]) for name, array in originals.items()}


def _like(
    original: np.ndarray, rng: np.random.Generator, regime: str, format: Format, role: Use
) -> np.ndarray:
    if original.dtype == np.uint8:
        return np.asarray(rng.integers(256, size=original.shape), np.uint8)
    if regime == _NEARBY:
        return _disturbed(original, rng, format)
    values = draw_values(rng, regime, original.shape, format, original.dtype, role=role)
    # A variance or the argument of a logarithm would otherwise give little but NaN.
    keeps_sign = not np.signbit(original).any() and rng.random() < 0.5
    return np.asarray(np.abs(values)) if keeps_sign else values


def _scaled(original: np.ndarray, scale: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(original.astype(np.float64) * scale).astype(original.dtype)


def _disturbed(original: np.ndarray, rng: np.random.Generator, format: Format) -> np.ndarray:
    """A few elements change their sign, their exponent or their last bits."""
    shape = original.shape
    factors = np.choose(
        rng.integers(3, size=shape),
        [
            -1.0,
            np.ldexp(1.0, rng.integers(-8, 9, shape)),
            1 + np.ldexp(rng.integers(-4, 5, shape), -format.mantissa_bits),
        ],
    )
    chosen = rng.random(shape) < min(0.5, 2 / original.size)
    with np.errstate(all="ignore"):
        return np.where(chosen, original.astype(np.float64) * factors, original).astype(original.dtype)
