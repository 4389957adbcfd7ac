"""The emulator as an engine: its values are lazy tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fakelowp.emulator.steps import Steps, lowers
from fakelowp.emulator.tensors import Tensor, on_host
from fakelowp.errors import Error, Unsupported
from fakelowp.graph.execution import Engine, Observer
from fakelowp.graph.plan import Step
from fakelowp.profiles import Rounding
from fakelowp.records import Trait

# A result that needs one of these is not fused into its reader, which may broadcast it.
_COSTLY = ("libm", "divide", "square_root", "look_up")


class EmulatorEngine(Engine[Tensor]):
    def load(self, array: np.ndarray, constant: bool) -> Tensor:
        return Tensor.of(array, constant=constant)

    def array(self, value: Tensor) -> np.ndarray:
        return value.array()

    def share(self, value: Tensor) -> Tensor:
        return value if value.memo is not None else value.computed()

    def round(self, value: Tensor, rounding: Rounding, step: Step) -> Tensor:
        return Steps(step.arithmetic, step.node).round(value, rounding)

    def moved(self, move: Callable[..., np.ndarray], *values: Tensor) -> Tensor:
        return Tensor.of(on_host(move, *values))

    def exactly(self, step: Step, inputs: Sequence[Any]) -> Sequence[Tensor]:
        if step.node.has(Trait.READS_SHAPE):
            results = step.operator.exactly([np.broadcast_to(False, inputs[0].shape)], step.attributes)
        else:
            results = on_host(lambda *arrays: step.operator.exactly(arrays, step.attributes), *inputs)
        return [self.load(each, step.is_constant) for each in results]

    def compute(self, step: Step, inputs: Sequence[Any], observer: Observer | None) -> Sequence[Tensor]:
        steps = Steps(step.arithmetic, step.node, observer)
        if step.arithmetic.table:
            if len(inputs) != 1 or not inputs[0]:
                raise Error("the profile has a table for it, but a table takes one input")
            return [steps.look_up(steps.input(inputs[0])).computed()]
        if step.node.op not in lowers.all:
            raise Unsupported("the emulator does not have this operator")
        rounded = [steps.round(x, how) if how else x for x, how in zip(inputs, step.reads, strict=True)]
        lowered = lowers.all[step.node.op](steps, *rounded, **step.attributes)
        results = lowered if isinstance(lowered, tuple) else (lowered,)
        if step.is_constant:
            return [Tensor.of(result.array(), result.rounding, constant=True) for result in results]
        if _is_costly(results[0]):
            results[0].computed()
        return results


def _is_costly(tensor: Tensor) -> bool:
    return tensor.primitive in _COSTLY or any(map(_is_costly, tensor.operands))
