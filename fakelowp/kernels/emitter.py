"""A thin layer over llvmlite's builder: values with operators, loops, branches and memory.

No instruction carries a fast-math flag, so LLVM neither reorders nor fuses arithmetic.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from fakelowp.kernels.target import Target
from fakelowp.profiles.formats import Format

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_POINTER = ir.PointerType()
_FLOAT_BITS = {F16: 16, F32: 32, F64: 64}


def bit_size(element: ir.Type) -> int:
    return _FLOAT_BITS.get(element) or element.width


def _binary(on_floats: str, on_integers: str) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        instruction = getattr(self.emitter.builder, on_floats if self.is_float else on_integers)
        return Value(self.emitter, instruction(self.ir, self.like(other).ir))

    return method


def _comparison(sign: str) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        builder = self.emitter.builder
        compare = builder.fcmp_ordered if self.is_float else builder.icmp_signed
        return Value(self.emitter, compare(sign, self.ir, self.like(other).ir))

    return method


class Value:
    """A scalar or a vector. `format`, when known, is a format that holds every lane."""

    def __init__(self, emitter: "Emitter", value: ir.Value, format: Format | None = None) -> None:
        self.emitter, self.ir, self.format = emitter, value, format
        self.lanes: int = getattr(value.type, "count", 0)
        self.element: ir.Type = value.type.element if self.lanes else value.type
        self.is_float = self.element in _FLOAT_BITS

    __add__ = _binary("fadd", "add")
    __sub__ = _binary("fsub", "sub")
    __mul__ = _binary("fmul", "mul")
    __truediv__ = _binary("fdiv", "")
    __floordiv__ = _binary("", "udiv")
    __mod__ = _binary("", "urem")
    __and__ = _binary("", "and_")
    __or__ = _binary("", "or_")
    __xor__ = _binary("", "xor")
    __lshift__ = _binary("", "shl")
    __rshift__ = _binary("", "lshr")
    # Every comparison with NaN is false, `differs` included.
    __lt__, __le__, __gt__, __ge__, equals, differs = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __neg__(self) -> "Value":
        return Value(self.emitter, self.emitter.builder.fneg(self.ir), self.format)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs").known(self.format)

    def known(self, format: Format | None) -> "Value":
        return Value(self.emitter, self.ir, format)

    def like(self, other: Any) -> "Value":
        """`other`, a number or a scalar, with as many lanes as this value."""
        if not isinstance(other, Value):
            return self.emitter.constant(self.element, other, self.lanes)
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def splat(self, lanes: int) -> "Value":
        builder, vector = self.emitter.builder, ir.VectorType(self.element, lanes)
        first = builder.insert_element(vector(ir.Undefined), self.ir, I32(0))
        return Value(self.emitter, first, self.format).shuffled([0] * lanes)

    def shuffled(self, lanes: Sequence[int]) -> "Value":
        mask = ir.VectorType(I32, len(lanes))(list(lanes))
        return Value(self.emitter, self.emitter.builder.shuffle_vector(self.ir, self.ir, mask), self.format)

    def beside(self, other: "Value") -> "Value":
        """One vector of twice the lanes. LLVM parts it again, and interleaves the work on the halves."""
        mask = ir.VectorType(I32, 2 * self.lanes)(list(range(2 * self.lanes)))
        return Value(self.emitter, self.emitter.builder.shuffle_vector(self.ir, other.ir, mask), self.format)

    def halves(self) -> list["Value"]:
        return [self.shuffled(range(first, first + self.lanes // 2)) for first in (0, self.lanes // 2)]

    def lane(self, index: int) -> "Value":
        return Value(self.emitter, self.emitter.builder.extract_element(self.ir, I32(index)))

    def cast(self, instruction: str, element: ir.Type) -> "Value":
        type = ir.VectorType(element, self.lanes) if self.lanes else element
        return Value(self.emitter, getattr(self.emitter.builder, instruction)(self.ir, type))

    def regrouped(self, element: ir.Type) -> "Value":
        """The same bits, as lanes of another size."""
        type = ir.VectorType(element, self.lanes * bit_size(self.element) // bit_size(element))
        return Value(self.emitter, self.emitter.builder.bitcast(self.ir, type))

    def widened(self) -> "Value":
        return self if self.element == F64 else self.cast("fpext", F64).known(self.format)

    @property
    def bits(self) -> "Value":
        return self.cast("bitcast", ir.IntType(bit_size(self.element)))

    def as_float(self) -> "Value":
        return self.cast("bitcast", {16: F16, 32: F32, 64: F64}[self.element.width])

    def is_nan(self) -> "Value":
        return ~self.equals(self)

    def any(self) -> "Value":
        return Value(self.emitter, self.emitter.builder.bitcast(self.ir, ir.IntType(self.lanes))).differs(0)

    def select(self, if_true: Any, if_false: Any) -> "Value":
        model = if_true if isinstance(if_true, Value) else if_false
        chosen = self.emitter.builder.select(self.ir, model.like(if_true).ir, model.like(if_false).ir)
        return Value(self.emitter, chosen)

    def at_most(self, limit: Any) -> "Value":
        """NaN stays NaN, here and in `at_least`."""
        return (self > limit).select(self.like(limit), self)

    def at_least(self, limit: Any) -> "Value":
        return (self < limit).select(self.like(limit), self)

    def times_plus(self, factor: Any, addend: Any) -> "Value":
        """Rounded once, if the CPU has FMA or the product is exact."""
        fuses = self.emitter.target.has_fma
        return self.intrinsic("fma", factor, addend) if fuses else self * factor + addend

    def intrinsic(self, name: str, *others: Any) -> "Value":
        operands = [self.ir, *(self.like(other).ir for other in others)]
        return self.emitter.call(f"llvm.{name}.{_suffix(self.ir.type)}", self.ir.type, operands)


def _suffix(type: ir.Type) -> str:
    if isinstance(type, ir.VectorType):
        return f"v{type.count}{_suffix(type.element)}"
    return f"{'f' if type in _FLOAT_BITS else 'i'}{bit_size(type)}"


Values = Sequence[Value]


class Emitter:
    """Builds `void kernel(i64 *arguments, i64 start, i64 stop)`. Addresses are plain integers."""

    def __init__(self, target: Target) -> None:
        self.target, self.width = target, target.width
        self._module = ir.Module()
        self._module.triple = target.triple
        function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), [I64] * 3), "kernel")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._arguments, self.start, self.stop = (Value(self, each) for each in function.args)
        self._arguments_read = 0
        self._outlined: dict[Hashable, ir.Function] = {}
        # Stochastic rounding hashes these: a key for each launch and site, and each lane's position.
        self.random_key: Value = self.constant(I64, 0)
        self.random_position: Value = self.iota()
        self.quick_draws: Iterator[Value] | None = None  # which a matrix product has instead

    def finish(self) -> str:
        self.builder.ret_void()
        return str(self._module)

    def arguments(self, count: int) -> list[Value]:
        """The next `count` arguments."""
        first, self._arguments_read = self._arguments_read, self._arguments_read + count
        return [self.word(self._arguments, index) for index in range(first, first + count)]

    def remaining_arguments(self) -> Value:
        return self._arguments + 8 * self._arguments_read

    def constant(self, element: ir.Type, number: float, lanes: int = 0) -> Value:
        scalar = element(float(number) if element in _FLOAT_BITS else int(number))
        return Value(self, ir.VectorType(element, lanes)([scalar] * lanes) if lanes else scalar)

    def iota(self) -> Value:
        return Value(self, ir.VectorType(I64, self.width)(list(range(self.width))))

    def vector(self, scalars: Values) -> Value:
        result = ir.VectorType(scalars[0].element, len(scalars))(ir.Undefined)
        for index, scalar in enumerate(scalars):
            result = self.builder.insert_element(result, scalar.ir, I32(index))
        return Value(self, result)

    def call(self, name: str, result: ir.Type, operands: Sequence[ir.Value]) -> Value:
        function = self._module.globals.get(name) or ir.Function(
            self._module, ir.FunctionType(result, [operand.type for operand in operands]), name
        )
        return Value(self, self.builder.call(function, operands))

    def scratch(self, size: int) -> Value:
        """The address of `size` bytes on the stack. Call it outside any loop."""
        space = self.builder.alloca(ir.ArrayType(I8, size))
        space.align = 64
        return Value(self, self.builder.ptrtoint(space, I64))

    def _pointer(self, address: Value) -> ir.Value:
        return self.builder.inttoptr(address.ir, _POINTER)

    def _first(self, count: Value, lanes: int) -> ir.Value:
        return (self.iota().shuffled(range(lanes)).cast("trunc", I32) < count.cast("trunc", I32)).ir

    def word(self, table: Value, index: Value | int) -> Value:
        return self.load(table + index * 8, I64)

    def load(self, address: Value, element: ir.Type, lanes: int = 0, count: Value | None = None) -> Value:
        """With `count`, only that many lanes are read and the others are zero."""
        type = ir.VectorType(element, lanes) if lanes else element
        if count is None:
            return Value(self, self.builder.load(self._pointer(address), typ=type, align=1))
        operands = [self._pointer(address), I32(1), self._first(count, lanes), type(None)]
        return self.call(f"llvm.masked.load.{_suffix(type)}.p0", type, operands)

    def store(self, address: Value, value: Value, count: Value | None = None) -> None:
        if count is None:
            self.builder.store(value.ir, self._pointer(address), align=1)
            return
        operands = [value.ir, self._pointer(address), I32(1), self._first(count, value.lanes)]
        self.call(f"llvm.masked.store.{_suffix(value.ir.type)}.p0", ir.VoidType(), operands)

    def store_past_cache(self, address: Value, value: Value) -> None:
        """Needs an address that is aligned to the vector's size, and a fence before the kernel ends."""
        size = value.lanes * bit_size(value.element) // 8
        store = self.builder.store(value.ir, self._pointer(address), align=min(size, 64))
        store.set_metadata("nontemporal", self._module.add_metadata([I32(1)]))

    def prefetch(self, address: Value) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), [self._pointer(address), I32(0), I32(3), I32(1)])

    def loop(
        self,
        start: Value | int,
        stop: Value | int,
        body: Callable[..., Any],
        carried: Values = (),
        step: Value | int = 1,
    ) -> list[Value]:
        """`for i in range(start, stop, step): carried = body(i, *carried)`."""
        builder, zero = self.builder, self.constant(I64, 0)
        before, header, inside, after = builder.block, *(builder.append_basic_block() for _ in range(3))
        builder.branch(header)
        builder.position_at_end(header)
        initial = [zero.like(start), *carried]
        index, *current = (Value(self, builder.phi(each.ir.type), each.format) for each in initial)
        builder.cbranch((index < stop).ir, inside, after)
        builder.position_at_end(inside)
        updated = body(index, *current) or ()
        for phi, first, later in zip([index, *current], initial, [index + step, *updated], strict=True):
            phi.ir.add_incoming(first.ir, before)
            phi.ir.add_incoming(later.ir, builder.block)
        builder.branch(header)
        builder.position_at_end(after)
        return current

    def branch(
        self,
        condition: Value,
        then: Callable[[], Any],
        otherwise: Callable[[], Any] = tuple,
        rare: bool = False,
    ) -> list[Value]:
        """The values of whichever function the condition chooses."""
        builder, arms = self.builder, []
        with builder.if_else(condition.ir, likely=False if rare else None) as blocks:
            for block, function in zip(blocks, (then, otherwise), strict=True):
                with block:
                    arms.append((function() or (), builder.block))
        results = [Value(self, builder.phi(value.ir.type)) for value in arms[0][0]]
        for values, block in arms:
            for result, value in zip(results, values, strict=True):
                result.ir.add_incoming(value.ir, block)
        return results

    def outlined(self, key: Hashable, body: Callable[..., Value], operands: Values) -> Value:
        """Calls `body` as a function of its own, which keeps a rare path out of a hot loop."""
        if (key := (key, operands[0].lanes)) not in self._outlined:
            types = [operand.ir.type for operand in operands]
            function = ir.Function(
                self._module, ir.FunctionType(types[0], types), f"rare{len(self._outlined)}"
            )
            function.linkage = "internal"
            if not self.target.is_arm:  # there LLVM aborts on some functions of this convention
                function.calling_convention = "preserve_allcc"  # so the hot loop spills nothing for it
            function.attributes.add("noinline")
            caller, self.builder = self.builder, ir.IRBuilder(function.append_basic_block())
            self.builder.ret(body(*(Value(self, each) for each in function.args)).ir)
            self.builder, self._outlined[key] = caller, function
        return Value(self, self.builder.call(self._outlined[key], [operand.ir for operand in operands]))
