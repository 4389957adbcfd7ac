"""caffe2.python.brew: each helper adds a layer and its parameters to a ModelHelper."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fakelowp.caffe2.model_helper import Initializer, ModelHelper
from fakelowp.errors import unknown

Fill = tuple[str, dict[str, Any]] | None

_HELPERS: dict[str, Callable[..., Any]] = {}
_scopes: list[tuple[set[str], dict[str, Any]]] = []


def Register(helper: Callable[..., Any], name: str = "") -> None:
    """Makes `brew.NAME` call the helper, with defaults from the model's and the open arg scopes."""
    name, parameters = name or helper.__name__, inspect.signature(helper).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def call(model: ModelHelper, *arguments: Any, **options: Any) -> Any:
        defaults = {key: value for key, value in model.arg_scope.items() if takes_any or key in parameters}
        for names, scope in _scopes:
            defaults |= scope if name in names else {}
        return helper(model, *arguments, **defaults | options)

    call.__name__, _HELPERS[name] = name, call


def has_helper(helper: Any) -> bool:
    return getattr(helper, "__name__", helper) in _HELPERS


@contextmanager
def arg_scope(single_helper_or_list: Any, **options: Any) -> Iterator[None]:
    helpers = [single_helper_or_list] if callable(single_helper_or_list) else single_helper_or_list
    _scopes.append(({each.__name__ for each in helpers}, options))
    try:
        yield
    finally:
        _scopes.pop()


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _HELPERS:
        raise AttributeError(*unknown("brew helper", name, _HELPERS).args)
    return _HELPERS[name]


def _add(
    op_type: str, model: ModelHelper, blob_in: Any, blob_out: Any = None, *, extra: str = "", **options: Any
) -> Any:
    """Adds the operator, and gives its first output. `extra` is the pattern of the other outputs' names."""
    arguments = {
        key: value for key, value in options.items() if "cudnn" not in key and key != "ws_nbytes_limit"
    }
    outputs = [blob_out, *_named(extra, blob_out)] if extra else blob_out
    result = getattr(model.net, op_type)(blob_in, outputs, **arguments)
    return result[0] if extra else result


def _named(patterns: str, blob: Any) -> list[Any]:
    """Adding text keeps a BlobReference one, so that it gets no second name scope."""
    return [before + blob + after for before, after in (each.split("*") for each in patterns.split())]


def _parameter(model: ModelHelper, name: Any, shape: Any, fill: Fill, tag: str | None) -> Any:
    op_type, arguments = fill or ("XavierFill" if tag == "WEIGHT" else "ConstantFill", {})
    return model.create_param(name, list(shape), Initializer(op_type, **arguments), tag)


def _constant(value: float) -> Fill:
    return "ConstantFill", {"value": float(value)}


def _weighted(
    op_type: str,
    model: ModelHelper,
    x: Any,
    y: Any,
    shape: list[int],
    count: int,
    w: Fill,
    b: Fill,
    **options: Any,
) -> Any:
    y = y or model.net.NextName()
    inputs = [x, _parameter(model, y + "_w", shape, w, "WEIGHT")]
    if not options.pop("no_bias", False):
        inputs.append(_parameter(model, y + "_b", [count], b, "BIAS"))
    return _add(op_type, model, inputs, y, **options)


def _fc(
    model: ModelHelper,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    dim_out: int,
    weight_init: Fill = None,
    bias_init: Fill = None,
    **options: Any,
) -> Any:
    return _weighted(
        "FC", model, blob_in, blob_out, [dim_out, dim_in], dim_out, weight_init, bias_init, **options
    )


def _conv(
    op_type: str,
    model: ModelHelper,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    dim_out: int,
    kernel: Any,
    weight_init: Fill = None,
    bias_init: Fill = None,
    **options: Any,
) -> Any:
    engine = "CUDNN" if options.get("use_cudnn") else ""
    if (options.setdefault("engine", engine) == "CUDNN") != bool(engine):
        raise ValueError(f"use_cudnn={bool(engine)} contradicts engine={options['engine']!r}")
    sizes = [kernel] * 2 if isinstance(kernel, int) else list(kernel)
    first, second = (dim_out, dim_in) if op_type == "Conv" else (dim_in, dim_out)
    second //= options.get("group", 1)
    shape = [first, second, *sizes] if options.get("order", "NCHW") == "NCHW" else [first, *sizes, second]
    options["kernel" if isinstance(kernel, int) else "kernels"] = kernel
    return _weighted(op_type, model, blob_in, blob_out, shape, dim_out, weight_init, bias_init, **options)


def _normalise(
    op_type: str,
    model: ModelHelper,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    init_scale: float = 1,
    init_bias: float = 0,
    **options: Any,
) -> Any:
    y = blob_out or model.net.NextName()
    fills = [("_s", init_scale, "WEIGHT"), ("_b", init_bias, "BIAS")]
    fills += [("_rm", 0, "COMPUTED_PARAM"), ("_riv", 1, "COMPUTED_PARAM")] * (op_type == "SpatialBN")
    parameters = [_parameter(model, y + end, [dim_in], _constant(value), tag) for end, value, tag in fills]
    statistics = {
        "SpatialBN": "*_rm *_riv *_sm *_siv",
        "InstanceNorm": "*_sm *_siv",
        "GroupNorm": "*_mean *_std",
    }
    extra = "" if options.get("is_test") else statistics[op_type]
    return _add(op_type, model, [blob_in, *parameters], y, extra=extra, **options)


def _layer_norm(
    model: ModelHelper,
    blob_in: Any,
    blob_out: Any,
    dim_in: Any,
    axis: int = 1,
    epsilon: float = 1e-4,
    initial_scale: float = 1,
    initial_bias: float = 0,
) -> Any:
    shape = [dim_in] if isinstance(dim_in, int) else dim_in
    scale = _parameter(model, blob_out + "_scale", shape, _constant(initial_scale), "WEIGHT")
    bias = _parameter(model, blob_out + "_bias", shape, _constant(initial_bias), "BIAS")
    outputs = _named("* *_mean *_std", blob_out)
    return model.net.LayerNorm(
        [blob_in, scale, bias], outputs, axis=axis, epsilon=epsilon, elementwise_affine=True
    )


def _prelu(
    model: ModelHelper,
    blob_in: Any,
    blob_out: Any,
    num_channels: int = 1,
    slope_init: Fill = None,
    order: str = "NCHW",
) -> Any:
    slope = _parameter(model, blob_out + "_slope", [num_channels], slope_init or _constant(0.25), None)
    return model.net.PRelu([blob_in, slope], blob_out, order=order)


def _elementwise_linear(
    model: ModelHelper,
    blob_in: Any,
    blob_out: Any,
    dim: int,
    weight_init: Fill = None,
    bias_init: Fill = None,
    **options: Any,
) -> Any:
    return _weighted(
        "ElementwiseLinear",
        model,
        blob_in,
        blob_out,
        [dim],
        dim,
        weight_init or _constant(1),
        bias_init,
        **options,
    )


for _name, _helper in {
    "fc": _fc,
    **dict.fromkeys(("conv", "conv_nd", "group_conv"), partial(_conv, "Conv")),
    "conv_transpose": partial(_conv, "ConvTranspose"),
    "spatial_bn": partial(_normalise, "SpatialBN"),
    "instance_norm": partial(_normalise, "InstanceNorm"),
    "spatial_gn": partial(_normalise, "GroupNorm"),
    "layer_norm": _layer_norm,
    "prelu": _prelu,
    "elementwise_linear": _elementwise_linear,
    "dropout": partial(_add, "Dropout", extra="_*_mask"),
    "lrn": partial(_add, "LRN", extra="_*_scale"),
    **dict.fromkeys(("concat", "depth_concat"), partial(_add, "Concat", extra="_*_concat_dims")),
    **{
        name: partial(_add, name.title().replace("_", ""))
        for name in (
            *("relu", "tanh", "softmax", "max_pool", "average_pool", "sum", "sub", "reduce_sum", "arg_min"),
            *("transpose", "mat_mul", "batch_mat_mul"),
        )
    },
}.items():
    Register(_helper, _name)  # type: ignore[arg-type]
