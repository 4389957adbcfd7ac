"""The emulator as an engine for graph/walk.py."""

from collections.abc import Sequence

import numpy as np

from fakelowp.emulator.lowering import LOWERINGS
from fakelowp.emulator.steps import Steps
from fakelowp.emulator.tensors import Tensor
from fakelowp.errors import Error, Unsupported
from fakelowp.graph.walk import Call
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import format_of

# A result that needs one of these is not fused into its reader, which may broadcast it.
_COSTLY = ("libm", "divide", "square_root", "look_up")


class EmulatorEngine:
    def wrap(self, array: np.ndarray, constant: bool) -> Tensor:
        return Tensor.of(array, constant=constant)

    def unwrap(self, value: Tensor) -> np.ndarray:
        return value.array()

    def share(self, value: Tensor) -> Tensor:
        return value if value.memo is not None else value.computed()

    def round(self, value: Tensor, rounding: Rounding, call: Call[Tensor]) -> Tensor:
        return Steps(call).round(value, rounding)

    def compute(self, call: Call[Tensor]) -> Sequence[Tensor]:
        node, steps = call.node, Steps(call)
        if node.op not in LOWERINGS:
            raise Unsupported("the emulator does not have this operator")
        if call.arithmetic.table:
            if len(call.inputs) != 1 or not call.inputs[0]:
                raise Error("the profile has a table for it, but a table takes one input")
            return [steps.look_up(steps.input(call.inputs[0])).computed()]
        lower, unrounded = LOWERINGS[node.op]
        inputs = [
            steps.input(x) if x and position not in unrounded and format_of(x.dtype) else x
            for position, x in enumerate(call.inputs)
        ]
        lowered = lower(steps, *inputs, **node.attributes)
        results = lowered if isinstance(lowered, tuple) else (lowered,)
        if all(constant or value is None for constant, value in zip(call.constant, call.inputs, strict=True)):
            return [Tensor.of(result.array(), result.rounding, constant=True) for result in results]
        if _is_costly(results[0]):
            results[0].array()
        return results


def _is_costly(tensor: Tensor) -> bool:
    return tensor.primitive in _COSTLY or any(map(_is_costly, tensor.operands))
