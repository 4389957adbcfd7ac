"""Makes a failing case smaller in graph, shape and values.

A smaller case keeps the old one's values, cropped. Fresh values would lose a fault that needs
one rare input, and cropping from either end bisects straight to that input.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fakelowp.graph import Tensors
from fakelowp.strategies.case import Blueprint, Case
from fakelowp.strategies.catalogue import build

# Both only say which values are drawn, and those are kept.
_FIXED = ("seed", "regime")
_MOST_SINGLE_ELEMENTS = 16
_FEW = 4


class _OutOfTries(Exception):
    pass


def complexity(case: Case) -> tuple[int, int]:
    """What "smaller" means: fewer nodes, then fewer elements."""
    return len(case.graph.nodes), sum(array.size for array in case.tensors.values())


def shrink(
    case: Case,
    fails: Callable[[Case], bool],
    results: Callable[[Case], Tensors],
    tries: int,
    seconds: float = math.inf,
) -> Case:
    """The smallest case found within `tries` calls of `fails`, none of which starts after `seconds`.

    `results` gives a case's right outputs.
    """
    shrinker = _Shrinker(case, fails, results, tries, time.monotonic() + seconds)
    try:
        while True:
            before = shrinker.best
            for step in (shrinker.drop_late_nodes, shrinker.drop_early_nodes, shrinker.simplify_choices):
                step()
            # Values come last, since each costs a try and a smaller shape discards most of them.
            if shrinker.best is before:
                shrinker.simplify_values()
            if shrinker.best is before:
                return before
    except _OutOfTries:
        return shrinker.best


class _Shrinker:
    def __init__(
        self,
        case: Case,
        fails: Callable[[Case], bool],
        results: Callable[[Case], Tensors],
        tries: int,
        deadline: float,
    ) -> None:
        self.best, self._fails, self._results, self._tries = case, fails, results, tries
        self._deadline, self._seen = deadline, {_fingerprint(case)}

    @property
    def _blueprint(self) -> Blueprint:
        return self.best.blueprint

    def _try(self, **changes: Any) -> bool:
        case = build(replace(self._blueprint, **changes))
        fingerprint = _fingerprint(case)
        if fingerprint in self._seen or not case.graph.nodes or complexity(case) > complexity(self.best):
            return False
        self._seen.add(fingerprint)
        if self._tries <= 0 or time.monotonic() >= self._deadline:
            raise _OutOfTries
        self._tries -= 1
        if failed := self._fails(case):
            self.best = case
        return failed

    def drop_late_nodes(self) -> None:
        for node in self.best.graph.nodes:
            if self._try(outputs=node.outputs[:1]) or self._try(outputs=node.outputs):
                return

    def drop_early_nodes(self) -> None:
        """Replaces a computed tensor by an input that has its values."""
        graph = self.best.graph
        inner = [
            node.name for node in graph.nodes if graph.uses[node.name] and node.name not in graph.outputs
        ]
        if not inner:
            return
        computed = self._results(replace(self.best, graph=replace(graph, outputs=tuple(inner))))
        stored = graph.types
        for name, array in reversed(computed.items()):
            if name in self.best.graph.producers:
                with np.errstate(all="ignore"):
                    arrays = {**self._blueprint.arrays, name: array.astype(stored[name].dtype or array.dtype)}
                self._try(cuts=self._blueprint.cuts | {name}, arrays=arrays, outputs=graph.outputs)

    def simplify_choices(self) -> None:
        for label in list(self._blueprint.choices):
            if label in _FIXED or label not in self._blueprint.choices:
                continue
            options, value = self._blueprint.options[label], self._blueprint.choices[label]
            if isinstance(options, range) and options.step == 1 and value > _FEW:
                self._bisect(label, value, max(options.start, 1))
            else:
                simpler = list(dict.fromkeys(options[: options.index(value)]))[:_FEW]
                any(self._choose(label, option) for option in simpler)

    def _bisect(self, label: str, size: int, least: int) -> None:
        if any(self._choose(label, small) for small in (least, least + 1)):
            return
        step = size // 2
        while step:
            # A long sum that cancels stops doing so when it is cropped, but a new, shorter one may fail too.
            if self._choose(label, size - step) or (
                step > _FEW and self._choose(label, size - step, arrays={})
            ):
                size -= step
                step = min(step, size // 2)
            else:
                step //= 2

    def _choose(self, label: str, value: Any, **changes: Any) -> bool:
        choices = {**self._blueprint.choices, label: value}
        return any(self._try(choices=choices, keep_ends=keep_ends, **changes) for keep_ends in (False, True))

    def simplify_values(self) -> None:
        for name in list(self._blueprint.arrays):
            if name in self._blueprint.arrays:
                self._simplify_run(name, 0, self._blueprint.arrays[name].size)

    def _simplify_run(self, name: str, start: int, end: int) -> None:
        """Zeros or ones for a run of elements; failing that, for each half; and fewer bits for the rest."""
        array = self._blueprint.arrays.get(name)
        if array is None or start == end or end > array.size:
            return
        run = array.reshape(-1)[start:end]
        for simple in _simpler_values(run, self._blueprint.format.mantissa_bits):
            changed = array.copy()
            changed.reshape(-1)[start:end] = simple
            if changed.tobytes() == array.tobytes():
                return
            if self._try(arrays={**self._blueprint.arrays, name: changed}):
                return
        if end - start > max(array.size // _MOST_SINGLE_ELEMENTS, 1):
            middle = (start + end) // 2
            self._simplify_run(name, start, middle)
            self._simplify_run(name, middle, end)


def _simpler_values(run: np.ndarray, mantissa_bits: int) -> Iterator[Any]:
    yield 0
    yield 1
    if run.size == 1 and run.dtype.kind not in "iub":
        with np.errstate(all="ignore"):
            fraction, exponent = np.frexp(run.astype(np.float64))
        for bits in sorted({1, 3, mantissa_bits + 1, mantissa_bits + 2}):
            yield np.ldexp(np.trunc(fraction * 2**bits), exponent - bits)


def _fingerprint(case: Case) -> int:
    nodes = [(node.op, node.inputs, node.outputs, dict(node.attributes)) for node in case.graph.nodes]
    arrays = [
        (name, name in case.feeds, array.dtype.name, array.shape, array.tobytes())
        for name, array in case.tensors.items()
    ]
    return hash((repr(nodes), case.graph.outputs, *arrays))
