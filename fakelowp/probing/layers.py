"""Learns the recipe, the accumulator and the roundings of each operator that is not unary."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from fakelowp.backends import Backend
from fakelowp.graph import Graph, Tensors
from fakelowp.operators.products.records import MATMUL
from fakelowp.probing import experiments, moves
from fakelowp.probing.devices import compiled, operator_graph, with_constants
from fakelowp.probing.evidence import Guess, Measurement
from fakelowp.probing.search import Tier
from fakelowp.probing.trees import IN_INDEX_ORDER
from fakelowp.profiles import KNOBS, Format
from fakelowp.profiles.formats import FP32, FP64
from fakelowp.records import Role, Trait, names_with, record_of
from fakelowp.strategies import REGIMES
from fakelowp.strategies.sketch import Probe, probes
from fakelowp.strategies.values import Use, draw_values

EFFORT = 4000
_LOADING = ("constant_overflow", "broadcast_overflow", "extreme_constants")
USES: tuple[Use, ...] = ("first", "factor", "addend")


def _rank(operator: str) -> list[bool]:
    """Each starts from what was learnt of those before it: products, then a plain sum, then the rest."""
    traits, probe = record_of(operator).traits, probes.all[operator]
    return [operator != MATMUL.name, Trait.PRODUCT not in traits, not probe.as_product, not probe.terms]


LAYERS = sorted(probes.all.keys() - set(names_with(Trait.UNARY)), key=lambda name: (_rank(name), name))


def record(
    backend: Backend, dtype: np.dtype, operator: str, layer: Probe, format: Format, rng: np.random.Generator
) -> list[Measurement]:
    """The backend's results on values of every kind."""

    @np.errstate(all="ignore")
    def fed(arrays: Sequence[np.ndarray]) -> Tensors:
        role = record_of(operator).role
        return {
            f"x{at}": (abs(x) if role(at) is Role.VARIANCE else x).astype(dtype)
            for at, x in enumerate(arrays)
        }

    def runs(graph: Graph, inputs: Sequence[Tensors], terms: int) -> list[Measurement]:
        program = compiled(backend, graph)
        return [Measurement(graph, feeds, program(feeds)["y"], 1.5 + terms * 0.05) for feeds in inputs]

    inputs, recorded = list(map(fed, _inputs(layer, format, dtype, rng))), []
    graphs = [operator_graph(operator, inputs[0], **attributes) for attributes in layer.variants]
    for graph in graphs:
        recorded += runs(graph, inputs, layer.terms)
    if Trait.PRODUCT in record_of(operator).traits:  # whose weights may be clipped when they are loaded
        first, *weights = inputs[-1].items()
        recorded += runs(with_constants(graphs[0], dict(weights)), [dict([first])], layer.terms)
    if layer.long:
        feeds = fed([rng.standard_normal(layer.long)])
        recorded += runs(operator_graph(operator, feeds), [feeds], layer.long[-1])
    return recorded


def _inputs(
    layer: Probe, format: Format, dtype: np.dtype, rng: np.random.Generator
) -> Iterator[list[np.ndarray]]:
    """Ordinary values come first, because they show a recipe whatever happens at the ends of the range."""

    def ordinary() -> list[np.ndarray]:
        return [rng.standard_normal(shape) for shape in layer.shapes]

    yield ordinary()
    mixtures = ((layer.terms, False), (layer.terms // 3, False), (layer.terms, True))
    for terms, fine in mixtures if layer.terms else ():
        x, *others = (experiments.large_and_small(rng, format, shape, terms, fine) for shape in layer.shapes)
        yield [x, *(np.sign(each) for each in others[:1]), *others[1:]]
    for regime, _ in product(REGIMES, range(2)):
        yield [
            draw_values(rng, regime, shape, format, dtype, role=USES[min(position, 2)])
            for position, shape in enumerate(layer.shapes)
        ]
    for position in range(min(len(layer.shapes), 2)):
        arrays = ordinary()
        arrays[position].flat[[0, arrays[position].size // 2, -1]] = np.inf, FP32.largest, -np.inf
        yield arrays


def tiers(operator: str, layer: Probe, known_sums: Sequence[Guess]) -> list[Tier]:
    """`known_sums` are the ways of summing that the backend has shown elsewhere."""
    own = [name for name in (record_of(operator).recipe, *record_of(operator).more_knobs) if name in KNOBS]
    own = [name for name in own if name not in _LOADING]

    def loading(guess: Guess) -> Iterator[Guess]:
        for name in _LOADING:
            yield from moves.grid(**{name: KNOBS[name].values})

    def recipes(guess: Guess) -> Iterator[Guess]:
        sums: Sequence[Guess] = [{}]
        if layer.terms and Trait.PRODUCT not in record_of(operator).traits:
            plain = moves.grid(accumulator=(guess["format"], FP32, FP64))
            sums = [{}, *known_sums, *({**dict.fromkeys(moves.SUMMING), **each} for each in plain)]
        choices = moves.grid(**{name: KNOBS[name].values for name in ("steps", *own)})
        return ({**choice, **summing} for choice, summing in product(choices, sums))

    def orders(guess: Guess) -> Iterator[Guess]:
        if layer.terms and Trait.PRODUCT not in record_of(operator).traits:
            lanes = moves.grid(lanes=(2, 4, 8, 16, 32, 64), lane_fold=KNOBS["lane_fold"].values)
            yield from ({**IN_INDEX_ORDER, **each} for each in ({}, {"order": "pairwise"}, *lanes))

    if operator == MATMUL.name:  # all else has been learnt from larger products
        return [loading]
    return [recipes, moves.general_roundings, orders, moves.single_sites, loading]
