"""The emulator as an engine: its values are lazy tensors."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fakelowp.emulator.steps import Steps, lowers
from fakelowp.emulator.tensors import Tensor, apply, on_host, table_of
from fakelowp.errors import Error, Unsupported
from fakelowp.graph.execution import Engine, Observer
from fakelowp.graph.plan import Step
from fakelowp.kernels.recording import recording
from fakelowp.profiles import Arithmetic, Rounding, Table
from fakelowp.profiles.formats import BF16, FP16
from fakelowp.records import Trait

# A result that needs one of these is not fused into its reader, which may broadcast it.
_COSTLY = ("libm", "divide", "square_root", "look_up", "exp")
_CODES = 2**16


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
        if not observer and (table := _table_for(step, rounded)):
            return [apply("look_up", rounded[0], table_of(table), setting=table.format).computed()]
        lowered = lowers.all[step.node.op](steps, *rounded, **step.attributes)
        results = lowered if isinstance(lowered, tuple) else (lowered,)
        if step.is_constant:
            return [Tensor.of(result.array(), result.rounding, constant=True) for result in results]
        if _is_costly(results[0]):
            results[0].computed()
        return results


def _is_costly(tensor: Tensor) -> bool:
    return tensor.primitive in _COSTLY or any(map(_is_costly, tensor.operands))


def _table_for(step: Step, inputs: Sequence[Tensor]) -> Table | None:
    """A costly function of many 16-bit numbers is worked out once for each bit pattern."""
    if not step.node.has(Trait.UNARY) or step.is_constant or len(inputs) != 1 or inputs[0].size < _CODES:
        return None
    return _table(step.node.op, tuple(step.attributes.items()), step.arithmetic, inputs[0].rounding)


@lru_cache(maxsize=64)
def _table(op: str, attributes: Any, arithmetic: Arithmetic, known: Rounding | None) -> Table | None:
    if not known or known.format not in (FP16, BF16) or known.overflow == "unbounded":
        return None
    if "stochastic" in vars(arithmetic).values():
        return None
    with recording(None):
        x = Tensor.of(np.arange(_CODES, dtype=np.uint16).view(np.dtype(known.format.dtype)), known)
        y = lowers.all[op](Steps(arithmetic), x, **dict(attributes))
        return Table.of(known.format, y.buffer()) if _is_costly(y) and y.format == known.format else None
