"""Operators that work element by element, and reductions."""

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import TensorProto as OnnxTensor
from onnx.helper import np_dtype_to_tensor_dtype

from fakelowp.errors import Error, Unsupported, unknown
from fakelowp.frontends.caffe2.blobs import DTYPES, dtype_of
from fakelowp.frontends.caffe2.draft import Site, Translator, composed, plain
from fakelowp.frontends.caffe2.schema import TensorProto
from fakelowp.profiles.formats import FP16

# Caffe2's name for each ONNX operator that it has with the same meaning.
UNARY = {
    **{op: op for op in ("Relu", "Sigmoid", "Tanh", "Swish", "Mish", "Softplus", "Softsign", "Exp", "Log")},
    **{op: op for op in ("Sqrt", "Reciprocal", "Abs", "Sign", "Floor", "Ceil", "Sin", "Cos", "Erf", "Not")},
    **{op: op for op in ("Log1p", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh")},
    "Neg": "Negative",
    "Identity": "Copy",
}
BINARY = {
    **{
        op: op
        for op in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
    },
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


def require_one_shape(site: Site) -> tuple[int, ...]:
    if len({site.shape(name) for name in site.inputs}) > 1:
        shapes = ", ".join(f"{name!r} {list(site.shape(name))}" for name in site.inputs)
        raise Error(f"the inputs must have one shape, not {shapes}")
    return site.shape(site.inputs[0])


def _equal_shapes(op: str, site: Site) -> None:
    require_one_shape(site)
    site.finish(op, *site.inputs)


def _extreme(beats: str, site: Site, best: str, *others: str) -> str:
    """The earlier value stays unless it is beaten, so a NaN survives only in the first input."""
    require_one_shape(site)
    for other in others:
        best = site("Where", site(beats, other, best), other, best)
    return best


def _where(site: Site, condition: str, a: str, b: str) -> str:
    if site.arguments.integer("broadcast_on_rows", 0):
        condition = site.reshaped("rows", condition, (*site.shape(a)[:1], *[1] * (site.rank(a) - 1)))
    else:
        require_one_shape(site)
    return site("Where", condition, a, b)


def _cube_root(site: Site, x: str) -> str:
    return site("Mul", site("Sign", x), site("Pow", site("Abs", x), 1 / 3))


def _modulo(site: Site, x: str) -> str:
    if not (divisor := site.arguments.integer("divisor", 0)):
        raise Error("it needs a divisor other than 0")
    follows = site.arguments.integer("sign_follow_divisor", 0)
    return site("Mod", x, np.array(divisor, site.dtype(x)), fmod=int(not follows))


def _count(site: Site, x: str, comparison: str, argument: str) -> str:
    """For each element, how many of the argument's values it compares to in this way."""
    hits = site(comparison, site("Unsqueeze", x, [-1]), site.arguments.numbers(argument, site.dtype(x)))
    return site.reduced("ReduceSum", site.cast(hits, np.int32), [-1])


def _linear(site: Site, x: str, *parameters: str) -> str:
    shape = site.shape(x)
    w, b = (site.reshaped("row", name, shape[site.axis(len(shape), 1) :]) for name in parameters)
    return site("Add", site("Mul", x, w), b)


def _box_cox(site: Site, x: str, *parameters: str) -> str:
    power, shift = (site.reshaped("row", name, site.shape(x)[1:]) for name in parameters)
    base, is_log = site("Max", site("Add", x, shift), 1e-6), site("Equal", power, 0.0)
    divisor = site("Add", power, site.cast(is_log, site.dtype(x)))
    return site(
        "Where", is_log, site("Log", base), site("Div", site("Sub", site("Pow", base, power), 1.0), divisor)
    )


def _weighted_sum(site: Site, *inputs: str) -> str:
    pairs = zip(inputs[::2], inputs[1::2], strict=True)
    return site("Sum", *(site("Mul", x, site.reshaped("weight", w, ())) for x, w in pairs))


def _sum_like(site: Site, x: str, like: str) -> str:
    shape, kept = site.shape(x), _aligned(site, site.shape(x), site.shape(like))
    kept = (1,) * (len(shape) - len(kept)) + kept
    total = site.reduced("ReduceSum", x, (axis for axis, size in enumerate(kept) if size == 1))
    return site.reshaped("like", total, site.shape(like))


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
    "ThresholdedRelu": plain("ThresholdedRelu", alpha=1),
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
    **{op: Translator("X... -> Y", partial(_equal_shapes, op)) for op in ("Sum", "Mean")},
    "Max": composed("X... -> Y", partial(_extreme, "Greater")),
    "Min": composed("X... -> Y", partial(_extreme, "Less")),
    "Where": composed("condition A B -> Y", _where),
    "NE": composed("A B -> Y", lambda site, *ab: site("Not", site.through(partial(_binary, "Equal"), *ab))),
    "Cube": composed("X -> Y", lambda site, x: site("Mul", site("Mul", x, x), x)),
    "Cbrt": composed("X -> Y", _cube_root),
    "ReluN": composed("X -> Y", lambda site, x: site("Clip", x, 0.0, site.arguments.number("n", 6))),
    "ReplaceNaN": composed(
        "X -> Y", lambda site, x: site("Where", site("IsNaN", x), _scalar(site, "value", 0), x)
    ),
    "Mod": composed("X -> Y", _modulo),
    "Bucketize": composed("X -> Y", lambda site, x: _count(site, x, "Greater", "boundaries")),
    "IsMemberOf": composed("X -> Y", lambda site, x: site.cast(_count(site, x, "Equal", "value"), bool)),
    "ElementwiseLinear": composed("X w b -> Y", _linear),
    "BatchBoxCox": composed("X lambda1 lambda2 -> Y", _box_cox),
    "WeightedSum": composed("X weight... -> Y", _weighted_sum),
    "SumReduceLike": composed("X B -> Y", _sum_like),
    "Pow": Translator("X exponent? -> Y", _power),
    "PRelu": Translator("X slope -> Y", _prelu),
    "Dropout": Translator("X -> Y _mask?", _dropout),
}
