"""Records of the int8 operators. Each tensor of codes comes with a scale and a zero point."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fakelowp.errors import Error, unknown
from fakelowp.operators.normalisation.records import FLAT_ROWS, NORMALISES, check_flat_rows
from fakelowp.operators.products.records import check_gemm
from fakelowp.operators.windows.geometry import conv_windows
from fakelowp.operators.windows.records import CONV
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


def _check_product(*inputs: Any, engine: str, **placement: Any) -> None:
    if engine not in ("", "DNNLOWP"):
        raise unknown("engine", engine, ["DNNLOWP"])
    _check_types("isi", "isi", "si", ".si")(*inputs)
    check: Any = CONV.check if placement else partial(check_gemm, transB=1)
    check(inputs[0], inputs[3], *inputs[8:9], **placement)


def _conv_shapes(
    x: Any, x_scale: Any, x_zero: Any, w: Any, *_: Any, engine: str, **placement: Any
) -> list[Any]:
    if not (x and w and all(isinstance(size, int) for size in (*x[1:], *w))):
        return [None]
    return [(x[0], w[0], *conv_windows(x, w, **placement).counts)]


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
_PRODUCT: dict[str, Any] = {
    "roles": (*_FROM_CODES, Role.INDEX, *_FROM_CODES),
    "results": ("uint8",),
    "more_knobs": ("int8",),
    "check": _check_product,
}
record(
    "Int8FC",
    _INT8,
    attributes={"engine": ""},
    shapes=lambda x, x_scale, x_zero, w, *_, engine: [(_rows(x), _rows(w))],
    **_PRODUCT,
)
record("Int8Conv", _INT8, attributes={"engine": "", **CONV.attributes}, shapes=_conv_shapes, **_PRODUCT)
record("Int8Add", _INT8, roles=_PRODUCT["roles"], results=("uint8",), check=_check_types("isi", "isi", "si"))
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
