"""The knobs, and the arithmetic that they give one operator. docs/arithmetic.md defines each."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from fakelowp.errors import Error, unknown
from fakelowp.files import plain_key
from fakelowp.profiles.formats import FP16, FP32, FP64, Format, parse_format
from fakelowp.profiles.tables import Table

MODES = ("nearest_even", "nearest_away", "toward_zero", "up", "down", "stochastic")
# Flushing follows rounding. `flush` keeps the sign; Caffe2's 16-bit kernels need the last two.
SUBNORMALS = ("keep", "flush", "flush_unsigned", "flush_unsigned_and_nan")
OVERFLOWS = ("inf", "saturate")


@dataclass(frozen=True)
class Rounding:
    """One way to round. NNPI's multiply-add alone uses a third `overflow`, "unbounded"."""

    format: Format
    mode: str = "nearest_even"
    subnormals: str = "keep"
    overflow: str = "inf"

    def overflowing(self, overflow: str) -> "Rounding":
        return Rounding(self.format, self.mode, self.subnormals, overflow)


@dataclass(frozen=True)
class Knob:
    """A setting. `values` lists its words, or is a range of whole numbers, `bool` or `Format`."""

    name: str
    values: Any
    meaning: str

    def parse(self, given: object) -> Any:
        text = str(given).strip().lower()
        if self.values is Format:
            return None if (self.name, text) == ("accumulator", "format") else parse_format(text)
        if self.values is bool:
            if text not in ("true", "false", "1", "0"):
                raise Error(f"{self.name} must be true or false, not {given!r}")
            return text in ("true", "1")
        if isinstance(self.values, range):
            digits = text.removeprefix("-")
            if not (digits.isdecimal() and len(digits) < 20 and int(text) in self.values):
                limits = f"{self.values.start} to {self.values.stop - 1}"
                raise Error(f"{self.name} must be a whole number from {limits}, not {given!r}")
            return int(text)
        word = text.replace("-", "_").replace(" ", "_")
        if word not in self.values:
            raise unknown(f"value of {self.name}", str(given), self.values)
        return word


def _knob(default: Any, values: Any, meaning: str) -> Any:
    return field(default=default, metadata={"values": values, "meaning": meaning})


def _recipe(meaning: str, *names: str) -> Any:
    return _knob(names[0], names, meaning)


@dataclass(frozen=True)
class Arithmetic:
    """Every knob's value for one operator. A knob for one site that is None follows the general one."""

    format: Format = _knob(FP16, Format, "The format of inputs and results")
    rounding: str = _knob("nearest_even", MODES, "The rounding mode")
    subnormals: str = _knob("keep", SUBNORMALS, "What becomes of a subnormal after rounding")
    overflow: str = _knob("inf", OVERFLOWS, "What becomes of a value beyond the largest")
    seed: int = _knob(0, range(2**63), "The seed of stochastic rounding")
    cast: str = _recipe("Whether all floats take `format`, or keep their types", "auto", "all", "declared")
    steps: str = _knob("wide", ("wide", "narrow"), "Whether steps in an operator round to fp32 or `format`")

    input_rounding: str | None = _knob(None, MODES, "`rounding` for an operator's inputs")
    input_subnormals: str | None = _knob(None, SUBNORMALS, "`subnormals` for inputs")
    input_overflow: str | None = _knob(None, OVERFLOWS, "`overflow` for inputs")
    constant_overflow: str | None = _knob(None, OVERFLOWS, "`input_overflow` for constants")
    extreme_constants: str = _recipe("Whether a constant ±FLT_MAX becomes ±largest", "round", "clamp")
    broadcast_overflow: str | None = _knob(None, OVERFLOWS, "`input_overflow` for a broadcast operand")

    fma: bool = _knob(True, bool, "False rounds each product to `format` before it is added")
    product_rounding: str | None = _knob(None, MODES, "`rounding` for products")
    product_subnormals: str | None = _knob(None, SUBNORMALS, "`subnormals` for products")
    product_overflow: str | None = _knob(None, OVERFLOWS, "`overflow` for products")

    accumulator: Format | None = _knob(
        None, Format, "The format of partial sums; unset or `format` follows `format`"
    )
    accumulator_rounding: str | None = _knob(None, MODES, "`rounding` for partial sums")
    accumulator_subnormals: str | None = _knob(None, SUBNORMALS, "`subnormals` for partial sums")
    accumulator_overflow: str | None = _knob(None, OVERFLOWS, "`overflow` for partial sums")

    block: int = _knob(0, range(2**31), "Terms summed apart before they join the total; 0 for none")
    block_subnormals: str | None = _knob(None, SUBNORMALS, "`subnormals` where a block joins the total")
    split: int = _knob(1, range(1, 4097), "Cuts a sum into this many equal blocks, if `block` is 0")
    lanes: int = _knob(1, range(1, 1025), "Interleaved partial sums within a block")
    lane_fold: str = _recipe("How lanes are added up", "neighbours", "halves", "sequential")
    order: str = _recipe("How a block is summed; pairwise ignores `lanes`", "sequential", "pairwise")
    bias: str = _recipe("When a bias joins the sum", "last", "first", "after_rounding")

    alignment_bits: int = _knob(0, range(41), "A tensor core's F; 0 for no tensor core")
    min_exponent: int = _knob(-1000, range(-1000, 1), "A tensor core's Emin")
    kept_bits: int = _knob(23, range(1, 24), "The most mantissa bits of a tensor core's block result")

    conv_order: str = _recipe("Which index of a Conv's sum moves fastest", "channels_first", "channels_last")
    padding: str = _recipe("Whether a Conv multiplies its padding or skips it", "zeros", "skip")
    sum: str = _recipe("The recipe of Sum and Mean", "stepwise", "nnpi", "glow")
    batch_norm: str = _recipe(
        "The recipe of BatchNormalization", "stepwise", "textbook", "fused", "lowered", "wide_variance"
    )
    layer_norm: str = _recipe("The recipe of LayerNormalization", "stepwise", "stashed", "nnpi", "glow")
    softmax: str = _recipe("The recipe of Softmax", "stepwise", "glow")
    swish: str = _recipe("The recipe of Swish", "stepwise", "glow")
    logit: str = _recipe("The recipe of Logit", "stepwise", "nnpi", "glow")
    functions: str = _recipe("The recipe of Gelu, Softplus, Sign and Sqrt", "stepwise", "glow")
    maximum: str = _recipe("How MaxPool, ReduceMax and ReduceMin treat NaN and equal values", "ieee", "glow")
    int8: str = _recipe("The recipe of the int8 operators", "caffe2", "nnpi", "glow", "glow_wide_bias")
    sparse_lengths: str = _recipe(
        "The recipe of the SparseLengths operators",
        "stepwise",
        "nnpi",
        "nnpi_fp32",
        "acc32",
        "acc16",
        "acc16_inverse_scale",
        "embedding_only",
        "glow",
        "glow_wide_scale",
    )

    table: Table | None = None  # the operator's measured results, which replace its formula

    def _site(self, format: Format, *own: str | None) -> Rounding:
        mode, subnormals, overflow = own
        return Rounding(
            format, mode or self.rounding, subnormals or self.subnormals, overflow or self.overflow
        )

    @cached_property
    def for_results(self) -> Rounding:
        return Rounding(self.format, self.rounding, self.subnormals, self.overflow)

    @cached_property
    def for_wide_steps(self) -> Rounding:
        return Rounding(FP64 if self.format == FP64 else FP32)

    @cached_property
    def for_steps(self) -> Rounding:
        return self.for_results if self.steps == "narrow" else self.for_wide_steps

    def for_input(self, constant: bool = False, broadcast: bool = False) -> Rounding:
        overflow = (constant and self.constant_overflow) or (broadcast and self.broadcast_overflow)
        return self._site(
            self.format, self.input_rounding, self.input_subnormals, overflow or self.input_overflow
        )

    @cached_property
    def for_products(self) -> Rounding | None:
        """None when products are exact."""
        if self.fma or self.alignment_bits:
            return None
        return self._site(self.format, self.product_rounding, self.product_subnormals, self.product_overflow)

    @cached_property
    def for_sums(self) -> Rounding:
        """The general knobs reach a narrow accumulator only; a wide one is IEEE unless told otherwise."""
        format = self.accumulator or self.format
        own = (self.accumulator_rounding, self.accumulator_subnormals, self.accumulator_overflow)
        if format.is_narrow:
            return self._site(format, *own)
        return Rounding(format, own[0] or "nearest_even", own[1] or "keep", own[2] or "inf")

    @cached_property
    def in_body(self) -> "Arithmetic":
        """That of the nodes in an operator's body, whose results are its steps."""
        if self.steps == "narrow":
            return replace(self, table=None)
        sums, totals = self.for_sums, self.for_block_totals
        return Arithmetic(
            **{
                name: getattr(self, name)
                for name in ("seed", "block", "split", "lanes", "lane_fold", "order")
            },
            format=self.for_steps.format,
            accumulator=sums.format,
            accumulator_rounding=sums.mode,
            accumulator_subnormals=sums.subnormals,
            accumulator_overflow=sums.overflow,
            block_subnormals=totals.subnormals,
        )

    @cached_property
    def for_block_totals(self) -> Rounding:
        sums = self.for_sums
        return Rounding(sums.format, sums.mode, self.block_subnormals or sums.subnormals, sums.overflow)


KNOBS = {
    each.name: Knob(each.name, each.metadata["values"], each.metadata["meaning"])
    for each in fields(Arithmetic)
    if each.metadata
}


def parse_knobs(given: dict[str, Any], where: str) -> dict[str, Any]:
    """Checks and converts settings read from a file or a backend string."""
    knobs = {}
    for key, value in given.items():
        name = plain_key(key)
        if name not in KNOBS:
            raise unknown("knob", key, KNOBS, where)
        if name in knobs:
            raise Error(f"{name} is set twice in {where}")
        try:
            knobs[name] = KNOBS[name].parse(value)
        except Error as error:
            raise Error(f"{where}: {error}") from None
    return knobs
