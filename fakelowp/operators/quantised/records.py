"""Records of the int8 operators. Each tensor of codes comes with a scale and a zero point."""

from collections.abc import Callable
from typing import Any

from fakelowp.errors import Error, unknown
from fakelowp.operators.normalisation.records import FLAT_ROWS, NORMALISES, check_flat_rows
from fakelowp.operators.products.records import check_gemm
from fakelowp.records import Role, Trait, record

_INT8 = Trait.COMPUTES | Trait.OWN | Trait.QUANTISED
_FROM_FLOATS, _FROM_CODES = (Role.DATA, Role.INDEX), (Role.PARAMETER, Role.INDEX)


def _check_types(*kinds: str) -> Callable[..., None]:
    """Each letter is an input that is a (s)cale, (i)ntegers or anything."""

    def check(*inputs: Any, **attributes: Any) -> None:
        for x, kind in zip(inputs, "".join(kinds), strict=False):
            if x is not None and kind == "s" and x.size != 1:
                raise Error(f"a scale must be one number, not of shape {list(x.shape)}")
            if x is not None and kind == "i" and x.dtype.kind not in "iu":
                raise Error(f"quantised data and zero points must be integers, not {x.dtype}")

    return check


def _check_fc(*inputs: Any, engine: str) -> None:
    if engine not in ("", "DNNLOWP"):
        raise unknown("engine", engine, ["DNNLOWP"])
    _check_types("isi", "isi", "si", ".si")(*inputs)
    check_gemm(inputs[0], inputs[3], *inputs[8:9], transB=1)


def _check_norm(x: Any, y_scale: Any, y_zero: Any, *affine: Any, **attributes: Any) -> None:
    _check_types("si")(y_scale, y_zero)
    check_flat_rows(x, *affine, **attributes)


def _int8(name: str, kinds: str, traits: Trait = Trait.NONE, **facts: Any) -> None:
    roles = _FROM_CODES if kinds[0] == "i" else _FROM_FLOATS
    record(name, _INT8 | traits, roles=roles, check=_check_types(kinds), **{"results": ("uint8",), **facts})


def _rows(shape: Any) -> int | str | None:
    return shape[0] if shape else None


_int8("Int8Quantize", ".si", recipe="int8")
_int8("Int8Dequantize", "isi", results=("float",), more_knobs=("int8",))
_int8("Int8Relu", "ii")
_int8("Int8Swish", "isisi", Trait.ROUNDS_INSIDE, recipe="int8", more_knobs=("swish",))
_int8("TanhInt8Quantize", ".si", Trait.ROUNDS_INSIDE, recipe="int8")
record(
    "Int8FC",
    _INT8,
    attributes={"engine": ""},
    roles=(*_FROM_CODES, Role.INDEX, *_FROM_CODES),
    results=("uint8",),
    more_knobs=("int8",),
    check=_check_fc,
    shapes=lambda x, x_scale, x_zero, w, *_, engine: [(_rows(x), _rows(w))],
)
record(
    "LayerNormInt8Quantize",
    _INT8 | Trait.ROUNDS_INSIDE | NORMALISES,
    roles=(*_FROM_FLOATS, Role.INDEX, Role.PARAMETER),
    results=("uint8", "float"),
    more_knobs=("int8",),
    check=_check_norm,
    **FLAT_ROWS,
)
record(
    "Int8FCPackWeight",
    Trait.PREPARES | Trait.OWN,
    attributes={"in_scale": 1.0},
    results=("uint8", "float32", "int32", "int32", "float32", "int32"),
    unrounded=(0, 1),
    shapes=lambda w, b=None, *, in_scale: [w, (), (), (_rows(w),), (), ()],
)
