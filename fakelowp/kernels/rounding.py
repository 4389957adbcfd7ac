"""Emits the rounding of float32 or float64 vectors to any format."""

import itertools
import math

from fakelowp.kernels.emitter import F16, F32, F64, I16, I32, Value
from fakelowp.profiles import Rounding
from fakelowp.profiles.formats import BF16, FP16, FP32, FP64, Format

_GOLDEN = -0x61C8864680B583EB  # this and the next two are SplitMix64's, as signed numbers
_MIXERS = ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15))
_SHORT_MIXER, _SHORT_STEP = -0x7A14_3595, 0x2C92_77B5


def carrier(x: Value) -> Format:
    return FP64 if x.element == F64 else FP32


def round_to(x: Value, rounding: Rounding, rest: Value | None = None) -> Value:
    """The result is float32, unless the format is fp64.

    Besides a profile's words, `overflow` may be "unbounded" or "always_inf" (even when truncating).
    `rest` is what the magnitude of x lacks, for stochastic rounding.
    """
    format = rounding.format
    if format == FP64:
        return x.widened()
    if rounding.flushes_below:
        x = (abs(x) < rounding.flushes_below).select((x.bits ^ abs(x).bits).as_float(), x)
    ieee_overflow = rounding.overflow in ("inf", "saturate")
    nearest = rounding.mode == "nearest_even" and ieee_overflow
    if format == FP32 and (nearest or x.element == F32):
        result = _clamped(x, rounding).cast("fptrunc", F32) if x.element == F64 else _clamped(x, rounding)
    elif x.element == F32 and format == FP16 and nearest and x.emitter.target.converts_half:
        result = _clamped(x, rounding).cast("fptrunc", F16).cast("fpext", F32)
    elif x.element == F32 and (format.exponent_bits, format.specials) == (8, "ieee") and nearest:
        result = _drop_low_bits(_clamped(x, rounding), format)
    elif _rounds_away_on_bits(x, rounding):
        dropped = carrier(x).mantissa_bits - format.mantissa_bits
        result = x.is_nan().select(x, ((x.bits + 2 ** (dropped - 1)) & -(2**dropped)).as_float())
        result = result.cast("fptrunc", F32)
    else:
        fits_float32 = format.exponent_bits < 8 and format.mantissa_bits < 23
        stays = fits_float32 and (rounding.mode != "stochastic" or x.emitter.quick_draws)
        result = _round_generally(x if stays else x.widened(), rounding, rest)
        result = result.cast("fptrunc", F32) if result.element == F64 else result
    return flushed(result, rounding).known(None if rounding.overflow == "unbounded" else format)


def _rounds_away_on_bits(x: Value, rounding: Rounding) -> bool:
    """With float32's exponents and no subnormals left, the conversion has only the infinity to make."""
    has_range = (rounding.format.exponent_bits, rounding.format.specials) == (8, "ieee")
    is_plain = rounding.mode == "nearest_away" and rounding.overflow in ("inf", "always_inf")
    return x.element == F64 and has_range and is_plain and rounding.flushes_below > 0


def round_finite(x: Value, format: Format) -> Value:
    """To nearest even with no overflow, staying in float64. Zero becomes +0, and an infinity NaN."""
    # A power of two lies wholly in the upper word, and every CPU has a quick maximum of words.
    words = binade(x).regrouped(I32).at_least(x.like(format.smallest_normal).regrouped(I32))
    power, shift = words.regrouped(F64), 1.5 * 2.0 ** (FP64.mantissa_bits - format.mantissa_bits)
    return power.times_plus(-shift, power.times_plus(shift, x))


def round_mantissa(x: Value, format: Format) -> Value:
    """As `round_finite`, for an x that is exact if it is subnormal. It is Veltkamp's splitting."""
    shift = 2.0 ** (FP64.mantissa_bits - format.mantissa_bits)
    return x.times_plus(shift, x.times_plus(-shift, x))


def binade(x: Value) -> Value:
    """The largest power of two that is at most |x|: 0 for the carrier's subnormals, inf for NaN."""
    return (x.bits & x.like(math.inf).bits).as_float()


def reciprocal_of_power(power: Value) -> Value:
    return (power.like(1).bits * 2 - power.bits).as_float()


def half_away(x: Value) -> Value:
    """The nearest whole number, with halves away from zero."""
    just_under_half = x.like(0.5 - 2.0 ** -(carrier(x).mantissa_bits + 2))
    return (x + just_under_half.intrinsic("copysign", x)).intrinsic("trunc")


def _clamped(x: Value, rounding: Rounding) -> Value:
    largest = rounding.format.largest
    return x.at_most(largest).at_least(-largest) if rounding.overflow == "saturate" else x


def _drop_low_bits(x: Value, format: Format) -> Value:
    """A format with float32's exponents is rounded on the bits; the carry makes the infinity."""
    dropped = 23 - format.mantissa_bits
    bits = x.bits + ((x.bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)
    return x.is_nan().select(x.like(math.nan), (bits & -(2**dropped)).as_float())


def _round_generally(x: Value, rounding: Rounding, rest: Value | None) -> Value:
    format, mode, wide = rounding.format, rounding.mode, carrier(x)
    magnitude = abs(x)
    # The upper limit lies far beyond overflow, and keeps the scalings below finite.
    limit = 2.0 ** (wide.max_exponent - wide.mantissa_bits)
    power = binade(x).bits.at_least(x.like(format.smallest_normal).bits).at_most(x.like(limit).bits)
    if mode == "nearest_even":
        # Adding a number whose last bit is worth one quantum makes the CPU round for us.
        shifter = (power + ((wide.mantissa_bits - format.mantissa_bits) << wide.mantissa_bits)).as_float()
        rounded = (magnitude + shifter) - shifter
    else:
        quantum = (power - (format.mantissa_bits << wide.mantissa_bits)).as_float()
        scale = reciprocal_of_power(quantum)
        if mode in ("up", "down"):
            whole = abs((x * scale).intrinsic("ceil" if mode == "up" else "floor"))
        else:
            steps = magnitude * scale
            whole = half_away(steps) if mode == "nearest_away" else steps.intrinsic("trunc")
        if mode == "stochastic":
            fraction = rest.times_plus(scale, steps - whole) if rest else steps - whole
            whole += (uniform(x) < fraction).select(x.like(1), 0)
        elif mode == "odd":
            whole = (steps > whole).select((whole * 0.5).intrinsic("trunc") * 2 + 1, whole)
        rounded = whole * quantum
    result = _bounded(rounded, x, rounding).intrinsic("copysign", x)
    return result + 0.0 if format.specials == "fnuz" else result


def hashed(positions: Value) -> Value:
    return (_mixed(positions * _GOLDEN) >> 32).cast("trunc", I32)


def draw_quickly(key: Value, hashes: Value) -> None:
    """A matrix product draws for every term, so it hashes each column once, and stirs just 32 bits."""
    emitter, state = key.emitter, hashes + (_mixed(key) >> 32).cast("trunc", I32)
    state = (state ^ (state >> 15)) * _SHORT_MIXER
    states = (state * pow(_SHORT_STEP, count, 2**31) for count in itertools.count())
    emitter.quick_draws = (((each >> 9) | 0x3F80_0000).as_float() - (1 - 2.0**-24) for each in states)


def uniform(x: Value) -> Value:
    """52 or 23 random bits in (0, 1), fixed by the key and the lane's position alone."""
    emitter = x.emitter
    if emitter.quick_draws:
        return next(emitter.quick_draws).widened() if x.element == F64 else next(emitter.quick_draws)
    emitter.random_key = _mixed(emitter.random_key + _GOLDEN)
    state = _mixed(emitter.random_position * _GOLDEN + emitter.random_key)
    return (((state >> 12) | x.like(1).bits).as_float() - 1) + 2.0**-53


def _mixed(state: Value) -> Value:
    for shift, multiplier in _MIXERS:
        state = (state ^ (state >> shift)) * multiplier
    return state ^ (state >> 31)


def _bounded(rounded: Value, x: Value, rounding: Rounding) -> Value:
    format, largest = rounding.format, rounding.format.largest
    if rounding.overflow == "unbounded":
        return rounded
    if rounding.overflow == "saturate" or format.specials == "finite":
        return rounded.at_most(largest)
    beyond = rounded.like(math.inf if format.specials == "ieee" else math.nan)
    if rounding.overflow == "inf" and rounding.mode in ("toward_zero", "up", "down"):

        def stopped() -> list[Value]:
            inward = abs(x) < math.inf
            if rounding.mode != "toward_zero":
                inward &= x < 0 if rounding.mode == "up" else x > 0
            return [(rounded > largest).select(inward.select(largest, beyond), rounded)]

        return x.emitter.branch((rounded > largest).any(), stopped, lambda: [rounded], rare=True)[0]
    return (rounded > largest).select(beyond, rounded)


def flushed(x: Value, rounding: Rounding, scale: float = 1) -> Value:
    normal = rounding.format.smallest_normal * scale
    if rounding.subnormals == "keep":
        return x
    if rounding.subnormals == "flush_unsigned_and_nan":
        return (abs(x) >= normal).select(x, 0)
    if rounding.subnormals == "flush" and rounding.format.specials != "fnuz":
        return (x.bits ^ (abs(x) < normal).select(abs(x), 0).bits).as_float()
    return (abs(x) < normal).select(0, x)


def decode_half(codes: Value) -> Value:
    """float32 from fp16 bit patterns."""
    if codes.emitter.target.converts_half:
        return codes.as_float().cast("fpext", F32).known(FP16)
    bits = codes.cast("zext", I32)
    shifted = (bits & 0x7FFF) << 13
    magnitude = ((bits & 0x7C00).equals(0x7C00)).select(
        (shifted | 0x7F800000).as_float(), shifted.as_float() * 2.0**112
    )
    return (magnitude.bits | ((bits & 0x8000) << 16)).as_float().known(FP16)


def encode_16_bits(x: Value, format: Format) -> Value:
    """The bit patterns, as 32-bit integers, of float32 values that are already fp16 or bf16."""
    if format == BF16:
        return x.bits >> 16
    if x.emitter.target.converts_half:
        return x.cast("fptrunc", F16).cast("bitcast", I16).cast("zext", I32)
    finite = (abs(x) * 2.0**-112).bits >> 13
    magnitude = x.is_nan().select(0x7E00, finite.at_most(0x7C00))
    return magnitude | ((x.bits >> 16) & 0x8000)
