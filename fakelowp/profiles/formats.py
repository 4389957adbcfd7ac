"""Floating-point formats."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import ml_dtypes
import numpy as np

from fakelowp.errors import Error, unknown

Specials = Literal["ieee", "fn", "fnuz", "finite"]


@dataclass(frozen=True)
class Format:
    """A sign, an exponent and a mantissa, with subnormals.

    `specials` says what the top codes mean. ieee: infinities and NaNs. fn: one NaN, no infinity.
    fnuz: no infinity, and the code of -0 is the NaN. finite: every code is a number.
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    specials: Specials = "ieee"

    @cached_property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal number."""
        # With one exponent bit, as in MXINT8, the numbers are 0.f and 1.f.
        return min(2 - 2 ** (self.exponent_bits - 1), 0) - (self.specials == "fnuz")

    @cached_property
    def max_exponent(self) -> int:
        return self.min_exponent + 2**self.exponent_bits - 2 - (self.specials == "ieee")

    @cached_property
    def largest(self) -> float:
        steps_below_two = 2 if self.specials == "fn" else 1
        return (2 - steps_below_two * 2.0**-self.mantissa_bits) * 2.0**self.max_exponent

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def smallest(self) -> float:
        return 2.0 ** (self.min_exponent - self.mantissa_bits)

    @property
    def is_narrow(self) -> bool:
        return self.name not in ("fp32", "fp64")

    @property
    def dtype(self) -> np.dtype | None:
        """The NumPy type with exactly these values, if there is one."""
        return _DTYPES.get(self.name)

    def holds(self, other: "Format") -> bool:
        """Whether every finite value of `other` is a value of this format."""
        return (
            self.mantissa_bits >= other.mantissa_bits
            and self.largest >= other.largest
            and self.smallest <= other.smallest
        )

    def __str__(self) -> str:
        return self.name


FP64 = Format("fp64", 11, 52)
FP32 = Format("fp32", 8, 23)
BF16 = Format("bf16", 8, 7)
FP16 = Format("fp16", 5, 10)

FORMATS = {
    each.name: each
    for each in (
        FP64,
        FP32,
        Format("tf32", 8, 10),
        BF16,
        FP16,
        Format("e4m3", 4, 3, "fn"),
        Format("e5m2", 5, 2),
        Format("e4m3fnuz", 4, 3, "fnuz"),
        Format("e5m2fnuz", 5, 2, "fnuz"),
        Format("e3m2", 3, 2, "finite"),
        Format("e2m3", 2, 3, "finite"),
        Format("e2m1", 2, 1, "finite"),
    )
}

MX_FORMATS = {
    "mxfp8_e4m3": FORMATS["e4m3"],
    "mxfp8_e5m2": FORMATS["e5m2"],
    "mxfp6_e3m2": FORMATS["e3m2"],
    "mxfp6_e2m3": FORMATS["e2m3"],
    "mxfp4_e2m1": FORMATS["e2m1"],
    "mxint8": Format("int8", 1, 6, "finite"),  # one exponent bit makes it fixed point, ±127 steps
}


@dataclass(frozen=True)
class Scaling:
    """A scaled format: each group of `rows` by `size` values in the last two axes shares a scale.

    0 stands for a whole axis, and 0 rows for the whole tensor. docs/devices.md gives the recipes.
    """

    name: str
    recipe: Literal["mx", "nvfp4", "float", "int", "uint"]
    element: Format  # of the codes; for integers, one that holds them
    size: int
    rows: int = 1
    bits: int = 0  # of an integer

    def __str__(self) -> str:
        return self.name


_DTYPES: dict[str, np.dtype] = {
    "fp64": np.dtype(np.float64),
    "fp32": np.dtype(np.float32),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp16": np.dtype(np.float16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "e4m3fnuz": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "e5m2fnuz": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "e3m2": np.dtype(ml_dtypes.float6_e3m2fn),
    "e2m3": np.dtype(ml_dtypes.float6_e2m3fn),
    "e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
}
_BY_DTYPE = {dtype: FORMATS[name] for name, dtype in _DTYPES.items()}

ALIASES = {
    **{dtype.name: name for name, dtype in _DTYPES.items()},
    **{f"{family}_{name}": name for family, name in (("fp8", "e4m3"), ("fp8", "e5m2"), ("fp4", "e2m1"))},
    **{f"fp6_{name}": name for name in ("e3m2", "e2m3")},
    "half": "fp16",
    "f16": "fp16",
    "float": "fp32",
    "single": "fp32",
    "f32": "fp32",
    "double": "fp64",
    "fp4": "e2m1",
    "mxfp8": "mxfp8_e4m3",
    "mxfp4": "mxfp4_e2m1",
}


def canonical_name(text: str) -> str:
    name = text.strip().lower()
    return ALIASES.get(name, name)


def format_of(dtype: np.dtype | None) -> Format | None:
    """The format of a floating-point NumPy type; None for any other type, and for an unknown one."""
    return None if dtype is None else _BY_DTYPE.get(dtype)


@cache
def parse_format(text: str) -> Format:
    """A named format, or `eXmY` with an optional `ieee` (the default), `fn`, `fnuz` or `finite`."""
    name = canonical_name(text)
    if name in FORMATS:
        return FORMATS[name]
    if is_scaled(name):
        raise Error(f"{name} is a scaled format, which only the knobs `activations` and `weights` take")
    match = re.fullmatch(r"e(\d{1,3})m(\d{1,3})(ieee|fn|fnuz|finite)?", name)
    if not match:
        raise unknown("format", text, [*FORMATS, *MX_FORMATS, "nvfp4"])
    layout = int(match[1]), int(match[2]), match[3] or "ieee"
    for known in FORMATS.values():
        if (known.exponent_bits, known.mantissa_bits, known.specials) == layout:
            return known
    custom = Format(name, *layout)  # type: ignore[arg-type]
    if not (2 <= custom.exponent_bits <= 8 and 1 <= custom.mantissa_bits <= 23 and FP32.holds(custom)):
        raise Error(f"format {text!r} must fit in fp32, with 2 to 8 exponent and 1 to 23 mantissa bits")
    return custom


def is_scaled(text: str) -> bool:
    return "@" in text or canonical_name(text) in (*MX_FORMATS, "nvfp4")


@cache
def parse_operand_format(text: str) -> Format | Scaling:
    """A plain format, an MX name, `nvfp4`, or ELEMENT@GROUP."""
    name = canonical_name(text)
    if name in MX_FORMATS:
        return Scaling(name, "mx", MX_FORMATS[name], 32)
    if name == "nvfp4":
        return Scaling(name, "nvfp4", FORMATS["e2m1"], 16)
    element, scaled, group = (canonical_name(part) for part in name.partition("@"))
    integer = re.fullmatch(r"(u?int)([2-8])", element)
    if not scaled:
        if integer:
            raise Error(f"{name} needs a group that shares a scale, as in {name}@row")
        return parse_format(text)
    sizes = re.fullmatch(r"(?:([1-9]\d{0,8})x)?([1-9]\d{0,8})", group)
    if not sizes and group not in ("tensor", "row"):
        raise Error(f"the group in {text!r} must be tensor, row, a size such as 128, or two such as 128x128")
    size, rows = (int(sizes[2]), int(sizes[1] or 1)) if sizes else (0, int(group == "row"))
    if integer:
        return Scaling(
            f"{element}@{group}", "int" if integer[1] == "int" else "uint", BF16, size, rows, int(integer[2])
        )
    format = None if is_scaled(element) or "int" in element else parse_format(element)
    if not format or format.exponent_bits + format.mantissa_bits > 7:
        raise Error(f"the element in {text!r} must be a plain float or an integer of 2 to 8 bits")
    return Scaling(f"{format}@{group}", "float", format, size, rows)
