"""Records of control flow. Each function runs its subgraphs on the values of whichever engine it is given."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph import Graph, TensorType
from fakelowp.graph.builder import TRIPS
from fakelowp.graph.execution import Engine
from fakelowp.graph.shapes import Shape, checked_shape
from fakelowp.records import Role, Trait, record

MOST_TRIPS = 100_000

Subgraphs = Mapping[str, Callable[..., list[Any]]]


def _one(engine: Engine[Any], value: Any, what: str) -> Any:
    if (array := engine.array(value)).size != 1:
        raise Error(f"the {what} must be one value, not of shape {list(array.shape)}")
    return array.item()


def _branch(subgraphs: Subgraphs, engine: Engine[Any], condition: Any, *captured: Any, **_: Graph) -> Any:
    return subgraphs["then_branch" if _one(engine, condition, "condition") else "else_branch"](*captured)


def _trip(subgraphs: Subgraphs, engine: Engine[Any], number: int, *inputs: Any) -> list[Any]:
    token = TRIPS.set((*TRIPS.get(), number))
    try:
        return [*map(engine.share, subgraphs["body"](*inputs))]
    finally:
        TRIPS.reset(token)


def _stacked(engine: Engine[Any], rows: Sequence[Any], axis: int, body: Graph, output: str) -> Any:
    if rows:
        checked_shape((len(rows), *rows[0].shape))
        return engine.moved(lambda *arrays: np.stack(arrays, axis), *rows)
    type = body.types[output]
    shape = [size if isinstance(size, int) else 0 for size in type.shape or ()]
    return engine.load(np.moveaxis(np.zeros((0, *shape), type.dtype), 0, axis), constant=False)


def _with_shapes(body: Graph, shapes: Sequence[Shape]) -> Graph:
    """If it makes no trip, only inference can tell the shapes of its results."""
    return body.bound_to(
        {name: TensorType(None, each) for name, each in zip(body.inputs, shapes, strict=True)}
    )


def _loop(
    subgraphs: Subgraphs, engine: Engine[Any], most: Any, going: Any, *rest: Any, body: Graph, captures: int
) -> list[Any]:
    size, heeds_condition = len(rest) - captures, going is not None
    carried, gathered = [engine.moved(np.copy, each) for each in rest[:size]], list[list[Any]]()
    going = going if heeds_condition else engine.load(np.array(True), constant=False)
    for trip in count() if most is None else range(_one(engine, most, "trip count")):
        if heeds_condition and not _one(engine, going, "condition"):
            break
        if trip == MOST_TRIPS:
            raise Error(f"it has not ended after {MOST_TRIPS:,} trips, which is the limit")
        number = engine.load(np.array(trip, np.int64), constant=False)
        going, *results = _trip(subgraphs, engine, trip, number, going, *carried, *rest[size:])
        carried = results[:size]
        gathered.append(results[size:])
    body = _with_shapes(body, [(), (), *(x.shape for x in rest)])
    names = enumerate(body.outputs[1 + size :])
    return carried + [_stacked(engine, [row[at] for row in gathered], 0, body, name) for at, name in names]


def _row(at: int, axis: int, x: np.ndarray) -> np.ndarray:
    return np.moveaxis(x, axis, 0)[at, ...]


def _scan(
    subgraphs: Subgraphs,
    engine: Engine[Any],
    *inputs: Any,
    body: Graph,
    captures: int,
    num_scan_inputs: int,
    **layout: Sequence[int],
) -> list[Any]:
    end = len(inputs) - captures
    size = end - num_scan_inputs

    def ways(side: str, count: int) -> list[tuple[int, int]]:
        """The axis of each, and whether it goes backwards."""
        axes, directions = (layout.get(f"scan_{side}_{each}", [0] * count) for each in ("axes", "directions"))
        return list(zip(axes, directions, strict=True))

    scanned = list(zip(inputs[size:end], ways("input", num_scan_inputs), strict=True))
    if len(lengths := {x.shape[axis] for x, (axis, _) in scanned}) != 1:
        raise Error(f"the inputs that it scans must have one length, not {sorted(lengths)}")
    carried, gathered = [engine.moved(np.copy, each) for each in inputs[:size]], []
    for trip in range(*lengths):
        rows = [engine.moved(partial(_row, ~trip if back else trip, axis), x) for x, (axis, back) in scanned]
        results = _trip(subgraphs, engine, trip, *carried, *rows, *inputs[end:])
        carried = results[:size]
        gathered.append(results[size:])
    shapes = [x.shape for x in inputs]
    shapes[size:end] = [tuple(np.delete(x.shape, axis).tolist()) for x, (axis, _) in scanned]
    body = _with_shapes(body, shapes)
    outputs = enumerate(zip(body.outputs[size:], ways("output", len(body.outputs) - size), strict=True))
    return carried + [
        _stacked(engine, [row[at] for row in gathered][:: -1 if back else 1], axis, body, name)
        for at, (name, (axis, back)) in outputs
    ]


record("If", Trait.NONE, roles=(Role.INDEX, Role.DATA), control=_branch)
record(
    "Loop", Trait.NONE, attributes={"captures": 0}, roles=(Role.INDEX, Role.INDEX, Role.DATA), control=_loop
)
record("Scan", Trait.NONE, attributes={"captures": 0}, control=_scan)
