"""Operators that work element by element, and reductions."""

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import TensorProto as OnnxTensor
from onnx.helper import np_dtype_to_tensor_dtype

from fakelowp.errors import Error, Unsupported, unknown
from fakelowp.frontends.caffe2.blobs import DTYPES, dtype_of
from fakelowp.frontends.caffe2.draft import Site, Translator, plain
from fakelowp.frontends.caffe2.schema import TensorProto
from fakelowp.profiles.formats import FP16

# Caffe2's name for each ONNX operator that it has with the same meaning.
UNARY = {
    **{op: op for op in ("Relu", "Sigmoid", "Tanh", "Swish", "Mish", "Softplus", "Softsign", "Exp", "Log")},
    **{op: op for op in ("Sqrt", "Reciprocal", "Abs", "Sign", "Floor", "Ceil", "Sin", "Cos", "Erf", "Not")},
    "Neg": "Negative",
    "Identity": "Copy",
}
BINARY = {
    **{op: op for op in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")},
    "Equal": "EQ",
    "Less": "LT",
    "LessOrEqual": "LE",
    "Greater": "GT",
    "GreaterOrEqual": "GE",
}
VARIADIC = ("Sum", "Mean", "Max", "Min")
REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2")

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _binary(op: str, site: Site) -> None:
    a, b = site.inputs
    first, second = site.shape(a), site.shape(b)
    if site.dtype(a) != site.dtype(b):
        raise Error(f"{a!r} is {site.dtype(a)} but {b!r} is {site.dtype(b)}")
    is_legacy = site.arguments.integer("broadcast", 0)
    aligned = _aligned(site, first, second) if is_legacy else second
    try:
        fits = np.broadcast_shapes(first, aligned) == first or not is_legacy
    except ValueError:
        fits = False
    if not fits:
        raise Error(f"the shapes of {a!r} {list(first)} and {b!r} {list(second)} do not broadcast")
    site.finish(op, a, site.reshaped("aligned", b, aligned))


def _aligned(site: Site, first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    """With broadcast=1, the second operand lines up with the first from `axis` on."""
    axis = site.arguments.integer("axis", -1)
    if letter := site.arguments.text("axis_str", ""):
        axis = site.arguments.text("order", "NCHW").index(letter)
    if axis == -1:
        return second
    if not 0 <= axis <= len(first) - len(second):
        raise Error(f"the shape {list(second)} does not fit in {list(first)} from axis {axis} on")
    return second + (1,) * (len(first) - axis - len(second))


def _equal_shapes(op: str, site: Site) -> None:
    if len({site.shape(name) for name in site.inputs}) > 1:
        shapes = ", ".join(f"{name!r} {list(site.shape(name))}" for name in site.inputs)
        raise Error(f"the inputs must have one shape, not {shapes}")
    site.finish(op, *site.inputs)


def _scalar(site: Site, argument: str, default: float) -> str:
    return site.constant(argument, site.arguments.number(argument, default), site.dtype(site.inputs[0]))


def _power(site: Site) -> None:
    if len(site.inputs) == 2:
        _binary("Pow", site)
    elif "exponent" in site.arguments:
        site.finish("Pow", site.inputs[0], _scalar(site, "exponent", 1))
    else:
        raise Error("it needs a second input or the argument 'exponent'")


def _clip(site: Site) -> None:
    bounds = (_scalar(site, bound, 0) if bound in site.arguments else "" for bound in ("min", "max"))
    site.finish("Clip", site.inputs[0], *bounds)


def _selu(site: Site) -> None:
    alpha, gamma = site.arguments.number("alpha", SELU_ALPHA), site.arguments.number("scale", SELU_SCALE)
    site.finish("Selu", *site.inputs, alpha=alpha, gamma=gamma)


def _gelu(site: Site) -> None:
    site.finish(
        "Gelu", *site.inputs, approximate="tanh" if site.arguments.integer("fast_gelu", 0) else "none"
    )


def _logit(site: Site) -> None:
    site.finish("Logit", *site.inputs, epsilon=site.arguments.number("eps", 1e-6))


def _prelu(site: Site) -> None:
    x, slope = site.inputs
    shape, count = site.shape(x), int(np.prod(site.shape(slope)))
    axis = len(shape) - 1 if site.is_channels_last() else 1
    if count != 1 and shape[axis : axis + 1] != (count,):
        raise Error(f"{slope!r} has {count} slopes, which is not one for each channel of {list(shape)}")
    site.finish("PRelu", x, site.reshaped("slope", slope, (count, *[1] * (len(shape) - 1 - axis))))


def _dropout(site: Site) -> None:
    if not site.arguments.integer("is_test", 0):
        raise Unsupported("it drops values at random unless is_test is 1")
    site.fill(1, np.broadcast_to(True, site.shape(site.inputs[0])))
    site.finish("Identity", site.inputs[0])


def _cast_to(dtype: type | np.dtype, site: Site) -> None:
    site.finish("Cast", *site.inputs, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _to_half(site: Site) -> None:
    (x,) = site.inputs
    if site.arguments.integer("clip", 0):
        limits = (site.constant("limit", side * FP16.largest, site.dtype(x)) for side in (-1, 1))
        x = site.step("clipped", "Clip", x, *limits)
    site.finish("Cast", x, to=OnnxTensor.FLOAT16)


def _cast(site: Site) -> None:
    to = site.arguments.as_attributes().get("to", TensorProto.FLOAT)
    if not isinstance(to, int):
        by_name = {TensorProto.DataType.Name(number): number for number in DTYPES}
        if str(to).upper() not in by_name:
            raise unknown("data type", to, by_name)
        to = by_name[to.upper()]
    _cast_to(dtype_of(to), site)


def _reduce(op: str, site: Site) -> None:
    axes = site.arguments.integers("axes") or range(site.rank(site.inputs[0]))
    site.finish(op, *site.inputs, site.constant("axes", axes), keepdims=site.arguments.integer("keepdims", 1))


_ONE_TO_ONE: dict[str, Callable[[Site], None]] = {
    **{name: plain(op) for op, name in UNARY.items()},
    **dict.fromkeys(("Alias", "StopGradient", "EnsureCPUOutput"), plain("Identity")),
    **{op: partial(_reduce, op) for op in REDUCTIONS},
    "Sqr": lambda site: site.finish("Mul", *site.inputs, *site.inputs),
    "Rsqrt": lambda site: site.finish("Reciprocal", site.step("root", "Sqrt", *site.inputs)),
    "Scale": lambda site: site.finish("Mul", *site.inputs, _scalar(site, "scale", 1)),
    "LeakyRelu": plain("LeakyRelu", alpha=0.01),
    "Elu": plain("Elu", alpha=1),
    "HardSigmoid": plain("HardSigmoid", alpha=0.2, beta=0.5),
    "IsNaN": lambda site: site.finish(
        "Cast", site.step("is_nan", "IsNaN", *site.inputs), to=OnnxTensor.UINT8
    ),
    "Selu": _selu,
    "Gelu": _gelu,
    "Logit": _logit,
    "Clip": _clip,
    "Cast": _cast,
    "FloatToHalf": _to_half,
    "HalfToFloat": partial(_cast_to, np.float32),
}

OPERATORS = {
    **{name: Translator("X -> Y", translate) for name, translate in _ONE_TO_ONE.items()},
    **{name: Translator("A B -> Y", partial(_binary, op)) for op, name in BINARY.items()},
    **{op: Translator("X... -> Y", partial(_equal_shapes, op)) for op in VARIADIC},
    "Where": Translator("condition A B -> Y", partial(_equal_shapes, "Where")),
    "Pow": Translator("X exponent? -> Y", _power),
    "PRelu": Translator("X slope -> Y", _prelu),
    "Dropout": Translator("X -> Y _mask?", _dropout),
}
