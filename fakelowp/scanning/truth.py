"""One sample's outputs in fp32, and how far other outputs are from them."""

import math
from collections.abc import Mapping

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph import Node, Tensors
from fakelowp.profiles.formats import FP16, FP32
from fakelowp.records import Role, Trait
from fakelowp.scanning.measures import is_float, plain, relative_error
from fakelowp.scanning.metrics import Metric
from fakelowp.scanning.scales import Scales
from fakelowp.scanning.stepping import Stepper

_NUDGE = 2.0**-21  # a few of fp32's last places
_NOISE_BELOW = 1e-3  # larger values are not suspected of being fp32's own rounding noise


class Truth:
    def __init__(self, stepper: Stepper, feeds: Tensors, metric: Metric) -> None:
        self.outputs, parts = _run_wide(stepper, feeds)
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


def _run_wide(stepper: Stepper, feeds: Tensors) -> tuple[Tensors, Tensors]:
    """The outputs; and for those that were joined from several tensors, the part of each value."""
    live, parts = stepper.start(feeds), Tensors()
    numbers = {name: number for number, name in enumerate(stepper.graph.types, 1)}
    for node in stepper.walk("running in fp32"):
        outputs = stepper.wide(node, live)
        for name, array in _parts(stepper, node, live, parts, numbers).items():
            if is_float(outputs[name]) and array.shape == outputs[name].shape:
                parts[name] = array
        stepper.advance(node, live, outputs)
        for name in (each for each in (*node.inputs, *node.outputs) if each not in live):
            parts.pop(name, None)
    stepper.limit_loops()
    dense = {name: np.unique(x, return_inverse=True)[1].reshape(x.shape) for name, x in parts.items()}
    return {name: live[name] for name in stepper.graph.outputs}, dense


def _parts(
    stepper: Stepper, node: Node, live: Tensors, parts: Tensors, numbers: Mapping[str, int]
) -> Tensors:
    """A move is run on its inputs' numbers. Any other node leaves the parts where they are."""
    data = [name for name in node.inputs_as(Role.DATA) if is_float(live[name])]
    known = [parts[name] for name in data if name in parts]
    if not node.has(Trait.MOVES):
        return dict.fromkeys(filter(None, node.outputs), known[0]) if known else {}
    if not known and len(data) < 2:
        return {}
    numbered = {x: parts.get(x, np.broadcast_to(np.float32(numbers[x]), live[x].shape)) for x in data}
    return stepper.wide(node, {name: live[name] for name in node.inputs if name} | numbered)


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
            other, _ = _run_wide(stepper, feeds | {name: np.asarray(x) for name, x in nudged.items()})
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
