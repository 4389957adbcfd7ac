"""The core of ATen as our operators. torch's decompositions lead from the rest to these.

A translation takes a `Translating` and ATen's arguments. It may call torch, which comes back here, and
gives NotImplemented to leave the call to its decomposition.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from onnx.helper import np_dtype_to_tensor_dtype
from torch import Tensor
from torch._decomp import decomposition_table

from fakelowp.live.nodes import NodeCall, numpy_dtype

if TYPE_CHECKING:
    from fakelowp.live.mode import EmulatingMode

TRANSLATIONS: dict[str, Callable[..., Any]] = {}
PRODUCTS = ("mm", "bmm", "mv", "dot", "vdot", "addmm", "addmv", "baddbmm", "addbmm")
ANTIALIASED = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}


class Translating(NamedTuple):
    """One ATen call. Calling it runs an operator, in the type of the call's result unless told otherwise."""

    mode: "EmulatingMode"
    func: Any
    dtype: torch.dtype

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        """Beside the attributes, it takes the fields of a NodeCall."""
        dtype = attributes.pop("dtype", self.dtype)
        fields = attributes.pop("out", dtype), attributes.pop("results", 1), attributes.pop("weight", None)
        results = self.mode.node(NodeCall(op, inputs, attributes, dtype, *fields))
        return results if results[1:] else results[0]

    @property
    def wide(self) -> torch.dtype:
        """The type that torch's kernels work in."""
        return torch.float32 if self.dtype.is_floating_point and self.dtype.itemsize < 4 else self.dtype


def translates(*names: str) -> Callable[[Any], Any]:
    def add(function: Any) -> Any:
        TRANSLATIONS.update(dict.fromkeys(names, function))
        return function

    return add


def _plain(op: str, c: Translating, *inputs: Any) -> Any:
    return c(op, *inputs)


@translates("to_copy")
def cast(c: Translating, x: Tensor, **_: Any) -> Tensor:
    is_fp8 = c.dtype.itemsize == 1 and c.dtype.is_floating_point
    how = {"saturate": int(c.dtype == torch.float8_e4m3fn)} if is_fp8 else {}  # as in torch
    y = c("Cast", x, to=np_dtype_to_tensor_dtype(numpy_dtype(c.dtype)), **how)
    if x.untyped_storage() in c.mode.programs.weights:  # as autocast makes them
        c.mode.programs.weights[y.untyped_storage()] = {}
    return y


translates("copy")(lambda c, target, source, *_, **__: cast(c, source).expand(target.shape))


def _is_wider(x: Any, dtype: torch.dtype) -> bool:
    if isinstance(x, Tensor):
        return x.ndim == 0 and x.dtype != dtype
    return abs(x) > torch.finfo(dtype).max or float(numpy_dtype(dtype).type(x)) != x


def arithmetic(op: str, c: Translating, a: Any, b: Any) -> Tensor:
    """torch keeps a scalar in float32 beside narrow tensors."""
    if c.wide != c.dtype and (_is_wider(a, c.dtype) or _is_wider(b, c.dtype)):
        return c(op, a, b, dtype=c.wide, out=c.dtype)
    return c(op, a, b)


def _add(op: str, c: Translating, a: Any, b: Any, alpha: float = 1) -> Tensor:
    if alpha == 1:
        return arithmetic(op, c, a, b)
    scaled = c("Mul", b, alpha, dtype=c.wide) if isinstance(b, Tensor) else b * alpha
    return c(op, a, scaled, dtype=c.wide, out=c.dtype)


def _clamp(c: Translating, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if not isinstance(min, Tensor) and not isinstance(max, Tensor):
        return c("Clip", x, min, max)
    x = x if min is None else c("Max", x, min)
    return x if max is None else c("Min", x, max)


def _remainder(c: Translating, a: Any, b: Any) -> Tensor:
    a, b = (torch.as_tensor(each, dtype=c.dtype) for each in (a, b))
    rest = torch.fmod(a, b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _library_function(c: Translating, *args: Any, **kwargs: Any) -> Tensor:
    """Like exp in a graph: computed in float64, rounded to fp32, and then to the format."""
    args = tuple(c("Identity", x).double() if isinstance(x, Tensor) else x for x in args)
    exact = c.mode.on_torch_alone(c.func, args, kwargs)
    return c("Identity", exact, dtype=c.wide, out=c.dtype)


_SAME_NAME = """
    Abs Neg Floor Ceil Reciprocal Sqrt Exp Expm1 Log Log1p Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh
    Asinh Acosh Atanh Relu Sigmoid Mish HardSwish
"""
_LIBRARY = """
    atan2 hypot exp2 log2 log10 erfc erfinv lgamma digamma polygamma igamma igammac i0 special_i0e special_i1
    special_i1e special_erfcx special_ndtri special_zeta
"""
TRANSLATIONS |= {op.lower(): partial(_plain, op) for op in _SAME_NAME.split()}
TRANSLATIONS |= dict.fromkeys(_LIBRARY.split(), _library_function)
TRANSLATIONS |= {
    "add": partial(_add, "Add"),
    "sub": partial(_add, "Sub"),
    "rsub": lambda c, a, b, alpha=1: _add("Sub", c, b, a, alpha),
    "mul": partial(arithmetic, "Mul"),
    "div": lambda c, a, b, rounding_mode=None: (
        NotImplemented if rounding_mode else arithmetic("Div", c, a, b)
    ),
    "pow": partial(arithmetic, "Pow"),
    "remainder": _remainder,
    "rsqrt": lambda c, x: c("Reciprocal", c("Sqrt", x, dtype=c.wide), dtype=c.wide, out=c.dtype),
    "round": lambda c, x, decimals=0: NotImplemented if decimals else c("Round", x),
    "maximum": partial(_plain, "Max"),
    "minimum": partial(_plain, "Min"),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda c, x, max: _clamp(c, x, None, max),
    "hardtanh": lambda c, x, low=-1, high=1: c("Clip", x, low, high),
    "silu": partial(_plain, "Swish"),
    "prelu_kernel": partial(_plain, "PRelu"),
    "gelu": lambda c, x, approximate="none": c("Gelu", x, approximate=approximate),
    "leaky_relu": lambda c, x, slope=0.01: c("LeakyRelu", x, alpha=float(slope)),
    "hardsigmoid": lambda c, x: c("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "softplus": lambda c, x, beta=1, limit=20: (
        c("Softplus", x) if (beta, limit) == (1, 20) else NotImplemented
    ),
}


@translates("elu")
def _elu(c: Translating, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    if input_scale != 1:
        return NotImplemented
    return (
        c("Elu", x, alpha=float(alpha))
        if scale == 1
        else c("Selu", x, alpha=float(alpha), gamma=float(scale))
    )


def reduction(op: str, c: Translating, x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    axes = () if dim is None or not x.ndim else tuple(np.ravel(dim).tolist())
    return c(op, x, axes or None, keepdims=int(keepdim))


def _softmax(op: str, c: Translating, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return c(op, x if x.ndim else x[None], axis=dim)


@translates("var")
def _variance(
    c: Translating, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    if c.wide != c.dtype:
        return NotImplemented  # its decomposition widens it, and calls it again
    centred = x - x.mean(dim, keepdim=True)
    sums = (centred * centred).sum(dim, keepdim)
    return sums / max(x.numel() / max(sums.numel(), 1) - (1 if correction is None else correction), 0)


_REDUCTIONS = {
    "sum": "Sum",
    "mean": "Mean",
    "prod": "Prod",
    "amax": "Max",
    "amin": "Min",
    "logsumexp": "LogSumExp",
}
TRANSLATIONS |= {name: partial(reduction, f"Reduce{op}") for name, op in _REDUCTIONS.items()}
TRANSLATIONS |= {
    "cumsum": lambda c, x, dim, **_: c("CumSum", x if x.ndim else x[None], np.array(dim)),
    "softmax": partial(_softmax, "Softmax"),
    "log_softmax": partial(_softmax, "LogSoftmax"),
}


def _of_one_type(*operands: Tensor) -> None:
    """The meta kernels let a mixture through."""
    if len({each.dtype for each in operands}) > 1:
        raise TypeError("its operands have different types")


@translates("mm", "bmm", "mv", "dot", "vdot")
def _product(c: Translating, a: Tensor, b: Tensor) -> Tensor:
    _of_one_type(a, b)
    is_left = [x.untyped_storage() in c.mode.programs.weights for x in (a, b)] == [True, False]
    return c("MatMul", *c.mode.factors(a, b), weight=int(not is_left))


@translates("addmm", "addmv")
def _affine(
    c: Translating, bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    _of_one_type(bias, a, b)
    a, b = c.mode.factors(a, b)
    if b.ndim == 1:
        b, bias = b[:, None], bias[..., None]
    transposed = (
        b.stride(0) == 1 and b.stride(1) != 1
    )  # as Linear's weight is, which a graph then keeps whole
    factors = {name: float(value) for name, value in (("alpha", alpha), ("beta", beta)) if value != 1}
    return c("Gemm", a, b.T if transposed else b, bias, weight=1, transB=int(transposed), **factors)


@translates("baddbmm")
def _batched_affine(c: Translating, bias: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
    biases = bias.expand(len(a), a.shape[1], b.shape[2])
    return torch.stack([_affine(c, *each, **factors) for each in zip(biases, a, b, strict=True)] or [biases])


translates("addbmm")(
    lambda c, bias, a, b, **factors: _affine(
        c, bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors
    )
)


@translates("grouped_mm")
def _grouped(c: Translating, a: Tensor, b: Tensor, ends: Tensor | None = None, *_: Any) -> Tensor:
    """The products of a mixture of experts. `ends` cuts whichever operands have no axis for the groups."""
    if ends is None:
        return a @ b
    cuts = ends.tolist()
    lefts = a if a.ndim == 3 else a.tensor_split(cuts, int(b.ndim == 2))[:-1]
    rights = b if b.ndim == 3 else b.tensor_split(cuts, int(a.ndim == 3))[:-1]
    products = [x @ y for x, y in zip(lefts, rights, strict=True)]
    if a.ndim == b.ndim:
        return torch.stack(products)
    unused = (0, 0, 0, len(a) - cuts[-1]) if a.ndim == 2 else (0, b.shape[1] - cuts[-1])
    return torch.nn.functional.pad(torch.cat(products, int(a.ndim == 3)), unused)


def per_axis(values: Sequence[int] | int, rank: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(values, rank).tolist())


@translates("convolution")
def _convolution(c: Translating, x: Tensor, w: Tensor, bias: Tensor | None, *placing: Any) -> Tensor:
    (strides, pads, dilations, transposed, extra, group), rank = placing, x.ndim - 2
    where = {
        "strides": per_axis(strides, rank),
        "pads": per_axis(pads, rank) * 2,
        "dilations": per_axis(dilations, rank),
    }
    if transposed:
        return c(
            "ConvTranspose", x, w, bias, weight=1, group=group, output_padding=per_axis(extra, rank), **where
        )
    return c("Conv", x, w, bias, weight=1, group=group, **where)


def pool(
    op: str, rank: int, c: Translating, x: Tensor, kernel: Any, stride: Any, padding: Any, **how: Any
) -> Tensor:
    where = {"kernel_shape": per_axis(kernel, rank), "strides": per_axis(stride or kernel, rank)}
    return c(op, x if x.ndim == rank + 2 else x[None], pads=per_axis(padding, rank) * 2, **where, **how)


def _average_pool(rank: int, c: Translating, x: Tensor, kernel: Any, *rest: Any) -> Any:
    defaults: tuple[Any, ...] = ((), 0, False, True, None)
    stride, padding, ceil_mode, with_pads, divisor = rest + defaults[len(rest) :]
    how = {"ceil_mode": int(ceil_mode), "count_include_pad": int(with_pads)}
    return NotImplemented if divisor else pool("AveragePool", rank, c, x, kernel, stride, padding, **how)


TRANSLATIONS |= {f"avg_pool{rank}d": partial(_average_pool, rank) for rank in (2, 3)}


@translates("adaptive_avg_pool3d")
def _adaptive_pool(c: Translating, x: Tensor, sizes: Sequence[int]) -> Tensor:
    pool = torch.nn.functional.adaptive_avg_pool2d
    planes = pool(x.to(c.wide).flatten(0, -4), sizes[1:])
    return pool(planes.flatten(-2), (sizes[0], None))


def resize_scale(size: int, count: int, factor: float) -> float:
    """The fp32 nearest to `factor` that gives torch's size, multiplied in fp32 or in float64."""
    scale = np.float32(factor)
    while int(size * float(scale)) < count:
        scale = np.nextafter(scale, np.float32(np.inf))
    while int(size * scale) > count:
        scale = np.nextafter(scale, np.float32(0))
    return float(scale)


def _resize(
    how: dict[str, Any], c: Translating, x: Tensor, sizes: Sequence[int], corners: bool, *factors: Any
) -> Any:
    if corners and "antialias" in how:
        return NotImplemented  # ONNX aligns them otherwise
    if corners or not any(factors):
        grid = "align_corners" if corners else "half_pixel"
        return c("Resize", x, None, None, (*x.shape[:2], *sizes), coordinate_transformation_mode=grid, **how)
    copies = how["mode"] == "linear" or "antialias" in how  # along an axis that keeps its size
    axes = zip(x.shape[2:], sizes, factors, strict=True)
    scales = [1 if copies and n == m else resize_scale(n, m, factor) for n, m, factor in axes]
    return c("Resize", x, None, np.array([1, 1, *scales], np.float32), **how)


for _name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d"):
    _how = {"mode": "cubic" if "cubic" in _name else "linear"}
    TRANSLATIONS[f"upsample_{_name}"] = partial(_resize, _how)
    TRANSLATIONS[f"upsample_{_name}_aa"] = partial(_resize, _how | ANTIALIASED)


def _learns(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def _statistics(c: Translating, rows: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Each row's mean and inverse deviation, which a device keeps in float32 for the backward."""
    variance, mean = torch.var_mean(rows.to(c.wide), -1, correction=0)
    return mean, (variance + epsilon).rsqrt()


@translates("native_layer_norm")
def _layer_norm(c: Translating, x: Tensor, row: Sequence[int], scale: Any, bias: Any, epsilon: float) -> Any:
    ones = np.ones(row) if scale is None else scale
    y, *statistics = c("LayerNormalization", x, ones, bias, results=3, axis=-len(row), epsilon=epsilon)
    return y, *(_statistics(c, x.flatten(-len(row)), epsilon) if _learns(x, scale, bias) else statistics)


@translates("native_group_norm")
def _group_norm(c: Translating, x: Tensor, scale: Any, bias: Any, *sizes: Any) -> Any:
    batch, channels, places, groups, epsilon = sizes
    parameters = (np.ones(channels) if scale is None else scale, np.zeros(channels) if bias is None else bias)
    y = c("GroupNormalization", x, *parameters, num_groups=groups, epsilon=epsilon)
    return y, *_statistics(c, x.reshape(batch, groups, channels // groups * places), epsilon)


@translates("native_batch_norm")
def _batch_norm(c: Translating, x: Tensor, scale: Any, bias: Any, mean: Any, var: Any, *how: Any) -> Any:
    training, _, epsilon = how
    parameters = (
        np.ones(x.shape[1]) if scale is None else scale,
        np.zeros(x.shape[1]) if bias is None else bias,
    )
    if not training:
        return c("BatchNormalization", x, *parameters, mean, var, epsilon=epsilon), None, None
    if mean is None and len(x) == 1 and x.ndim > 2:  # as instance_norm calls it
        y = c("InstanceNormalization", x, *parameters, epsilon=epsilon)
        return y, *_statistics(c, x.flatten(2), epsilon)
    return NotImplemented


def attention(
    c: Translating,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool,
    attn_mask: Any = None,
    scale: Any = None,
    **how: Any,
) -> Any:
    mask = (
        attn_mask if attn_mask is None else attn_mask.expand(*attn_mask.shape[:-1], k.shape[2])
    )  # or ONNX pads it
    how |= {} if scale is None else {"scale": float(scale)}
    return c("Attention", q, k, v, mask, is_causal=int(is_causal), softmax_precision=1, **how)


@translates("scaled_dot_product_flash_attention_for_cpu")
def _attention(c: Translating, q: Tensor, k: Tensor, v: Tensor, *how: Any, **options: Any) -> Any:
    y = attention(c, q, k, v, any(how[1:]), **options)
    # Only torch's own backward, outside the block, reads the log of each row's sum.
    return y, c.mode.on_torch_alone(c.func, (q, k, v, *how), options)[1] if _learns(q, k, v) else None


def lstm(x: Tensor, *rest: Any) -> Any:
    """`torch.lstm` in steps. It picks a fused kernel before the call is dispatched."""
    packed = decomposition_table[torch.ops.aten.lstm.data]
    if isinstance(rest[0], Tensor):
        return packed(x, *rest)
    x = x.transpose(0, 1) if rest[-1] else x
    y, *states = packed(x.flatten(0, 1), [x.shape[1]] * len(x), *rest[:-1])
    y = y.unflatten(0, x.shape[:2])
    return y.transpose(0, 1) if rest[-1] else y, *states
