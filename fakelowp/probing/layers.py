"""Learns the recipe, the accumulator and the roundings of each operator that is not unary."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from fakelowp.backends import Backend
from fakelowp.graph import Graph, Tensors
from fakelowp.operators import PRODUCTS
from fakelowp.probing import experiments, moves
from fakelowp.probing.devices import compiled, operator_graph, with_constants
from fakelowp.probing.evidence import Guess, Run
from fakelowp.probing.search import Tier
from fakelowp.probing.trees import IN_INDEX_ORDER
from fakelowp.profiles import KNOBS, Format
from fakelowp.profiles.formats import FP32, FP64
from fakelowp.strategies import REGIMES
from fakelowp.strategies.values import Role, Shape, draw_values

EFFORT = 4000
ROLES: tuple[Role, ...] = ("first", "factor", "addend")


class Layer(NamedTuple):
    """The inputs to try an operator on, and the knobs that only it has."""

    shapes: tuple[Shape, ...]
    recipes: tuple[str, ...] = ()
    variants: tuple[dict[str, Any], ...] = ({},)  # of the attributes
    terms: int = 0  # in each sum
    long: Shape = ()  # an input with more terms than a narrow format can count


_ROWS, _WINDOW = (64, 70), {"kernel_shape": (3, 3), "pads": (1, 1, 1, 1)}
LAYERS = {
    "MatMul": Layer(((8, 5), (5, 8)), terms=5),
    "Gemm": Layer(((32, 21), (21, 16), (16,)), ("bias",), ({}, {"alpha": 1.3, "beta": 0.7}), 21),
    "Conv": Layer(((2, 5, 6, 6), (8, 5, 3, 3), (8,)), ("bias", "conv_order", "padding"), (_WINDOW,), 45),
    "ReduceSum": Layer((_ROWS,), terms=70),
    "ReduceMean": Layer((_ROWS,), terms=70, long=(16, 2071)),
    "GlobalAveragePool": Layer(((8, 8, 7, 10),), terms=70, long=(2, 8, 1, 2071)),
    "AveragePool": Layer(((2, 8, 7, 7),), (), (_WINDOW,), 9),
    "MaxPool": Layer(((2, 8, 7, 7),), ("maximum",), (_WINDOW,)),
    "BatchNormalization": Layer(((2, 64, 4, 4), *[(64,)] * 4), ("batch_norm",)),
    "LayerNormalization": Layer((_ROWS, (70,), (70,)), ("layer_norm",), terms=70),
    "Softmax": Layer((_ROWS,), ("softmax",), terms=70),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), Layer(((40, 40), (40,)))),
}


def record(
    backend: Backend, dtype: np.dtype, operator: str, layer: Layer, format: Format, rng: np.random.Generator
) -> list[Run]:
    """The backend's results on values of every kind."""

    @np.errstate(all="ignore")
    def fed(arrays: Sequence[np.ndarray]) -> Tensors:
        feeds = {f"x{position}": array.astype(dtype) for position, array in enumerate(arrays)}
        return feeds | {"x4": np.abs(feeds["x4"])} if operator == "BatchNormalization" else feeds

    def runs(graph: Graph, inputs: Sequence[Tensors], terms: int) -> list[Run]:
        program = compiled(backend, graph)
        return [Run(graph, feeds, program(feeds)["y"], 1.5 + terms * 0.05) for feeds in inputs]

    inputs, recorded = list(map(fed, _inputs(layer, format, dtype, rng))), []
    graphs = [operator_graph(operator, inputs[0], **attributes) for attributes in layer.variants]
    for graph in graphs:
        recorded += runs(graph, inputs, layer.terms)
    if operator in PRODUCTS:  # whose weights may be clipped when they are loaded
        first, *weights = inputs[-1].items()
        recorded += runs(with_constants(graphs[0], dict(weights)), [dict([first])], layer.terms)
    if layer.long:
        feeds = fed([rng.standard_normal(layer.long)])
        recorded += runs(operator_graph(operator, feeds), [feeds], layer.long[-1])
    return recorded


def _inputs(
    layer: Layer, format: Format, dtype: np.dtype, rng: np.random.Generator
) -> Iterator[list[np.ndarray]]:
    """Ordinary values come first, because they show a recipe whatever happens at the ends of the range."""

    def ordinary() -> list[np.ndarray]:
        return [rng.standard_normal(shape) for shape in layer.shapes]

    yield ordinary()
    dusty = ((layer.terms, False), (layer.terms // 3, False), (layer.terms, True))
    for terms, fine in dusty if layer.terms else ():
        x, *others = (experiments.giants_and_dust(rng, format, shape, terms, fine) for shape in layer.shapes)
        yield [x, *(np.sign(each) for each in others[:1]), *others[1:]]
    for regime, _ in product(REGIMES, range(2)):
        yield [
            draw_values(rng, regime, shape, format, dtype, role=ROLES[min(position, 2)])
            for position, shape in enumerate(layer.shapes)
        ]
    for position in range(min(len(layer.shapes), 2)):
        arrays = ordinary()
        arrays[position].flat[[0, arrays[position].size // 2, -1]] = np.inf, FP32.largest, -np.inf
        yield arrays


def tiers(operator: str, layer: Layer, known_sums: Sequence[Guess]) -> list[Tier]:
    """`known_sums` are the ways of summing that the backend has shown elsewhere."""

    def loading(guess: Guess) -> Iterator[Guess]:
        for name in ("constant_overflow", "broadcast_overflow", "extreme_constants"):
            yield from moves.grid(**{name: KNOBS[name].values})

    def recipes(guess: Guess) -> Iterator[Guess]:
        sums: Sequence[Guess] = [{}]
        if layer.terms and operator not in PRODUCTS:
            plain = moves.grid(accumulator=(guess["format"], FP32, FP64))
            sums = [{}, *known_sums, *({**dict.fromkeys(moves.SUMMING), **each} for each in plain)]
        choices = moves.grid(**{name: KNOBS[name].values for name in ("steps", *layer.recipes)})
        return ({**choice, **summing} for choice, summing in product(choices, sums))

    def orders(guess: Guess) -> Iterator[Guess]:
        if layer.terms and operator not in PRODUCTS:
            lanes = moves.grid(lanes=(2, 4, 8, 16, 32, 64), lane_fold=KNOBS["lane_fold"].values)
            yield from ({**IN_INDEX_ORDER, **each} for each in ({}, {"order": "pairwise"}, *lanes))

    if operator == "MatMul":  # all else has been learnt from larger products
        return [loading]
    return [recipes, moves.general_roundings, orders, moves.single_sites, loading]
