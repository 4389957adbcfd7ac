"""Draws noisy runs until each output is either like them, or surely not."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from fakelowp.backends.builtin import Exact
from fakelowp.comparison.bound.claims import Precision
from fakelowp.comparison.bound.engine import forms_of
from fakelowp.comparison.bound.judgement import Yardstick, typical
from fakelowp.comparison.judgement import Judgement, largest_margins
from fakelowp.comparison.noise.engine import NoiseEngine
from fakelowp.comparison.noise.groups import Excess, as_matrices, place, rarity, worst_group
from fakelowp.comparison.noise.jitter import Array, Jitter, plainly_rounded, reach
from fakelowp.comparison.ulps import nearest
from fakelowp.errors import Error, Unsupported
from fakelowp.graph import Graph, TensorType
from fakelowp.profiles import Format, Rounding
from fakelowp.profiles.formats import FP32, FP64, format_of

_FIRST_RUNS, _LATER_RUNS = 6, (8, 16, 32, 128)
_MOST_WORK = 2**28  # in elements, beyond which the last of those is left out
# Runs with louder noise find the kinks and jumps that a value lies near.
_LOUD_RUNS, _LOUDNESS = 12, 8
# Noise beyond this part of an element's size no longer acts in proportion.
_LARGEST_NOISE = 1 / 8
_SURE = 1.5  # times the surprise that fails, at which no more runs are drawn
_LARGE = 2**16  # elements, from which runs are in float32 if the claim is narrower
_LIKELY = "times what rounding would likely give"


class _Assessment(NamedTuple):
    radius: Array  # of each element's interval; infinite where the criterion abstains
    scale: Array  # the size of the element, or of its neighbours
    usual: Array  # an error that runs which really round have shown to be ordinary
    failed: Array
    remark: str
    is_settled: bool  # more runs would hardly change it


class Noise:
    """The noise of one case. The first runs follow the textbook, and only a suspect answer costs more."""

    def __init__(self, yardstick: Yardstick, outputs: Mapping[str, Array]) -> None:
        self._yardstick, self._outputs = yardstick, outputs
        if yardstick.coarsest == FP64:
            raise Unsupported("float64 cannot measure the noise of float64")
        graph, self._observed = _reading_observed(yardstick.graph, outputs)
        feeds = {**yardstick.feeds, **self._observed}
        self._forms = forms_of(graph, feeds, yardstick.claimed)
        self._exact = Exact().compile(self._forms[0])(feeds)
        given = [*yardstick.feeds.values(), *graph.constants.values()]
        self._names = [name for name, y in outputs.items() if format_of(y.dtype) and y.size]
        self._names = [name for name in self._names if outputs[name].shape == self._exact[name].shape]
        is_large = sum(x.size for x in given) >= _LARGE and yardstick.coarsest.is_narrow
        self._dtype = np.float32 if is_large else np.float64
        self._start(lenient=False)
        self.work = self._engines[0].work
        self._most_runs = _LATER_RUNS[-1 if self.work * _LATER_RUNS[-1] <= _MOST_WORK else -2]
        self._assessed = self._after(_FIRST_RUNS)

    @property
    def _is_settled(self) -> bool:
        return all(each.is_settled for each in self._assessed.values())

    def _start(self, lenient: bool) -> None:
        claimed = self._yardstick.claimed
        self._engines = [NoiseEngine(form, claimed, self._dtype, lenient) for form in self._forms]
        self._feeds = {name: self._engines[0].load(x, False) for name, x in self._yardstick.feeds.items()}
        self._plain = [self._errors(engine, None) for engine in self._engines]
        self._plain.append(self._errors_of(self._exact, None))
        self._runs: list[dict[str, Array]] = []
        self._loud: list[dict[str, Array]] = []
        self._drawn = self._draw(0, 1)

    def _draw(self, first: int, gain: float) -> Iterator[dict[str, Array]]:
        # Each form gets two runs in turn, since odd and even ones differ in kind.
        for seed, engine in enumerate(cycle(each for each in self._engines for _ in range(2)), first):
            yield self._errors(engine, Jitter(seed, gain))

    def _errors(self, engine: NoiseEngine, jitter: Jitter | None) -> dict[str, Array]:
        feeds = dict(self._feeds)
        for name, array in self._observed.items():  # a device may have used more digits than it stored
            feeds[name] = engine.load(array.copy(), False)
            if jitter and format_of(array.dtype):
                jitter.round(feeds[name], _storing(array, self._yardstick.converted))
        try:
            return self._errors_of(engine(feeds, jitter), jitter)
        except Error as error:  # noise has changed a shape or an index
            raise Unsupported(str(error)) from error

    def _errors_of(self, results: Mapping[str, Array], jitter: Jitter | None) -> dict[str, Array]:
        errors = {}
        for name in self._names:
            y, exact = results[name], self._exact[name]
            if not jitter:
                y = plainly_rounded(y.astype(np.float64), _storing(self._outputs[name]))
            errors[name] = np.asarray(y - exact if y.shape == exact.shape else exact * np.nan, self._dtype)
        return errors

    def _after(self, count: int) -> dict[str, _Assessment]:
        self._runs += [next(self._drawn) for _ in range(count - len(self._runs))]
        return {name: self._assess(name) for name in self._names}

    def confirm(self) -> None:
        """Allows for all that a right device may do, before an answer is blamed."""
        if self._is_settled and not any(each.remark for each in self._assessed.values()):
            return
        if self._engines[0].has_rearrangements:
            self._start(lenient=True)
        if not self._observed:
            self._plain.append(self._errors_of(self._yardstick.plain_run, None))
        for count in _LATER_RUNS:
            self._assessed = self._after(count)
            if count >= 32 and not self._loud and not self._is_settled:
                self._loud = [*islice(self._draw(count, _LOUDNESS), _LOUD_RUNS)]
                self._assessed = self._after(count)
            if self._is_settled or count == self._most_runs:
                return

    def _assess(self, name: str) -> _Assessment:
        output, shape = self._outputs[name], self._exact[name].shape
        exact, errors = as_matrices(self._exact[name], shape), as_matrices(output - self._exact[name], shape)
        plain, runs, loud = (
            [as_matrices(run[name], shape) for run in each] for each in (self._plain, self._runs, self._loud)
        )
        drawn = np.sqrt(sum(np.square(run, dtype=np.float64) for run in runs) / len(runs))
        stored = _storing(output)
        least = reach(np.array(exact), stored.unit, max(stored.tiny, FP32.smallest_normal)) / np.sqrt(3)
        expected = np.maximum(drawn, least)
        sizes = np.abs(np.where(np.isfinite(exact), exact, 0))
        if not self._engines[0].saturates:
            plain = [_less_avoided_overflows(run, errors, sizes, expected) for run in plain]
        sigma = reduce(np.maximum, (np.abs(run) / 1.4 for run in plain), expected)
        envelope = reduce(np.maximum, map(np.abs, loud), np.zeros(exact.shape))
        sigma = np.where(envelope <= 5 * _LOUDNESS * sigma, sigma, envelope + sigma)  # near a jump

        scale = np.maximum(sizes, typical(sizes, shortest=min(max(exact.shape), 8)))
        judged = (sigma <= np.maximum(scale * _LARGEST_NOISE, 4 * least)) & (
            sizes + 16 * sigma < min(stored.largest, FP32.largest)
        )
        live = judged & np.isfinite(errors) & ((drawn > 0) | (errors != 0))
        inverse = np.where(live, 1 / sigma, 0)
        ratios = np.where(live, errors * inverse, 0)
        strength = np.where(live, exact * inverse, 0)
        lever = (strength / max(np.abs(strength).max(), 1)).astype(np.float32)
        floor = 0.03 + 8 * 2.0**-24 * np.abs(strength)  # fp32 libraries are biased
        group = worst_group(errors, plain, runs, inverse, lever, floor, self._most_runs)

        # An element that noise left alone, as behind a Relu, may yet move as far as its neighbours do.
        squares = np.where(judged, sigma, 0) ** 2
        around = np.sqrt(np.minimum(squares.mean(-1, keepdims=True), squares.mean(-2, keepdims=True)))
        is_flat = reduce(np.logical_or, (run == 0 for run in runs))
        limit = np.sqrt(32 * np.expm1(2 * rarity(exact.size) / 32))  # by the tail of t, at 32 runs
        radius = np.maximum(limit * np.where(is_flat, np.maximum(sigma, around), sigma), envelope)
        radius = np.where(judged, radius, np.inf)
        failed = live & (np.abs(errors) > radius)

        times = np.where(live, errors / expected, np.nan)
        remark = _group_remark(group, times, ratios * np.sign(exact) if group.test == 2 else ratios, shape)
        if failed.any():
            worst = int(np.argmax(np.where(live, np.abs(errors) / radius, 0)))
            at, size = f"at {list(map(int, np.unravel_index(worst, shape)))}", _size_text(times.flat[worst])
            remark += f", and {size} times {at}" if remark else f"{at} the error is {size} {_LIKELY}"
        if group.surprise > 1:
            failed[group.where] |= np.abs(ratios[group.where]) >= min(np.abs(ratios[group.where]).max(), 1)
        is_sure = group.surprise > _SURE and np.abs(ratios[group.where]).size >= 64
        is_settled = is_sure or bool(remark and loud) or not (group.eventual > 1 or remark)
        # The room that is left for the worst order of a sum shows no answer to be right.
        is_attested = any(np.square(run[live] * inverse[live]).sum() >= live.sum() / 25 for run in plain)
        usual = np.where(judged, np.maximum(4 * sigma, scale / 4), (sigma <= scale / 4) * scale / 2)
        usual = usual * is_attested
        radius, scale, usual, failed = (each.reshape(shape) for each in (radius, scale, usual, failed))
        return _Assessment(radius, scale, usual, failed, remark, is_settled)

    def judgements(self, judges_specials: bool) -> dict[str, Judgement]:
        """With `judges_specials`, NaN and infinity are wrong where the noise of a finite result is known."""
        return {name: self._judgement(name, judges_specials) for name in self._outputs}

    def _judgement(self, name: str, judges_specials: bool) -> Judgement:
        output, exact = self._outputs[name], self._exact[name]
        if name not in self._assessed:  # integers, or another shape
            same = np.asarray(output == exact if output.shape == exact.shape else np.zeros(exact.shape, bool))
            ok, ends = np.full(exact.shape, output.shape == exact.shape), np.full(exact.shape, np.inf)
            return Judgement(-ends, ends, ok, same, ok & ~same, ok & ~same, (0, 0), is_likely=True)
        radius, scale, usual, failed, remark, _ = self._assessed[name]
        got, judged, stored = output.astype(np.float64), np.isfinite(radius), _storing(output)
        if judges_specials and (special := judged & ~np.isfinite(got)).any() and self._stays_finite(name):
            failed, remark = failed | special, remark or "it is not finite, where rounding would leave it so"
        sizes = np.abs(np.where(np.isfinite(exact), exact, 0))
        if not judged.all():
            scale = np.where(judged, scale, np.maximum(sizes, typical(sizes)))
        slight = self._yardstick.grain(output).tolerance * scale + 2 * stored.tiny
        rounded, errors = nearest(exact, stored.rounding.format), np.abs(got - exact)
        right = (got == rounded) | np.isnan(got) & np.isnan(exact) | (errors <= 4 * stored.unit * sizes)
        right |= judged & (errors <= np.maximum(slight, usual))
        if self._observed:  # an overflow may be right on its own inputs, and yet ruin the model
            right &= np.isfinite(got)
        undecided = ~(failed | right)
        margins = largest_margins(
            np.minimum(radius, np.maximum(slight, usual)),
            np.maximum(scale, stored.rounding.format.smallest_normal),
        )
        middle = np.where(judged, exact, 0)
        arrays = (
            middle - radius,
            middle + radius,
            ~failed,
            judged,
            undecided,
            undecided & ~(errors <= np.maximum(slight, usual)),
        )
        lower, upper, ok, narrow, undecided, far = map(np.asarray, arrays)
        return Judgement(lower, upper, ok, narrow, undecided, far, margins, remark, is_likely=True)

    def _stays_finite(self, name: str) -> bool:
        """Devices differ in how far an infinity or a NaN spreads, but a mask's -inf is harmless."""
        given = [*self._feeds.values(), *self._yardstick.graph.constants.values()]
        is_finite = all(np.isfinite(run[name]).all() for run in self._plain)
        return is_finite and all((x.astype(np.float64) < np.inf).all() for x in given)


def _group_remark(group: Excess, times: Array, leans: Array, shape: tuple[int, ...]) -> str:
    """`times` has each error over the expected one, and NaN where it is not judged."""
    if group.surprise <= 1:
        return ""
    at = place(group.where, shape)
    if not group.test:
        return f"{at} the error is {_size_text(times[group.where])} {_LIKELY}"
    bias = leans[group.where].sum() / np.count_nonzero(~np.isnan(times[group.where]))
    way = (("down", "up"), ("toward zero", "away from zero"))[group.test - 1][int(bias > 0)]
    return f"{at} the error leans {way} by {abs(bias):.2g} {_LIKELY}"


def _size_text(times: Array) -> str:
    size = np.sqrt(np.nanmean(times * times))
    return f"{size:,.0f}" if 10 <= size < 1e9 else f"{size:.2g}"


def _less_avoided_overflows(plain: Array, errors: Array, sizes: Array, expected: Array) -> Array:
    """An answer that is near wherever the plain run is ruined had no overflow, so none excuses it."""
    ruined = ~(np.abs(plain) <= np.maximum(sizes / 2, 16 * expected)) & (sizes > 0)
    is_near = np.abs(errors[ruined]) <= np.maximum(sizes[ruined] / 8, 8 * expected[ruined])
    return np.where(ruined, 0, plain) if is_near.size and is_near.all() else plain


def _storing(array: Array, converted: Format | None = None) -> Precision:
    formats = filter(None, (format_of(array.dtype), converted))
    return Precision(Rounding(min(formats, key=lambda each: each.mantissa_bits)))


def _reading_observed(graph: Graph, outputs: Mapping[str, Array]) -> tuple[Graph, dict[str, Array]]:
    """Nodes read an output as it was observed, which judges node by node."""
    renamed = {
        name: f"{name}/observed"
        for name, array in outputs.items()
        if name in graph.producers and graph.uses[name] > 1 and graph.types[name].shape in (array.shape, None)
    }
    if not renamed:
        return graph, {}
    nodes = tuple(replace(node, inputs=tuple(renamed.get(x, x) for x in node.inputs)) for node in graph.nodes)
    inputs = {new: TensorType(graph.types[old].dtype, outputs[old].shape) for old, new in renamed.items()}
    observed = {new: outputs[old] for old, new in renamed.items()}
    return replace(graph, nodes=nodes, inputs={**graph.inputs, **inputs}), observed
