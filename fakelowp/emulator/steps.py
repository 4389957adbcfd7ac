"""The steps that operators are lowered to, bound to one node's arithmetic."""

import itertools
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from fakelowp.emulator.tensors import ZERO, Tensor, apply, rounded, table_of
from fakelowp.graph import Node
from fakelowp.graph.execution import Observer
from fakelowp.profiles import Arithmetic, Rounding
from fakelowp.profiles.formats import FP32, FP64, format_of
from fakelowp.records import Registry

Operand = Tensor | float

# A lowering takes Steps, the inputs by position as the plan reads them, and every attribute by keyword.
lowers = Registry[Callable[..., Any]]("lowering")

_NO_NODE = Node("", (), ())


class Steps:
    """`add`, `mul` and the like are one operation each, rounded as the profile's `steps` knob says."""

    def __init__(
        self, arithmetic: Arithmetic, node: Node = _NO_NODE, observer: Observer | None = None
    ) -> None:
        self.arithmetic, self.node, self._observer = arithmetic, node, observer
        self._rounding = self.arithmetic.for_steps
        self._then: Rounding | None = None
        self._launches = itertools.count()

    def _variant(self, rounding: Rounding, then: Rounding | None = None) -> "Steps":
        variant = object.__new__(Steps)  # copy.copy takes ten times as long
        variant.__dict__.update(self.__dict__, _rounding=rounding, _then=then)
        return variant

    @property
    def wide(self) -> "Steps":
        """Each step is an IEEE fp32 operation."""
        return self._variant(self.arithmetic.for_wide_steps)

    @property
    def narrowed(self) -> "Steps":
        """Each step is an IEEE fp32 operation followed by the result's rounding, as in Caffe2 and Glow."""
        return self.followed_by(self.arithmetic.for_results)

    @property
    def unclipped(self) -> "Steps":
        """As `narrowed`, but never saturating."""
        return self.followed_by(self.arithmetic.for_results.overflowing("inf"))

    @property
    def in_float64(self) -> "Steps":
        return self._variant(Rounding(FP64))

    def followed_by(self, rounding: Rounding) -> "Steps":
        return self._variant(self.arithmetic.for_wide_steps, rounding)

    def at(self, rounding: Rounding) -> "Steps":
        return self._variant(rounding)

    def seed(self) -> int:
        """A fresh stream for stochastic rounding, the same in every run."""
        stream = zlib.crc32(self.node.name.encode(errors="replace")) << 32 | next(self._launches)
        return (self.arithmetic.seed * 0x5851F42D4C957F2D + stream * 0x14057B7EF767814F) % 2**63

    def named(self, name: str, tensor: Tensor) -> Tensor:
        """Shows a step to whoever is watching, as `<node>/<name>`."""
        node, observer = self.node, self._observer
        if observer and tensor.pending >= 0:
            observer(node, f"{node.name}/{name}", tensor.array())
        return tensor

    def kept(self, name: str, tensor: Tensor) -> Tensor:
        """A named step that is computed now, because it is about to be broadcast."""
        return self.named(name, tensor.computed())

    def _settled(self, tensor: Tensor, rounding: Rounding) -> Tensor:
        """A random result is drawn once, not again in each kernel that reads it."""
        if rounding.mode == "stochastic" and tensor.pending > 0:
            tensor.buffer(self.seed())
        return tensor

    def round(self, x: Tensor, rounding: Rounding) -> Tensor:
        return self._settled(rounded(x, rounding), rounding)

    def input(self, x: Tensor, broadcast: bool = False) -> Tensor:
        return self.round(x, self.arithmetic.for_input(x.memo is not None, broadcast))

    def result(self, x: Tensor) -> Tensor:
        return self.round(x, self.arithmetic.for_results)

    def step(self, x: Tensor) -> Tensor:
        x = self.round(x, self._rounding)
        return self.round(x, self._then) if self._then else x

    def number(self, value: Operand) -> Tensor:
        """A scalar, rounded like a step. It is passed to kernels, so a new value compiles nothing."""
        if isinstance(value, Tensor):
            return value
        rounding = self._then or self._rounding
        return _number(float(value).hex(), rounding, self.arithmetic.seed)

    def _operation(self, primitive: str, *operands: Operand) -> Tensor:
        result = apply(primitive, *map(self.number, operands), setting=self._rounding)
        result = self._settled(result, self._rounding)
        return self.round(result, self._then) if self._then else result

    def add(self, a: Operand, b: Operand) -> Tensor:
        return self._operation("add", a, b)

    def sub(self, a: Operand, b: Operand) -> Tensor:
        return self._operation("add", a, apply("negate", self.number(b)))

    def mul(self, a: Operand, b: Operand) -> Tensor:
        return self._operation("multiply", a, b)

    def div(self, a: Operand, b: Operand) -> Tensor:
        return self._operation("divide", a, b)

    def sqrt(self, x: Tensor) -> Tensor:
        return self._operation("square_root", x)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Tensor:
        return self._operation("multiply_add", a, b, c)

    def function(self, name: str, *operands: Operand) -> Tensor:
        """A libm function: float64, then the nearest fp32, then the step's rounding."""
        numbers, wide = [*map(self.number, operands)], self.arithmetic.for_wide_steps
        is_quick = name == "exp" and wide.format == FP32 and format_of(numbers[0].dtype) not in (None, FP64)
        return self.step(rounded(apply("exp" if is_quick else "libm", *numbers, setting=name), wide))

    def exact(self, primitive: str, *operands: Operand) -> Tensor:
        """A primitive that needs no rounding, such as a comparison."""
        return apply(primitive, *map(self.number, operands))

    def where_less(self, a: Operand, b: Operand, if_less: Operand, otherwise: Operand) -> Tensor:
        return self.exact("select", self.exact("less", a, b), if_less, otherwise)

    def nnpi_fma(self, a: Tensor, b: Tensor, c: Tensor, then_result: bool = False) -> Tensor:
        """NNPI's F, which never overflows; or R(F), which takes just one rounding."""
        results = self.arithmetic.for_results
        rounding = results if then_result else results.overflowing("unbounded")
        return apply(
            "unsigned_zero", self._settled(apply("float64_multiply_add", a, b, c, setting=rounding), rounding)
        )

    def relu(self, x: Tensor) -> Tensor:
        """Keeps -0 and NaN."""
        return self.where_less(x, ZERO, ZERO, x)

    def look_up(self, x: Tensor) -> Tensor:
        table: Any = self.arithmetic.table
        return apply("look_up", x, table_of(table), setting=table.format)


@lru_cache(maxsize=4096)
def _number(text: str, rounding: Rounding, seed: int) -> Tensor:
    with np.errstate(over="ignore"):
        value = np.array(float.fromhex(text), np.float64 if rounding.format == FP64 else np.float32)
    tensor = Tensor.of(rounded(Tensor.of(value), rounding).buffer(seed), rounding)
    tensor.key = text, rounding, seed
    return tensor
