"""Emits +, ×, ÷, √ and multiply-add, each rounded once from the exact result.

Each takes a float32 shortcut only where that provably gives the same bits, and otherwise works in
float64.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import mul

from fakelowp.kernels.emitter import F32, Value, bit_size
from fakelowp.kernels.rounding import round_to, uniform
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import BF16, FP32, FP64, Format


def _is_small(format: Format | None) -> bool:
    """The product of two such numbers is exact in float32, and far from its limits."""
    return format is not None and format.mantissa_bits <= 10 and format.exponent_bits <= 6


def product_is_exact(a: Value, b: Value) -> bool:
    return a.element == b.element == F32 and _is_small(a.format) and _is_small(b.format)


def _float32_suffices(rounding: Rounding, *operands: Value, is_sum: bool = False) -> bool:
    """Rounding twice to nearest is harmless when the first has 2p + 2 bits (Figueroa, 1995).

    float32's subnormals have fewer, but there a sum is exact.
    """
    format, mode = rounding.format, rounding.mode
    if not mode.startswith("nearest") or rounding.flushes_below or any(x.element != F32 for x in operands):
        return False
    if format == FP32:
        return mode == "nearest_even"
    in_format = all(operand.format and format.holds(operand.format) for operand in operands)
    return in_format and (format.mantissa_bits <= 10 if is_sum else _is_small(format) or format == BF16)


def _simple(operation: Callable[..., Value]) -> Callable[..., Value]:
    """For ×, ÷ and √, where float64 is either exact or never lands on a float32 boundary."""

    def rounded(*operands: Value, rounding: Rounding) -> Value:
        if not _float32_suffices(rounding, *operands):
            operands = tuple(operand.widened() for operand in operands)
        return round_to(operation(*operands), rounding)

    return rounded


divide = _simple(lambda a, b: a / b)
square_root = _simple(lambda a: a.intrinsic("sqrt"))
_multiply = _simple(lambda a, b: a * b)


def _are_short(a: Value, b: Value) -> bool:
    """Whether their product is exact in float32, so long as it is in range."""
    return all(each.element == F32 and each.format and each.format.mantissa_bits <= 10 for each in (a, b))


def _from_product(
    a: Value, b: Value, quickly: Callable[[Value], Value], exactly: Callable[[], Value]
) -> Value:
    """`quickly` takes the product of short factors, unless that may have left float32's normal range."""
    product = a * b
    if product_is_exact(a, b):
        return quickly(product)
    doubtful = (abs(product) <= FP32.smallest_normal) & a.differs(0) & b.differs(0) | (
        abs(product) > FP32.largest
    )
    return a.emitter.branch(doubtful.any(), lambda: [exactly()], lambda: [quickly(product)], rare=True)[0]


def multiply(a: Value, b: Value, *, rounding: Rounding) -> Value:
    if not _are_short(a, b) or _float32_suffices(rounding, a, b):
        return _multiply(a, b, rounding=rounding)
    if (rounding.format, rounding.mode, rounding.subnormals) == (FP32, "odd", "flush"):
        return round_to(a * b, replace(rounding, tininess="rounded"))  # all else is flushed, or infinite
    exactly = partial(_multiply, a, b, rounding=rounding)
    return _from_product(a, b, partial(round_to, rounding=rounding), exactly).known(rounding.format)


def add(a: Value, b: Value, *, rounding: Rounding) -> Value:
    if _float32_suffices(rounding, a, b, is_sum=True):
        return round_to(a + b, rounding)
    if rounding.format == FP64:
        return a.widened() + b.widened()

    def exactly(a: Value, b: Value) -> Value:
        return _round_sum(a.widened(), b.widened(), rounding)

    format, mode = rounding.format, rounding.mode
    has_room = format.mantissa_bits <= 21 and rounding.tininess != "normalised"
    can_draw = a.emitter.quick_draws and (format == FP32 or _is_small(format))
    is_guarded = mode == "nearest_even" and not all(each.format == format for each in (a, b))
    if (
        a.element == b.element == F32
        and not is_guarded
        and (can_draw if mode == "stochastic" else has_room or format == FP32)
    ):
        # Most such sums lie on a boundary, where `_guarded` would not help.
        total, error = two_sum(a, b)
        if mode == "stochastic":
            return _round_pair(total, error, rounding)
        (result,) = a.emitter.branch(
            error.is_nan().any(),
            lambda: [a.emitter.outlined(("add", rounding), exactly, (a, b))],
            lambda: [_round_pair(_signed(total, a, b, mode), error, rounding)],
            rare=True,
        )
        return result.known(format if rounding.overflow != "unbounded" else None)
    return _guarded(lambda: a + b, exactly, (a, b), rounding, "add")


def multiply_add(a: Value, b: Value, c: Value, *, rounding: Rounding) -> Value:
    if rounding.format == FP64:
        is_exact = all(each.element == F32 or (each.format and FP32.holds(each.format)) for each in (a, b))
        a, b, c = a.widened(), b.widened(), c.widened()
        return a.times_plus(b, c) if is_exact else a * b + c

    def exactly(a: Value, b: Value, c: Value) -> Value:
        return _round_sum(a.widened() * b.widened(), c.widened(), rounding)

    if rounding.mode != "nearest_even" and _are_short(a, b) and c.element == F32:
        return _from_product(
            a, b, lambda product: add(product, c, rounding=rounding), lambda: exactly(a, b, c)
        )
    return _multiply_add(exactly, (a, b, c), rounding, "multiply_add")


def float64_multiply_add(a: Value, b: Value, c: Value, *, rounding: Rounding) -> Value:
    """NNPI's F, but for the sign of zero: the sum is rounded to float64 first."""

    def exactly(a: Value, b: Value, c: Value) -> Value:
        return round_to(a.widened() * b.widened() + c.widened(), rounding)

    if not rounding.format.is_narrow:
        return exactly(a, b, c)
    return _multiply_add(exactly, (a, b, c), rounding, "float64_multiply_add")


def _multiply_add(
    exactly: Callable[..., Value], operands: tuple[Value, ...], rounding: Rounding, name: str
) -> Value:
    a, b, c = operands
    if not (a.emitter.target.has_fma or product_is_exact(a, b)):
        return exactly(a, b, c)

    def in_float32() -> Value:
        return a.times_plus(b, c)

    if rounding.format == FP32 and _float32_suffices(rounding, *operands):
        return round_to(in_float32(), rounding)
    return _guarded(in_float32, exactly, operands, rounding, name)


def _guarded(
    in_float32: Callable[[], Value],
    exactly: Callable[..., Value],
    operands: tuple[Value, ...],
    rounding: Rounding,
    name: str,
) -> Value:
    """Rounds the float32 result, unless that lies on a boundary where its own rounding could matter."""
    spare_bits = 22 - rounding.format.mantissa_bits
    if spare_bits < 8 or rounding.mode == "stochastic" or any(each.element != F32 for each in operands):
        return exactly(*operands)
    emitter, nearly = operands[0].emitter, in_float32()
    rounded = round_to(nearly, rounding)
    doubtful = (nearly.bits << (32 - spare_bits)).equals(0)
    if rounding.flushes_below:
        doubtful |= (abs(nearly) <= rounding.format.smallest_normal) & (abs(nearly) >= rounding.flushes_below)
    elif rounding.mode.startswith("nearest"):  # then only ties are boundaries
        doubtful &= ~rounded.equals(nearly)

    def slowly() -> list[Value]:
        return [emitter.outlined((name, rounding), exactly, operands)]

    def is_inexact() -> Value:
        """One of these differences is exact, so together they show any rounding (Dekker, 1971)."""
        *factors, addend = operands
        term = reduce(mul, factors)
        inexact = (nearly - addend).differs(term) | (nearly - term).differs(addend)
        if is_sum or product_is_exact(*factors):
            return inexact
        return inexact | (abs(term) <= FP32.smallest_normal)

    def unless_exact() -> list[Value]:
        return emitter.branch((doubtful & is_inexact()).any(), slowly, lambda: [rounded], rare=True)

    is_sum, careful = len(operands) == 2, slowly
    # Rounding down gives an exact zero another sign than float32 does.
    if rounding.mode != "down" and is_sum:
        doubtful &= is_inexact()  # at once, since ties are too common to branch on
    elif rounding.mode != "down" and _are_short(*operands[:2]):
        careful = unless_exact
    (result,) = emitter.branch(doubtful.any(), careful, lambda: [rounded], rare=True)
    return result.known(rounded.format)


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded sum and its exact error, which is NaN unless the sum is finite (Knuth)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def to_odd(total: Value, error: Value) -> Value:
    """A rounded sum, as if it had been truncated and its last bit set where anything was lost."""
    overshot = (error.bits ^ total.bits) >> (bit_size(total.element) - 1)
    return error.differs(0).select(((total.bits - overshot) | 1).as_float(), total)


def _truncated(total: Value, error: Value) -> Value:
    overshot = (error.bits ^ total.bits) >> (bit_size(total.element) - 1)
    return error.differs(0).select((total.bits - overshot).as_float(), total)


def _round_pair(total: Value, error: Value, rounding: Rounding) -> Value:
    """Rounds a finite float32 sum and its error. A sum that is subnormal has none."""
    mode, inward = rounding.mode, _truncated(total, error)
    rest, outward = abs(total - inward + error), (inward.bits + 1).as_float()
    if rounding.format != FP32:
        return (
            round_to(inward, rounding, rest)
            if mode == "stochastic"
            else round_to(to_odd(total, error), rounding)
        )
    choices: dict[str, Callable[[], Value]] = {
        "nearest_even": lambda: total,
        "nearest_away": lambda: (rest * 2).equals(abs(outward - inward)).select(outward, total),
        "toward_zero": lambda: inward,
        "odd": lambda: to_odd(total, error),
        "up": lambda: (error.differs(0) & (total > 0)).select(outward, inward),
        "down": lambda: (error.differs(0) & (total < 0)).select(outward, inward),
        "stochastic": lambda: (uniform(total) < rest / abs(outward - inward)).select(outward, inward),
    }
    return round_to(choices[mode](), replace(rounding, tininess="rounded"))


def _signed(total: Value, a: Value, b: Value, mode: str) -> Value:
    """x - x is -0 when rounding down, and in no other mode."""
    if mode != "down":
        return total
    return total.equals(0).select(((a.bits | b.bits) & total.like(-0.0).bits).as_float(), total)


def _round_sum(a: Value, b: Value, rounding: Rounding) -> Value:
    """Adds in float64, rounding to odd, which leaves the second rounding all that it needs."""
    return round_to(_signed(to_odd(*two_sum(a, b)), a, b, rounding.mode), rounding)
