"""The knobs, and the arithmetic that they give one operator. docs/arithmetic.md defines each."""

from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from fakelowp.errors import Error, unknown
from fakelowp.files import plain_key
from fakelowp.profiles.formats import FP16, FP32, FP64, Format, Scaling, parse_format, parse_operand_format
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
    tininess: str = "rounded"

    def overflowing(self, overflow: str) -> "Rounding":
        return Rounding(self.format, self.mode, self.subnormals, overflow, self.tininess)

    @property
    def flushes_below(self) -> float:
        """The magnitude under which a value is flushed even before it is rounded."""
        if self.subnormals == "keep" or self.tininess == "rounded":
            return 0
        quarter_step = 2.0 ** -(self.format.mantissa_bits + 2) * (self.tininess == "normalised")
        return self.format.smallest_normal * (1 - quarter_step)


@dataclass(frozen=True)
class Knob:
    """A setting. `values` lists its words, or is a range of whole numbers, or a type."""

    name: str
    values: Any
    meaning: str

    def parse(self, given: object) -> Any:
        text = str(given).strip().lower()
        if self.values is Format:
            return None if (self.name, text) == ("accumulator", "format") else parse_format(text)
        if self.values is Scaling:
            return None if text in ("format", "none") else parse_operand_format(text)
        if self.values is str:
            return "|".join(map(str, given)) if isinstance(given, list) else str(given).strip()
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
    accumulator_rounding: str | None = _knob(None, (*MODES, "odd"), "`rounding` for partial sums")
    accumulator_subnormals: str | None = _knob(None, SUBNORMALS, "`subnormals` for partial sums")
    accumulator_overflow: str | None = _knob(None, OVERFLOWS, "`overflow` for partial sums")
    tininess: str = _recipe(
        "In which form a partial sum is found subnormal", "rounded", "exact", "normalised"
    )

    block: int = _knob(0, range(2**31), "Terms summed apart before they join the total; 0 for none")
    block_subnormals: str | None = _knob(None, SUBNORMALS, "`subnormals` where a block joins the total")
    split: int = _knob(1, range(1, 4097), "Cuts a sum into this many equal blocks, if `block` is 0")
    lanes: int = _knob(1, range(1, 1025), "Interleaved partial sums within a block")
    lane_fold: str = _recipe("How lanes are added up", "neighbours", "halves", "sequential")
    order: str = _recipe("How a block is summed; pairwise ignores `lanes`", "sequential", "pairwise")
    bias: str = _recipe("When a bias joins the sum", "last", "first", "after_rounding")

    alignment_bits: int = _knob(0, range(41), "The bits kept below a block's exponent; 0 for no aligning")
    min_exponent: int = _knob(-1000, range(-1000, 1), "The least exponent to which a block is aligned")
    kept_bits: int = _knob(23, range(1, 24), "The most mantissa bits of a tensor core's block result")
    block_sum: str = _recipe("How a unit that does not align adds a block", "chain", "exact", "tree")
    core_products: str = _recipe("How a tensor core forms its products", "exact", "bounded", "phased")
    fidelity: int = _knob(4, range(1, 5), "How many phases of phased products are run")
    alignment: str = _recipe(
        "How a tensor core shortens a product", "toward_zero", "nearest_away", "complement"
    )
    groups: str = _recipe(
        "Which products of a block are aligned together", "one", "halves", "even_odd", "sixteens"
    )
    join: str = _recipe(
        "How a unit's block joins the total",
        *("fused", "added", "floored", "floored_near", "rounded", "rounded_wrapping"),
    )
    join_bits: int = _knob(0, range(41), "`alignment_bits` for the total; 0 for the same")

    activations: Format | Scaling | None = _knob(None, Scaling, "The format of a product's left operand")
    weights: Format | Scaling | None = _knob(None, Scaling, "The format of a product's right operand")
    exempt: str = _knob("", str, "The nodes, weights or modules that those two leave alone")
    scaled_products: str = _recipe("Which products of a model take a scaled format", "weighted", "all")
    scale_rounding: str = _recipe("How an MX scale is rounded", "floor", "ceil", "even", "rceil")
    scale_order: str = _recipe("Whether two scales multiply a sum at once", "together", "in_turn")
    scale_fma: bool = _knob(True, bool, "False rounds a scaled sum before it joins the total")
    promotion: int | None = _knob(
        None, range(2**31), "Terms in a chain; 128 for scaled codes if unset, else all"
    )
    split_k: int = _knob(1, range(1, 4097), "The parts among which a library shares a product's terms")
    split_scheme: str = _recipe("How it shares them out and joins them", "serial", "pairwise", "contiguous")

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
    # The unit takes `activations` and `weights` as they are. If not, they are widened to `format` for it.
    native: bool = False
    unquantised: "Arithmetic | None" = None  # that of a product which those two knobs leave alone

    @property
    def has_core(self) -> bool:
        return bool(self.alignment_bits or (self.block and self.block_sum != "chain"))

    @property
    def operand_formats(self) -> tuple[Format | Scaling, Format | Scaling]:
        return self.activations or self.format, self.weights or self.format

    @property
    def scalings(self) -> list[Scaling]:
        return [each for each in (self.activations, self.weights) if isinstance(each, Scaling)]

    @property
    def is_library_call(self) -> bool:
        """Whether a product is more than one run of the unit over its terms."""
        return bool((self.native and self.scalings) or self.promotion or self.split_k > 1)

    @property
    def skips_padding(self) -> bool:
        return self.padding == "skip" and not (self.has_core or self.unquantised or self.is_library_call)

    @property
    def block_scaling(self) -> Scaling | None:
        """The format whose scales the unit's instruction applies itself."""
        return next((each for each in self.scalings if self.native and each.recipe in ("mx", "nvfp4")), None)

    @cached_property
    def factor_formats(self) -> tuple[Format, Format]:
        """Those of the numbers that are really multiplied."""
        left, right = (each.element if isinstance(each, Scaling) else each for each in self.operand_formats)
        return (left, right) if self.native else (self.format, self.format)

    def leaves_alone(self, *names: str) -> bool:
        """Whether `exempt` matches any of these names, or a module that one lies in."""
        patterns = [each + rest for each in self.exempt.split("|") if each for rest in ("", "[./]*")]
        return any(fnmatchcase(name, each) for name in names for each in patterns)

    def for_factor(self, side: int) -> Rounding:
        """How a unit reads its left or right factor."""
        return replace(self.for_input(), format=self.factor_formats[side])

    def for_operand(self, side: int) -> Rounding:
        """How `activations` or `weights` rounds an operand, or the codes of a scaled one."""
        format = self.operand_formats[side]
        if isinstance(format, Scaling):
            return Rounding(format.element, self.rounding, overflow="saturate")
        return replace(self.for_input(), format=format)

    @cached_property
    def for_start(self) -> Rounding:
        """A unit that reads zeros without their sign reads its first total so too."""
        unsigned = self.has_core and self.input_subnormals == "flush_unsigned"
        return replace(self.for_sums, subnormals="flush_unsigned") if unsigned else self.for_sums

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
        if self.fma or self.has_core:
            return None
        return self._site(self.format, self.product_rounding, self.product_subnormals, self.product_overflow)

    @cached_property
    def for_sums(self) -> Rounding:
        """The general knobs reach a narrow accumulator only; a wide one is IEEE unless told otherwise."""
        format = self.accumulator or self.format
        own = (self.accumulator_rounding, self.accumulator_subnormals, self.accumulator_overflow)
        if format.is_narrow:
            sums = self._site(format, *own)
        else:
            sums = Rounding(format, own[0] or "nearest_even", own[1] or "keep", own[2] or "inf")
        return sums if sums.subnormals == "keep" else replace(sums, tininess=self.tininess)

    @cached_property
    def in_body(self) -> "Arithmetic":
        """That of the nodes in an operator's body, whose results are its steps."""
        if self.steps == "narrow":
            return replace(self, table=None)
        sums, totals = self.for_sums, self.for_block_totals
        return Arithmetic(
            **{
                name: getattr(self, name)
                for name in ("seed", "block", "split", "lanes", "lane_fold", "order", "tininess")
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
        return replace(sums, subnormals=self.block_subnormals or sums.subnormals)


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
