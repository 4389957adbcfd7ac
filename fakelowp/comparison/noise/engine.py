"""Runs the reference's own formulas with noise in place of rounding.

A plain run comes first, which really rounds. It shows which roundings change nothing, where a value
overflows, and how far each sum may be off. The noisy runs reuse what it found.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fakelowp.comparison.bound.claims import Claim, Precision, default_claim, profile_claim, rule
from fakelowp.comparison.bound.engine import by_rule, planning_profile
from fakelowp.comparison.bound.values import as_interval
from fakelowp.comparison.noise.jitter import Array, Jitter, plainly_rounded
from fakelowp.comparison.noise.sums import Spread, summed
from fakelowp.errors import Unsupported
from fakelowp.float_flags import blas_matmul
from fakelowp.graph import Graph
from fakelowp.graph.execution import Engine, Observer, execute
from fakelowp.graph.plan import Step, resolve_as_is
from fakelowp.profiles import Format, Profile, Rounding
from fakelowp.profiles.formats import FP32, FP64, format_of
from fakelowp.records import Trait
from fakelowp.reference.rounding import stream_of
from fakelowp.reference.sums import accumulated, dot
from fakelowp.reference.unit import FORMULAS, Operand, Unit

_LIBRARY_ERROR = 6 * 2.0**-24  # relative, and for functions such as erf and tanh absolute too
# One constant's error is bounded, so it needs less room than the tests give to a sum of many.
_SCALAR_SHARE = 1 / 4
_CHEAP_TO_BOUND = 2**18  # elements
_FINE_SUMS = Precision(Rounding(Format("a long fp32 sum's likely error", 8, 27)))

Site = tuple[Step, int]  # a step, and how many roundings it has made before


class NoiseEngine(Engine[Array]):
    """Its floats all have one NumPy type. `lenient` allows for the rearrangements that the bound does."""

    def __init__(
        self, graph: Graph, claimed: Profile | Format | None, dtype: type, lenient: bool = False
    ) -> None:
        super().__init__(keeps_constants=False)
        self.dtype, self.work = np.dtype(dtype), 0  # the work of a run, in elements
        self.has_rearrangements = False  # whether `lenient` could make a difference
        self.jitter: Jitter | None = None  # None in the plain run
        self._plan, self._lenient = resolve_as_is(graph, planning_profile(claimed)), lenient
        self._has_profile = isinstance(claimed, Profile)
        self._constants = {name: self.load(self._plan.constant(name), True) for name in graph.constants}
        self._fixed = set(graph.constants)  # and what follows from those and from shapes
        for node in graph.nodes:
            if node.has(Trait.READS_SHAPE) or self._fixed.issuperset(filter(None, node.inputs)):
                self._fixed.update(node.outputs)
        self._literals: set[int] = set()  # the running step's fixed inputs of one element, by identity
        self._is_literal = False  # whether it has no others
        self._units: dict[Step, NoisyUnit] = {}
        self._counts = Counter[Step]()
        self._overflows, self._has_overflowed = True, False
        self._idle: set[Site] = set()
        self._spreads: dict[Site, Spread] = {}

    def __call__(self, feeds: Mapping[str, Array], jitter: Jitter | None = None) -> dict[str, Array]:
        results = self._execute(feeds, jitter)
        if not jitter and self._has_overflowed:  # which has hidden what the later roundings do
            self._idle.clear()
            self._overflows = False
            self._execute(feeds, None)
        return results

    def _execute(self, feeds: Mapping[str, Array], jitter: Jitter | None) -> dict[str, Array]:
        self.jitter, self.work = jitter, 0
        self._counts.clear()
        return execute(self._plan, {**self._constants, **feeds}, self)

    @property
    def saturates(self) -> bool:
        """Whether an overflow may leave a finite value."""
        claims = (unit.claim for unit in self._units.values())
        return any(x.saturates or not x.nearest for each in claims for x in (each.input, each.accumulator))

    def load(self, array: Array, constant: bool) -> Array:
        return array.astype(self.dtype, copy=False) if format_of(array.dtype) else array

    def array(self, value: Array) -> Array:
        return value

    def run(self, step: Step, inputs: Sequence[Any], observer: Observer | None) -> Sequence[Array]:
        given = [each for each in zip(step.node.inputs, step.inputs, inputs, strict=True) if each[1]]
        fixed = [x for name, slot, x in given if x.size == 1 and (name in self._fixed or slot.constant)]  # type: ignore[union-attr]
        self._literals, self._is_literal = set(map(id, fixed)), len(fixed) == len(given)
        results, node = super().run(step, inputs, observer), step.node
        if not (step.computes or step.regions) or step.operator.name not in rule.all:
            return results
        is_cheap = max(x.size for *_, x in given) <= _CHEAP_TO_BOUND or node.has(
            Trait.UNARY | Trait.NORMALISES
        )
        if step.computes and (node.has(Trait.PRODUCT) or not is_cheap):
            return results
        self.has_rearrangements = True
        return self._rearranged(step, self._unit(step).claim, inputs, results) if self._lenient else results

    def round(self, value: Array, rounding: Rounding, step: Step) -> Array:
        return self.stored(step, value, Precision(rounding))

    def exactly(self, step: Step, inputs: Sequence[Any]) -> Sequence[Array]:
        # NaN marks what the plain run cannot vouch for, and a comparison would lose the mark.
        floats = (x for x in inputs if x is not None and x.dtype == self.dtype)
        if (
            not self.jitter
            and step.node.has(Trait.CASTS | Trait.COMPARES)
            and any(np.isnan(x).any() for x in floats)
        ):
            raise Unsupported("it turns NaN, or a possible overflow, into a number")
        return super().exactly(step, inputs)

    def compute(self, step: Step, inputs: Sequence[Any], observer: Observer | None) -> Sequence[Array]:
        if step.arithmetic.table or step.node.has(Trait.QUANTISED):
            raise Unsupported("its errors are those of a table or a grid, and not of rounding")
        unit = self._units.get(step) or self._units.setdefault(step, self._unit(step))
        unit.sizes[:] = [inputs[0].size if inputs and inputs[0] is not None else 0]
        inputs = [self.round(x, how, step) if how else x for x, how in zip(inputs, step.reads, strict=True)]
        found = FORMULAS[step.node.op](unit, *inputs, **step.attributes)
        return [self.load(np.asarray(x), False) for x in (found if isinstance(found, tuple) else [found])]

    def _unit(self, step: Step) -> "NoisyUnit":
        arithmetic, operator = step.arithmetic, step.operator
        if self._has_profile or step.node.pinned:
            claim = profile_claim(arithmetic, operator)
        else:
            claim = default_claim(arithmetic.format, operator)
        if arithmetic.bias == "last" and claim.step.rounding.format.is_narrow:
            arithmetic = replace(arithmetic, bias="after_rounding")
        constant = [bool(slot and slot.constant) for slot in step.inputs]
        return NoisyUnit(arithmetic, stream_of(0), constant, engine=self, of=step, claim=claim)

    def _site(self, step: Step) -> Site:
        self._counts[step] += 1
        return step, self._counts[step]

    def computed(self, x: ArrayLike, precision: Precision, more: float = 0.0) -> Array:
        """The new result of some arithmetic. Even if it is exact, that of another formula may not be."""
        y = np.asarray(x, self.dtype, order="C")
        self.work += y.size
        if precision.rounding.format == FP64:
            return y
        if self.jitter:
            return self.jitter.round(y, precision, _SCALAR_SHARE if self._is_literal else 1, more)
        return self._overflowing(plainly_rounded(y, precision), precision, True)

    def stored(self, step: Step, x: ArrayLike, precision: Precision) -> Array:
        """A rounding of given values, which the format may hold already."""
        site, y = self._site(step), np.asarray(x, self.dtype)
        if self.jitter:
            if site in self._idle:
                return y
            is_literal = not isinstance(x, np.ndarray) or id(x) in self._literals or self._is_literal
            return self.jitter.round(np.array(y, order="C"), precision, _SCALAR_SHARE if is_literal else 1)
        rounded = plainly_rounded(y, precision)
        changed = (rounded != y) & (y == y) | (np.abs(y) > precision.largest) & np.isfinite(y)
        if changed.any():
            return self._overflowing(rounded, precision, changed)
        if not np.isnan(y).any():
            self._idle.add(site)
        return y

    def _overflowing(self, x: Array, precision: Precision, where: Any) -> Array:
        """A little early, and to infinity even if the device saturates, so that the run shows the harm."""
        beyond = (np.abs(x) > 0.98 * precision.largest) & np.isfinite(x) & where
        if not (self._overflows and beyond.any()):
            return x
        self._has_overflowed = True
        return np.where(beyond, x * np.inf, x)

    def product(self, unit: "NoisyUnit", a: Array, b: Array, start: Array | None, multiplies: bool) -> Array:
        site, a, b = self._site(unit.of), self.load(a, False), self.load(b, False)
        self.work += a.size + b.size + a.size * b.shape[-1] // 256
        if unit.claim.accumulator.rounding.format == FP64:
            return blas_matmul(a, b) + (0 if start is None else start)
        if not self.jitter:
            sums, self._spreads[site] = summed(unit.claim, a, b, start, multiplies)
            return sums
        sums = blas_matmul(a, b)
        return self._spread(site, np.asarray(sums if start is None else sums + start, order="C"), unit.claim)

    def _spread(self, site: Site, x: Array, claim: Claim) -> Array:
        spread = self._spreads.get(site)
        if not (self.jitter and spread and spread.scatter.shape == x.shape):
            return x
        return self.jitter.spread(x, *spread, claim.arithmetic.format.mantissa_bits)

    def _rearranged(
        self, step: Step, claim: Claim, inputs: Sequence[Any], results: Sequence[Array]
    ) -> Sequence[Array]:
        """Where an operator's bound is far wider than a few roundings, some other formula loses digits."""
        sites = [self._site(step) for _ in results]
        if self.jitter:
            return [
                self._spread(site, np.array(y, order="C"), claim) if site in self._spreads else y
                for site, y in zip(sites, results, strict=True)
            ]
        allowed = None
        with suppress(Unsupported):
            given = [as_interval(x) if x is not None and x.dtype == self.dtype else x for x in inputs]
            allowed = by_rule(step, replace(claim, accumulator=_FINE_SUMS), given)
        for site, y, value, slot in zip(sites, results, allowed or (), step.outputs, strict=False):
            if slot.format and y is not None and (x := as_interval(value)).shape == y.shape:
                radius = np.where(np.isfinite(y) & ~x.empty, (x.upper - x.lower) / 2, 0)
                one = claim.result.unit * np.abs(np.nan_to_num(y)) + claim.result.tiny
                scatter, lean = (np.asarray(np.fmax(radius - k * one, 0) / 3, y.dtype) for k in (12, 32))
                if step.node.has(Trait.UNARY) and claim.arithmetic.format.is_narrow:
                    lean = np.fmax(lean, np.clip(radius - 4 * one, 0, _LIBRARY_ERROR), dtype=y.dtype)
                if scatter.any() or lean.any():
                    self._spreads[site] = Spread(np.array(scatter, order="C"), np.array(lean, order="C"))
        return results


@dataclass(frozen=True, kw_only=True)
class NoisyUnit(Unit):
    engine: NoiseEngine
    of: Step
    claim: Claim
    sizes: list[int] = field(default_factory=list)  # that of the first input

    def _level(self, x: ArrayLike, is_square: bool = False) -> Precision:
        """A normalisation's statistics and their terms are finer than its other steps."""
        if not self.of.node.has(Trait.NORMALISES):
            return self.claim.step
        is_stashed = "stash_type" in self.of.operator.ignores and np.size(x) < self.sizes[0]
        return self.claim.inner if is_square or is_stashed else self.claim.step

    def _operand(self, x: Operand) -> Array:
        return np.asarray(super()._operand(x), self.engine.dtype)

    def round(self, x: ArrayLike, rounding: Rounding) -> Array:
        return self.engine.stored(self.of, x, Precision(rounding))

    def step(self, x: ArrayLike) -> Array:
        return self.engine.stored(self.of, x, self._level(x))

    scalar = step

    def add(self, a: Operand, b: Operand, rounding: Rounding | None = None) -> Array:
        y = self._operand(a) + self._operand(b)
        return self.engine.computed(y, Precision(rounding) if rounding else self._level(y))

    def mul(self, a: Operand, b: Operand) -> Array:
        return self.engine.computed(y := self._operand(a) * self._operand(b), self._level(y, a is b))

    def div(self, a: Operand, b: Operand) -> Array:
        return self.engine.computed(y := self._operand(a) / self._operand(b), self._level(y))

    def sqrt(self, x: Array) -> Array:
        return self.engine.computed(np.sqrt(x), self._level(x))

    def wide_call(self, function: Callable[..., Array], *arguments: Array) -> Array:
        return self._call(function, arguments, self.claim.wide)

    def call(self, function: Callable[..., Array], *arguments: Array) -> Array:
        return self._call(function, arguments, self._level(arguments[0]))

    def _call(self, function: Callable[..., Array], arguments: Sequence[Array], level: Precision) -> Array:
        y = np.array(function(*(np.asarray(each, self.engine.dtype) for each in arguments)))
        return self.engine.computed(
            y, level, _LIBRARY_ERROR if self.claim.wide.rounding.format == FP32 else 0
        )


@dot.register
def _dot(
    unit: NoisyUnit, a: Array, b: Array, start: Array | None = None, skipped: Array | None = None
) -> Array:
    return unit.engine.product(unit, a, b, start, multiplies=True)


@accumulated.register
def _accumulated(unit: NoisyUnit, terms: Array) -> Array:
    *shape, n = terms.shape
    rows, ones = terms.reshape(np.prod(shape, dtype=int), n), np.ones((n, 1), unit.engine.dtype)
    return unit.engine.product(unit, rows, ones, None, multiplies=False).reshape(shape)
