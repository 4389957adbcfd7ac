"""Hypothesis strategies for operators, nets and tensors. docs/sweeps.md is the manual.

`format` is the format under test, whose limits the values strain. `dtype` is the graph's float
type: by default float32, so that the rounding of inputs is tested too, and now and then the
format's own. A real backend needs `dtype="fp16"`.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fakelowp.errors import unknown
from fakelowp.profiles import Format, parse_format
from fakelowp.strategies.case import Case
from fakelowp.strategies.catalogue import DEFAULT, build, case_at, float_dtype, open_blueprint, operators
from fakelowp.strategies.values import REGIMES, draw_values

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

__all__ = ["REGIMES", "Case", "case_at", "cases", "operators", "tensors"]


def cases(
    *operators: str, format: str | Format = "fp16", dtype: Any = None, regime: str | None = None
) -> "SearchStrategy[Case]":
    """Cases of these operators or nets, or of all. Each has `.graph`, `.feeds`, `.operator` and `.regime`."""
    from hypothesis import strategies

    blueprints = [open_blueprint(name, format, dtype, regime) for name in operators or DEFAULT]

    @strategies.composite
    def case(draw: "DrawFn") -> Case:
        def choose(options: Sequence[Any]) -> Any:
            return options[draw(strategies.integers(0, len(options) - 1))]

        return build(choose(blueprints), choose)

    return case()


def tensors(
    shape: "Sequence[int] | SearchStrategy[tuple[int, ...]]",
    *,
    format: str | Format = "fp16",
    dtype: Any = "fp32",
    regime: str | None = None,
) -> "SearchStrategy[np.ndarray]":
    """Arrays of one shape, or of the shapes that a strategy draws, as inputs for a model of your own."""
    from hypothesis import strategies

    if regime is not None and regime not in REGIMES:
        raise unknown("regime", regime, REGIMES)
    strained, stored = format if isinstance(format, Format) else parse_format(format), float_dtype(dtype)

    def tensor(shape: tuple[int, ...], regime: str, seed: int) -> np.ndarray:
        return draw_values(np.random.default_rng(seed), regime, shape, strained, stored)

    return strategies.builds(
        tensor,
        shape if isinstance(shape, strategies.SearchStrategy) else strategies.just(tuple(shape)),
        strategies.sampled_from([regime] if regime else REGIMES),
        strategies.integers(0, 2**32 - 1),
    )
