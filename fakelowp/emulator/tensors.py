"""Lazy tensors. Elementwise primitives pile up, and run as one fused kernel when values are needed."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from fakelowp.kernels.elementwise import TABLE, run_elementwise
from fakelowp.kernels.programs import ELEMENTS, Instruction, Program, name_of
from fakelowp.kernels.recording import guarded, repeated
from fakelowp.profiles import Rounding, Table
from fakelowp.profiles.formats import FP64, Format, format_of

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_MAX_FUSED = 48  # primitives in one kernel
_identities = itertools.count()

Result = TypeVar("Result")


@dataclass(eq=False, slots=True)
class Tensor:
    """An array, or a primitive waiting to be applied to other tensors."""

    shape: tuple[int, ...]
    dtype: np.dtype
    rounding: Rounding | None = None  # a rounding that would leave every value as it is
    data: np.ndarray | None = None
    primitive: str = ""
    operands: tuple["Tensor", ...] = ()
    setting: Any = None
    pending: int = 0  # primitives that have yet to run; -1 within a fold's program, where none can
    # A constant has a key that says how it was derived. What is computed from it is remembered in
    # the memo of the graph constant that it came from, and so lasts as long as the compiled graph.
    key: Hashable = None
    memo: dict[Hashable, Any] | None = None

    @classmethod
    def of(cls, array: np.ndarray, rounding: Rounding | None = None, constant: bool = False) -> "Tensor":
        format = format_of(array.dtype)
        if rounding is None and format and format.is_narrow:
            rounding = Rounding(format)
        tensor = cls(array.shape, array.dtype, rounding, array)
        if constant:
            tensor.key, tensor.memo = next(_identities), {}
        return tensor

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def format(self) -> Format | None:
        return self.rounding.format if self.rounding and self.rounding.overflow != "unbounded" else None

    def remembered(self, what: Hashable, make: Callable[[], Result]) -> Result:
        if self.memo is None:
            return make()
        if (what, self.key) not in self.memo:
            self.memo[what, self.key] = make()
        return self.memo[what, self.key]

    def array(self) -> np.ndarray:
        """The values, for Python to look at. A recording of the run then holds only for these values."""
        return self.buffer() if self.key is not None else guarded(self.buffer())

    def buffer(self, seed: int | None = None) -> np.ndarray:
        """Where the values are, for a kernel or `repeated` to read."""
        if self.data is None:
            self.key = self.key if seed is None or self.key is None else (self.key, seed)
            self.data = self.remembered("values", lambda: self._run(seed))
            self.primitive, self.operands, self.pending = "", (), 0
        return self.data

    def computed(self) -> "Tensor":
        """Runs what is pending now, so that it is not repeated for each element it is broadcast to."""
        self.buffer()
        return self

    def _run(self, seed: int | None) -> np.ndarray:
        program, leaves = trace(self)
        arrays = [readable(leaf.buffer()) for leaf in leaves]
        dtypes = tuple(
            TABLE if isinstance(leaf.setting, Table) else name_of(array.dtype)
            for leaf, array in zip(leaves, arrays, strict=True)
        )
        return run_elementwise(program, arrays, dtypes, self.shape, name_of(self.dtype), seed)

    def moved(self, move: Callable[..., np.ndarray], *arguments: Hashable) -> "Tensor":
        """Rearranges the values. A pending rounding stays pending, so it can fuse with what follows."""
        if self.primitive == "round":
            return apply("round", self.operands[0].moved(move, *arguments), setting=self.setting)
        if self.key is None:
            return Tensor.of(repeated(move, self.buffer(), *arguments), self.rounding)
        result = Tensor.of(move(self.buffer(), *arguments), self.rounding)
        result.key, result.memo = (move, arguments, self.key), self.memo
        return result

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        return self if tuple(shape) == self.shape else self.moved(np.ndarray.reshape, tuple(shape))

    def transpose(self, axes: Sequence[int]) -> "Tensor":
        return self.moved(np.ndarray.transpose, tuple(axes))

    def diagonal(self, offset: int, first: int, second: int) -> "Tensor":
        return self.moved(np.diagonal, offset, first, second)


def on_host(function: Callable[..., Any], *tensors: Tensor | None) -> Any:
    """Calls a pure NumPy function on the tensors' values, in a way that a recording can repeat."""
    return repeated(function, *(tensor and tensor.buffer() for tensor in tensors))


def apply(primitive: str, *operands: Tensor, setting: Any = None) -> Tensor:
    """A primitive of kernels/programs.py, not yet run."""
    shape: tuple[int, ...] = ()
    pending, in_fold, is_constant, memo = 0, False, True, None
    for operand in operands:  # one pass, since a small graph spends most of its time here
        if operand.shape and operand.shape != shape:
            shape = _broadcast(shape, operand.shape) if shape else operand.shape
        pending += operand.pending
        in_fold |= operand.pending < 0
        is_constant &= operand.key is not None
        memo = operand.memo if memo is None else memo
    dtype, rounding = _result_type(primitive, operands, setting)
    result = Tensor(shape, dtype, rounding, None, primitive, operands, setting, -1 if in_fold else 1)
    if in_fold:
        return result
    if is_constant:
        result.key, result.memo = (primitive, setting, *[operand.key for operand in operands]), memo
    for operand in operands:
        hoistable = operand.memo is not None and not is_constant
        if operand.pending and (hoistable or pending >= _MAX_FUSED) and operand.dtype != bool:
            operand.buffer()
    for operand in operands:
        result.pending += operand.pending
    return result


_broadcast = lru_cache(maxsize=256)(np.broadcast_shapes)


def _result_type(
    primitive: str, operands: Sequence[Tensor], setting: Any
) -> tuple[np.dtype, Rounding | None]:
    if isinstance(setting, Rounding):
        return FLOAT64 if setting.format == FP64 else FLOAT32, setting
    if primitive in ("less", "less_or_equal", "equal", "sign_bit", "either"):
        return np.dtype(bool), None
    if primitive == "to_byte":
        return np.dtype(np.uint8), None
    if primitive == "look_up":
        return FLOAT32, Rounding(setting)
    values = [operand for operand in operands if operand.dtype != bool]
    wide = primitive in ("libm", "exp") or any(_read_as_float64(each.dtype) for each in values)
    roundings = {each.rounding for each in values if each is not ZERO}
    keeps_values = primitive in ("select", "maximum", "minimum", "absolute", "unsigned_zero")
    return FLOAT64 if wide else FLOAT32, roundings.pop() if keeps_values and len(roundings) == 1 else None


def _read_as_float64(dtype: np.dtype) -> bool:
    return dtype == FLOAT64 or not (dtype == np.uint8 or format_of(dtype))


def rounded(x: Tensor, rounding: Rounding) -> Tensor:
    """`x` itself where the rounding is known to change nothing."""
    known = x.rounding
    if known and known.overflow != "unbounded" and known.format == rounding.format:
        subnormals_fit = rounding.subnormals in ("keep", known.subnormals)
        if subnormals_fit and rounding.overflow in ("inf", known.overflow):
            return x
    if format_of(x.dtype) == rounding.format and (rounding.subnormals, rounding.overflow) == ("keep", "inf"):
        return x
    return apply("round", x, setting=rounding)


def literal(value: float) -> Tensor:
    """A float32 number that is compiled into the kernel; never one that varies with the graph."""
    text = float(value).hex()
    return Tensor((), FLOAT32, primitive="constant", setting=text, key=text)


ZERO, ONE = literal(0), literal(1)


def table_of(table: Table) -> Tensor:
    return Tensor((), FLOAT32, data=table.values, setting=table, key=id(table))


def readable(array: np.ndarray) -> np.ndarray:
    """The same values in a type that kernels read."""
    if name_of(array.dtype) in ELEMENTS and array.dtype.isnative:
        return array
    return repeated(
        np.ndarray.astype, array, FLOAT64 if _read_as_float64(array.dtype.newbyteorder("=")) else FLOAT32
    )


def trace(result: Tensor, inputs: Sequence[Tensor] = ()) -> tuple[Program, list[Tensor]]:
    """The program that computes `result`, and the tensors that it reads, starting with `inputs`."""
    leaves, program = list(inputs), list[Instruction]()
    _visit(result, leaves, program, {})
    return tuple(program), leaves


def _visit(
    tensor: Tensor, leaves: list[Tensor], program: list[Instruction], places: dict[Tensor, int]
) -> int:
    """Not a closure: a recursive one is a reference cycle, and would keep dead tensors alive."""
    if tensor not in places:
        if tensor.primitive:
            operands = tuple([_visit(operand, leaves, program, places) for operand in tensor.operands])
            instruction = Instruction(tensor.primitive, operands, tensor.setting)
        else:
            if tensor not in leaves:
                leaves.append(tensor)
            instruction = Instruction("input", (), (leaves.index(tensor), tensor.format))
        places[tensor] = len(program)
        program.append(instruction)
    return places[tensor]


def placeholder(dtype: np.dtype = FLOAT32, rounding: Rounding | None = None) -> Tensor:
    """Stands for a value inside a fold's program."""
    return Tensor((), dtype, rounding, pending=-1)
