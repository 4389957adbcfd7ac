"""The measures of an output's error that a user may choose instead of the relative error."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fakelowp.errors import Error, unknown
from fakelowp.float_flags import process_flags
from fakelowp.scanning.measures import ERROR, is_float, plain

Loss = Callable[[np.ndarray, np.ndarray], Any]  # of (got, true)


def _top1(got: np.ndarray, true: np.ndarray) -> float:
    chosen = true[np.arange(len(true)), got.argmax(1)]
    return float(np.mean(chosen != true.max(1))) if np.isfinite(got.max(1)).all() else math.inf


def _kl(got: np.ndarray, true: np.ndarray) -> float:
    if true.min() < 0 or not np.allclose(true.sum(1), 1, atol=1e-3):  # logits, not probabilities
        got, true = (np.exp(x - np.logaddexp.reduce(x, 1, keepdims=True)) for x in (got, true))
    # The floor spares a tail that underflows. `got - true` counts against rows that do not sum to 1.
    ratios = np.maximum(true, 1e-30) / np.maximum(got, 1e-30)
    return max(float((true * np.log(ratios) + got - true).sum(1).mean()), 0.0)


def _cosine(got: np.ndarray, true: np.ndarray) -> float:
    got, true = (np.where(np.isfinite(true), x, 0) for x in (got, true))
    norms = np.linalg.norm(got, axis=1) * np.linalg.norm(true, axis=1)
    distances = 1 - (got * true).sum(1) / np.where(norms, norms, 1)
    return float(distances.max(where=(got != true).any(1), initial=0))


_OF_ROWS: dict[str, Loss] = {"top1": _top1, "kl": _kl, "cosine": _cosine}


@dataclass(frozen=True)
class Metric:
    name: str = ERROR
    function: Loss | None = None  # the user's own

    @classmethod
    def load(cls, metric: str | Loss | None) -> "Metric":
        if callable(metric):
            return cls(getattr(metric, "__name__", "<").partition("<")[0] or "the metric", metric)
        if (name := str(ERROR if metric is None else metric).lower()) not in (ERROR, *_OF_ROWS):
            raise unknown("metric", name, [ERROR, *_OF_ROWS])
        return cls(name)

    def applies_to(self, true: np.ndarray) -> bool:
        """A row of one value always has the same top and direction, so it would pass whatever it held."""
        has_rows = is_float(true) and true.ndim > 0 and true.shape[-1] > 1
        return bool(self.function) or (self.name != ERROR and has_rows)

    def __call__(self, got: np.ndarray, true: np.ndarray) -> float:
        if self.function:
            with process_flags:
                result = self.function(*(np.array(plain(x) if is_float(x) else x) for x in (got, true)))
            try:
                loss = float(result)
            except (TypeError, ValueError, RuntimeError):
                raise Error(f"{self.name} must give one number, not {result!r:.60}") from None
        else:
            got, true = (x.reshape(-1, x.shape[-1]).astype(np.float64) for x in (got, true))
            rows = np.isfinite(true.max(1))
            loss = _OF_ROWS[self.name](got[rows], true[rows]) if rows.any() else 0.0
        return math.inf if math.isnan(loss) else loss
