"""Draws a sweep's examples, of built-in operators and of loaded ones, and runs them."""

from typing import TYPE_CHECKING

import numpy as np

from fakelowp.checking import Result, examine
from fakelowp.checking.gradients import float_outputs, with_weights_as_inputs
from fakelowp.checking.random_feeds import draw_tensors
from fakelowp.errors import Error
from fakelowp.graph import Graph, Tensors
from fakelowp.graph.custom import CUSTOM_OPERATORS
from fakelowp.profiles.formats import FP32, format_of
from fakelowp.strategies import REGIMES, Case, case_at, operators
from fakelowp.strategies.catalogue import DEFAULT, canonical
from fakelowp.sweeps.pairs import Bench
from fakelowp.sweeps.settings import MOST_EXAMPLES, fits

if TYPE_CHECKING:
    from fakelowp.library.operator import LibraryOperator

_DRAWS_FOR_A_CUSTOM_CASE = 200


def _custom() -> "dict[str, LibraryOperator]":
    if not CUSTOM_OPERATORS:
        return {}
    from fakelowp.library.cases import sweepable

    return sweepable()


def default_operators() -> list[str]:
    return [*DEFAULT, *_custom()]


def require_cases(operator: str) -> None:
    if (custom := _custom().get(operator)) and custom.baseline not in operators():
        raise Error(
            f"a sweep has no cases of {custom.baseline}, the baseline of {operator}; check it in a model"
        )


def is_custom(operator: str) -> bool:
    return operator in _custom()


def operators_named(text: str, where: str = "") -> list[str]:
    """One operator, or all that fit a pattern in which `*` stands for any text."""
    if "*" in text and (fitting := [name for name in (*operators(), *_custom()) if fits(text, name)]):
        return fitting
    if is_custom(text):
        return [text]
    if text in CUSTOM_OPERATORS:
        raise Error(f"the custom operator {text} names no baseline, so there is nothing to compare it with")
    return [canonical(text, where, also=_custom())]


class Examples:
    """The examples of one operator on one bench."""

    def __init__(self, bench: Bench, operator: str) -> None:
        self.bench, self.operator = bench, operator
        self._custom = _custom().get(operator)

    def draw(self, seed: int, index: int) -> Case:
        """For a custom operator this is a case of its baseline, and one that it takes if any is found."""
        bench, custom = self.bench, self._custom
        if not custom:
            return case_at(self.operator, seed, index, format=bench.format, dtype=bench.dtype)
        dtype = custom.dtypes[(index + index // len(REGIMES)) % len(custom.dtypes)]
        for attempt in range(_DRAWS_FOR_A_CUSTOM_CASE):
            place = index + attempt * MOST_EXAMPLES
            case = case_at(custom.baseline, seed, place, format=format_of(dtype) or FP32, dtype=dtype)
            if self._runnable(case):
                break
        return case

    def _runnable(self, case: Case) -> tuple[Graph, Tensors] | None:
        if not self._custom:
            return case.graph, case.feeds
        from fakelowp.library.cases import as_custom

        return as_custom(self._custom, case.graph, case.feeds)

    def examine(self, case: Case) -> Result | None:
        """None if a custom operator declines the case."""
        runnable = self._runnable(case)
        if not runnable:
            return None
        bench, (graph, feeds), gradients = self.bench, runnable, None
        try:
            if bench.gradients and not self._custom and _all_finite(case):  # else they are undefined
                graph, feeds = with_weights_as_inputs(graph, feeds)
                gradients = draw_tensors(float_outputs(graph), seed=0) or None
            return examine(graph, feeds, bench.backend, bench.against, bench.criterion, gradients)
        except Error as error:
            raise Error(f"{bench.name} cannot be tried on {case!r}: {error}") from None


def _all_finite(case: Case) -> bool:
    with np.errstate(invalid="ignore"):
        return all(np.isfinite(array).all() for array in case.tensors.values())
