"""Names what went wrong in a trial: the step, the event and the true magnitude."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from fakelowp.pages import number
from fakelowp.profiles.formats import Format
from fakelowp.records import Trait
from fakelowp.scanning.codes import CodePair
from fakelowp.scanning.measures import Limits, describe_error, is_float, plain, relative_error
from fakelowp.scanning.scales import Scales
from fakelowp.scanning.stepping import QUANTISING
from fakelowp.scanning.trial import RESULT, StepPair, Trial

_DIFFERENCES = ("centred", "shifted")  # steps that subtract

_CANCELLED = 4  # terms this many times their sum have cancelled
# Unless they do harm, these are not worth a line: underflow in few of a tensor's values, a slight own error.
_FEW, _SLIGHT = 0.01, 0.05
_COARSE = 0.1  # a quantiser's own error that is more than such rounding usually costs


@dataclass(frozen=True)
class Event:
    kind: str
    step: str
    magnitude: float
    detail: str
    minor: bool = False


def _worst(step: StepPair, among: np.ndarray | bool = True) -> int:
    """The flat index of the largest error at its own scale, where NaN counts as larger than any."""
    errors = np.nan_to_num(
        np.abs(step.got - step.want) / Scales(step.want, ulp=0).each, nan=np.inf, posinf=np.inf
    )
    return int(np.argmax(np.where(among & np.isfinite(step.want), errors, -1)))


class Diagnosis:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._node = trial, trial.node
        self._arithmetic = trial.arithmetic
        self._format, self._limits = self._arithmetic.format, Limits(self._arithmetic.for_results)
        # Ordinary rounding stays within a few units in the last place.
        self._threshold = min(2.0 ** (3 - self._format.mantissa_bits), 0.25)
        self._floats = {name: plain(array) for name, array in trial.inputs.items() if is_float(array)}
        rounded = self._node.inputs[:1] if self._node.has(QUANTISING) else self._floats  # scales stay wide
        self._given = {
            name: x for name, x in self._floats.items() if name in trial.stepper.given and name in rounded
        }

    def event(self) -> Event | None:
        """None if the node does nothing worse than round."""
        if codes := self._trial.codes:
            first = next(self._faults_of_scale(codes))
            return first if first.kind != "rounding" or codes.error >= _COARSE else None
        if not (self._format.is_narrow or self._arithmetic.activations or self._arithmetic.weights):
            return None
        if self._node.has(Trait.MOVES):  # only the elements that it picks matter
            event = next(self._overflows(), None) or self._mild_underflow()
            return event and replace(event, step="input " + ", ".join(self._given))
        event = next(chain(self._overflowing_inputs(), self._overflows()), None)
        if event:
            return event
        if self._trial.error > self._threshold:
            return replace(next(self._causes_of_error()), minor=self._trial.error < _SLIGHT)
        return self._vanished_input(_FEW) or self._lost_epsilon("epsilon", 0.5) or self._mild_underflow()

    def candidates(self) -> list[Event]:
        """Whatever may be behind the node's error, likeliest first. The last is plain rounding."""
        if codes := self._trial.codes:
            return [*self._faults_of_scale(codes)]
        detail = f"{self._format} has too few digits here for what follows"
        events = [self.event(), *self._causes_of_error(), self._vanished_input(0), self._mild_underflow()]
        return [*filter(None, events), Event("rounding", RESULT, self._input_scale(), detail)]

    def _faults_of_scale(self, codes: CodePair) -> Iterator[Event]:
        """The last is plain rounding. A quantised product has no real values to show, only codes."""
        yield from self._overflowing_inputs()
        if not codes.want.size:
            yield Event("rounding", RESULT, 0.0, "")
            return
        index = int(np.argmax(np.where(codes.saturated.any() & ~codes.saturated, 0, codes.shares)))
        code, end = float(codes.want.flat[index]), float(codes.ends.flat[index])
        real = None if self._node.has(Trait.DEQUANTISES) else self._trial.inputs[self._node.inputs[0]]
        value = code if real is None else float(real.flat[index])
        what = "the result" if real is None else number(value)
        if count := np.count_nonzero(codes.saturated):
            detail = f"the scale takes {what} to {number(code)}, past {codes.name}'s {number(end)}"
            yield Event(
                "overflow",
                "scaled",
                abs(value),
                f"{count:,} of {codes.want.size:,} values saturate: {detail}",
            )
        if codes.wastes:
            share = f"takes {describe_error(codes.used)} of what {codes.name} holds"
            yield Event(
                "underflow", "scaled", abs(value), f"the scale wastes the range: at most, {what} {share}"
            )
        yield Event("rounding", RESULT, abs(value), f"{codes.name} has too few steps for these values")

    def _causes_of_error(self) -> Iterator[Event]:
        if not self._trial.steps:
            detail = "rounding its inputs changes which integers or booleans it gives"
            yield from filter(None, [self._vanished_input(_FEW)])
            yield Event("rounding", RESULT, self._input_scale(), detail)
            return
        yield from self._faults_of_operands()
        yield from filter(None, [self._vanished_input(0.5, among=self._node.inputs[:2])])
        yield from filter(None, [self._lost_epsilon("variance_plus_epsilon", self._threshold)])
        yield from filter(None, [self._stalled_step(), self._fault_of_sum()])
        yield self._first_bad_step()

    def _input_scale(self) -> float:
        sizes = (
            np.abs(array, where=np.isfinite(array), out=np.zeros_like(array))
            for array in self._floats.values()
        )
        return max((float(each.max(initial=0)) for each in sizes), default=0.0)

    def _overflow(
        self, step: str, magnitude: float, verb: str = "reaches", format: Format | None = None
    ) -> Event:
        format = format or self._format
        return Event(
            "overflow",
            step,
            magnitude,
            f"{verb} {number(magnitude)}, past {format}'s {number(format.largest)}",
        )

    def _operands(self) -> Iterator[tuple[str, Limits]]:
        """The factors that a product reads in a format of their own, or flushes."""
        arithmetic = self._arithmetic
        for side, name in enumerate(self._node.inputs[:2] if self._node.has(Trait.PRODUCT) else ()):
            if name in self._floats and isinstance(arithmetic.operand_formats[side], Format):
                yield name, Limits(arithmetic.for_operand(side))

    def _overflowing_inputs(self) -> Iterator[Event]:
        for name, limits in (dict.fromkeys(self._given, self._limits) | dict(self._operands())).items():
            if (lost := limits.overflows(array := self._floats[name])).any():
                yield self._overflow(
                    f"input {name}", float(np.abs(array[lost]).max()), "holds", limits.rounding.format
                )

    def _faults_of_operands(self) -> Iterator[Event]:
        for name, limits in self._operands():
            lost = limits.underflows(array := self._floats[name])
            if limits.low > self._limits.low and np.count_nonzero(lost) > np.count_nonzero(array) / 2:
                yield self._underflow(f"input {name}", array, lost, limits.rounding.format)
        if self._trial.quantises:
            yield Event("rounding", "operands", self._input_scale(), "its input is quantised on the way")
        elif self._arithmetic.activations or self._arithmetic.weights:
            detail = "they are rounded to {} and {}".format(*self._arithmetic.operand_formats)
            yield Event("rounding", "operands", self._input_scale(), detail)
        elif (
            self._arithmetic.has_core
            and self._arithmetic.core_products == "phased"
            and self._arithmetic.fidelity == 1
        ):
            yield Event(
                "rounding", "operands", self._input_scale(), "fidelity=1 reads only their leading bits"
            )

    def _overflows(self) -> Iterator[Event]:
        for step in self._trial.steps:
            if (large := self._limits.overflows(step.want)).any():
                lost = large & (~np.isfinite(step.got) | (np.abs(step.got) == self._format.largest))
                if lost.any():
                    yield self._overflow(step.name, float(np.abs(step.want[lost]).max()))

    def _underflow(
        self, step: str, values: np.ndarray, lost: np.ndarray, format: Format | None = None
    ) -> Event:
        magnitude, count = float(np.abs(values[lost]).max()), int(np.count_nonzero(lost))
        which = (
            number(magnitude)
            if lost.size == 1
            else f"{count:,} of {lost.size:,} values, up to {number(magnitude)},"
        )
        detail = f"{which} become{'s' * (lost.size == 1)} 0 in {format or self._format}"
        return Event("underflow", step, magnitude, detail, minor=count < _FEW * lost.size)

    def _vanished_input(self, share: float, among: Collection[str] | None = None) -> Event | None:
        for name, array in self._given.items():
            if among and name not in among:
                continue
            lost = self._limits.underflows(array)
            if lost.any() and np.count_nonzero(lost) >= share * np.count_nonzero(array):
                return self._underflow(f"input {name}", array, lost)
        return None

    def _lost_epsilon(self, name: str, threshold: float) -> Event | None:
        for step in self._trial.steps:
            if step.name == name:
                off = np.abs(step.got - step.want) > threshold * step.want
                if (lost := off & (step.want < self._format.smallest_normal)).any():
                    index = _worst(step, lost)
                    want, got = float(step.want.flat[index]), float(step.got.flat[index])
                    detail = (
                        f"the epsilon is too small for {self._format}: {number(want)} becomes {number(got)}"
                    )
                    return Event("underflow", step.name, want, detail)
        return None

    def _mild_underflow(self) -> Event | None:
        for step in self._trial.steps[-1:]:
            if (lost := self._limits.underflows(step.want) & (step.got == 0)).any():
                return self._underflow(step.name, step.want, lost)
        return None

    def _stall(self, step: StepPair) -> Event:
        index = _worst(step)
        want, got = float(step.want.flat[index]), float(step.got.flat[index])
        detail = (
            f"gives {number(got)} for {number(want)}: the running sum is too large for its terms to count"
        )
        return Event("stall", step.name, abs(want), detail)

    def _stalled_step(self) -> Event | None:
        """A sum inside an operator adds up the last larger tensor before it, so their totals should agree."""
        if self._node.has(Trait.ADDS | Trait.PLAIN_SUM):
            return None
        earlier = [*self._floats.values()][:1]
        for step in self._trial.steps:
            terms = next((each for each in reversed(earlier) if each.size > step.got.size), None)
            if step.name.startswith("sum") and terms is not None:
                missing = abs(step.got.sum(dtype=np.float64) - terms.sum(dtype=np.float64))
                if missing > self._threshold * np.abs(terms).sum(dtype=np.float64):
                    return self._stall(step)
            earlier.append(step.got)
        return None

    def _fault_of_sum(self) -> Event | None:
        """Compares the worst result with the sum of the magnitudes of its terms."""
        node, result = self._node, self._trial.steps[-1]
        if not node.has(Trait.ADDS | Trait.PLAIN_SUM):
            return None
        sizes = {name: np.abs(array) for name, array in self._floats.items()}
        if node.has(Trait.ADDS):
            totals = np.broadcast_to(sum(sizes.values()), result.want.shape)
        else:
            totals = self._trial.stepper.wide(node, self._trial.inputs | sizes)[node.outputs[0]]
        index = _worst(result)
        terms, want, got = (float(each.flat[index]) for each in (totals, result.want, result.got))
        narrow_sums = node.has(Trait.SUMS) and self._arithmetic.for_sums.format.is_narrow
        if not np.isfinite(got) or (narrow_sums and terms > max(self._limits.high, _CANCELLED * abs(want))):
            return self._overflow("partial sum", terms, "has terms that add up to")
        if node.has(Trait.PRODUCT) and not self._arithmetic.fma:
            product = float(np.prod([float(sizes[name].max()) for name in node.inputs[:2]]))
            if product < self._format.smallest_normal:
                detail = (
                    f"no product exceeds {number(product)}, so {self._format} keeps few of its digits or none"
                )
                return Event("underflow", "product", product, detail)
        if abs(got - want) <= self._threshold * abs(want):
            return None
        if terms > _CANCELLED * abs(want):
            detail = (
                f"terms of {number(terms)} in all cancel to {number(want)}, which comes out as {number(got)}"
            )
            return Event("cancellation", "sum", abs(want), detail)
        if narrow_sums and abs(want) >= self._format.smallest_normal:
            return self._stall(
                next((step for step in self._trial.steps if step.name == "sum"), replace(result, name="sum"))
            )
        return None

    def _first_bad_step(self) -> Event:
        steps = self._trial.steps
        # A mean near zero is always far off in relative terms, and matters only to later steps.
        suspects = (step for step in steps if step.want.size >= steps[-1].want.size)
        step = next(
            (each for each in suspects if relative_error(each.got, each.want) > self._threshold), steps[-1]
        )
        index = _worst(step)
        want, got = float(step.want.flat[index]), float(step.got.flat[index])
        outcome = f"{number(want)} comes out as {number(got)}"
        if not np.isfinite(got) and abs(want) >= self._limits.high:
            return self._overflow(step.name, abs(want))
        if not np.isfinite(got):
            return self._vanished_input(0) or Event("nan", step.name, abs(want), outcome)
        if abs(want) < self._format.smallest_normal:
            return Event("underflow", step.name, abs(want), f"{outcome}, below {self._format}'s normal range")
        scale = self._input_scale()
        if step.name in _DIFFERENCES and scale > _CANCELLED * abs(want):
            return Event(
                "cancellation", step.name, abs(want), f"values of {number(scale)} cancel, and {outcome}"
            )
        return Event("rounding", step.name, abs(want), f"{outcome}: {self._format} has too few digits here")
