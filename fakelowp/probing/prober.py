"""Probes a backend, operator by operator."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from textwrap import shorten

import numpy as np

from fakelowp.backends import Backend
from fakelowp.errors import BackendFailure, Error, Unsupported
from fakelowp.operators.nets.cases import PROBED_NETS
from fakelowp.operators.products.records import MATMUL
from fakelowp.probing import layers, moves
from fakelowp.probing.devices import FLOAT32, compiled, device_of, operator_graph
from fakelowp.probing.evidence import Guess, arithmetic_of, knobs_of
from fakelowp.probing.fresh_cases import Tester, row_of
from fakelowp.probing.match_rates import MatchRate
from fakelowp.probing.order import find_order
from fakelowp.probing.products import learn_product, outline
from fakelowp.probing.report import Report
from fakelowp.probing.search import KnobSearch
from fakelowp.probing.unary import UNARY, learn_unary
from fakelowp.profiles import KNOBS, Format, Profile, Table
from fakelowp.profiles.formats import BF16, FP16, FP32, FP64
from fakelowp.records import Trait, record_of
from fakelowp.strategies.sketch import probes

EVERYTHING = (*layers.LAYERS, *UNARY, *PROBED_NETS)

_SHARED = ("format", "accumulator", "fma", *moves.FAMILIES)
_LAYER_CASES, _OTHER_CASES = 6, 2


class Prober:
    """MatMul comes first. Every other operator starts from its format and its general knobs."""

    def __init__(self, backend: Backend, rng: np.random.Generator) -> None:
        self._backend, self._rng = backend, rng
        self._dtype = _graph_type(backend, rng)
        product, trial = learn_product(device_of(backend, self._dtype, MATMUL.name), rng)
        self._product = knobs_of(product)
        self._base = {name: product[name] for name in _SHARED if name in product}
        self._known_sums = [] if arithmetic_of(product).has_core else [_summing(product)]
        self._guesses: dict[str, Guess] = {MATMUL.name: self._product}
        self._tables: dict[tuple[Format, str], Table] = {}
        self._trials = defaultdict(MatchRate, {MATMUL.name: trial})

    def report(self, operators: Sequence[str], progress: Callable[[str], object]) -> Report:
        tester = Tester(self._backend, self._dtype, self._trials, self._rng)
        for operator in operators:
            progress(operator)
            trial = self._trials[operator]
            try:
                self._learn(operator)
            except Unsupported:
                trial.remarks.append("the backend does not support it")
            except BackendFailure as failure:
                trial.remarks.append(f"the backend {failure.kind}: {shorten(str(failure), 100)}")
            else:
                cases = _LAYER_CASES if operator in layers.LAYERS else _OTHER_CASES
                tester.test(self._profile(), operator, cases)
        return Report(self._profile(), dict(self._trials), f"graphs of {self._dtype}")

    def _learn(self, operator: str) -> None:
        if operator in layers.LAYERS:
            self._guesses[operator] = self._layer(operator)
        elif operator in UNARY:
            trial = self._trials[operator]
            guess, table = learn_unary(self._backend, self._dtype, operator, self._base, trial, self._rng)
            self._guesses[operator] = guess
            if table:
                self._tables[table.format, operator] = table

    def _layer(self, operator: str) -> Guess:
        layer, format = probes.all[operator], self._base["format"]
        runs = layers.record(self._backend, self._dtype, operator, layer, format, self._rng)
        search = KnobSearch(
            self._rng, layers.EFFORT, [run for run in runs if row_of(operator, run.graph) == operator]
        )
        start, sums = self._start(operator)
        tiers = layers.tiers(operator, layer, sums)
        guess = search.tidied(search.fit(start, tiers), start)
        may_have_own_kernel = _is_product(operator) and operator != MATMUL.name
        if may_have_own_kernel and (misses := search.misses(guess)):
            own, trial = learn_product(device_of(self._backend, self._dtype, operator), self._rng)
            self._trials[operator].doubts += trial.doubts
            search = KnobSearch(self._rng, layers.EFFORT, search.evidence)
            refitted = search.tidied(search.fit(knobs_of(own), tiers), knobs_of(own))
            guess = refitted if search.misses(refitted, misses) < misses else guess
        if len(runs) > len(search.evidence):  # the other rows may settle a knob, but not spoil this one
            search = KnobSearch(self._rng, layers.EFFORT, runs)
            settled = search.fit(guess, tiers[:1])
            guess = guess if search.misses(settled, 0) else settled
        if layer.as_product and not _is_product(operator):
            self._known_sums.insert(0, _summing(guess))
        for row in sorted({row_of(operator, run.graph) for run in runs if run.wrong(guess).any()}):
            self._trials[row].doubts.append("no knobs give its results on all directed inputs")
        return guess

    def _start(self, operator: str) -> tuple[Guess, list[Guess]]:
        """A first guess, and the ways of summing that are likeliest."""
        if _is_product(operator) or not probes.all[operator].as_product:
            return self._product if _is_product(operator) else self._base, self._known_sums
        format = self._base["format"]
        order = find_order(device_of(self._backend, self._dtype, operator), format, self._rng)
        self._trials[operator].doubts += filter(None, [order.doubt])
        start = {**self._base, **order.changes[0], "alignment_bits": 0}
        widths = moves.grid(accumulator=(format, FP32, FP64))
        return start, [*({**_summing(start), **each} for each in widths), *self._known_sums]

    def _profile(self) -> Profile:
        base, operators = arithmetic_of(self._base), {}
        for operator, guess in self._guesses.items():
            own = arithmetic_of({"accumulator": self._base.get("accumulator") and guess["format"], **guess})
            if knobs := {
                name: getattr(own, name) for name in KNOBS if getattr(own, name) != getattr(base, name)
            }:
                operators[operator] = knobs
        return Profile("probed", knobs=self._base, operators=operators, tables=dict(self._tables))


def _is_product(operator: str) -> bool:
    return Trait.PRODUCT in record_of(operator).traits


def _summing(guess: Guess) -> Guess:
    return {name: guess.get(name) for name in moves.SUMMING}


def _graph_type(backend: Backend, rng: np.random.Generator) -> np.dtype:
    """float32 shows how inputs are rounded. If they are not, the backend runs a graph's declared type."""
    narrow = None
    for format in (FP16, BF16):
        feeds = dict.fromkeys("ab", np.ones((2, 2), format.dtype))
        with suppress(Unsupported):
            if compiled(backend, operator_graph(MATMUL.name, feeds))(feeds)["y"].dtype == format.dtype:
                narrow = format.dtype
                break
    try:
        *_, guess = outline(device_of(backend, FLOAT32, MATMUL.name), rng)
    except Unsupported as refusal:
        if narrow is None:
            raise Error(f"a probe starts from MatMul, but {refusal}") from None
        return narrow
    return narrow if narrow is not None and guess["format"] == FP32 else FLOAT32
