"""One sample's outputs in fp32, and how far other outputs are from them."""

import math

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph import Tensors
from fakelowp.profiles.formats import FP16, FP32
from fakelowp.scanning.measures import is_float, plain, relative_error
from fakelowp.scanning.metrics import Metric
from fakelowp.scanning.scales import Scales
from fakelowp.scanning.stepping import Stepper

_NUDGE = 2.0**-21  # a few of fp32's last places
_NOISE_BELOW = 1e-3  # larger values are not suspected of being fp32's own rounding noise


class Truth:
    def __init__(self, stepper: Stepper, feeds: Tensors, metric: Metric) -> None:
        self.outputs, parts = stepper.run_wide(feeds)
        self.metric = metric
        format = stepper.profile.format
        self._huge = min(format.largest, FP16.largest) / 2
        floats = {name: plain(array) for name, array in self.outputs.items() if is_float(array)}
        # Infinities, and the lowest float32 of a mask, stand for "beyond everything" and have no error.
        self._ordinary = {name: np.isfinite(x) & (np.abs(x) != FP32.largest) for name, x in floats.items()}
        values = {name: np.where(self._ordinary[name], x, 0) for name, x in floats.items()}
        self._values = _without_noise(values, parts, stepper, feeds)
        ulp = 2.0**-format.mantissa_bits
        self._scales = {name: Scales(x, ulp, parts.get(name)) for name, x in self._values.items()}
        # How many values of each output can have an error.
        self.judged = {
            name: int(np.count_nonzero(self._ordinary[name])) if name in floats else array.size
            for name, array in self.outputs.items()
        }

    def errors(self, got: Tensors) -> dict[str, float]:
        """By the metric, for the outputs that it applies to."""
        return {
            name: self.metric(got[name], true)
            if got[name].shape == true.shape and self.judged[name] and self.metric.applies_to(true)
            else self.relative_error(name, got[name])
            for name, true in self.outputs.items()
        }

    def relative_error(self, name: str, got: np.ndarray) -> float:
        true = self.outputs[name]
        if name not in self._values or got.shape != true.shape:
            return relative_error(got, true)
        got, true, ordinary = plain(got), plain(true), self._ordinary[name]
        extreme = ~ordinary & ~np.isnan(true)
        kept = got[extreme] * np.sign(true[extreme])
        if np.isnan(kept).any():
            return math.inf
        error = self._scales[name].error(np.where(ordinary & (got != true), got, self._values[name]))
        return max(error, float((kept < self._huge).any()))


def nothing_judged(truth: Truth) -> Error:
    is_empty = not any(array.size for array in truth.outputs.values())
    reason = "are empty" if is_empty else "hold only NaN or inf, even in fp32"
    return Error(f"there is nothing to judge: on these inputs the model's outputs {reason}")


def _without_noise(values: Tensors, parts: Tensors, stepper: Stepper, feeds: Tensors) -> Tensors:
    """Zeroes each part that is only what fp32 left of a sum that cancels, such as the mean of a centred row.

    Such a part changes altogether when the inputs change in their last bits.
    """
    small = [(name, where) for name, x in values.items() for where in _small_parts(x, parts.get(name))]
    random = np.random.default_rng(0)
    result = dict(values)
    for _ in range(2 if small else 0):  # one value may come out the same by chance
        nudged = {
            name: plain(x) * (1 + _NUDGE * random.uniform(-1, 1, x.shape)).astype(np.float32)
            for name, x in feeds.items()
            if is_float(x)
        }
        try:
            other, _ = stepper.run_wide(feeds | {name: np.asarray(x) for name, x in nudged.items()})
        except Error:  # a float input was an index or a size
            break
        for name, where in small:
            if (
                other[name].shape == where.shape
                and 0.25 < relative_error(other[name][where], values[name][where]) < math.inf
            ):
                result[name] = np.where(where, 0, result[name])
    return result


def _small_parts(values: np.ndarray, parts: np.ndarray | None) -> list[np.ndarray]:
    """A mask for each part that is tiny but not zero."""
    parts = np.zeros(values.shape, int) if parts is None else parts
    tiny = np.setdiff1d(parts[values != 0], parts[np.abs(values) >= _NOISE_BELOW])
    return [np.asarray(parts == part) for part in tiny]
