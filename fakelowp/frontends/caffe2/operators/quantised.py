"""Int8 operators."""

import re
from collections.abc import Callable
from copy import copy
from functools import partial

import numpy as np

from fakelowp.errors import Error, Unsupported
from fakelowp.frontends.caffe2.blobs import parameter_names
from fakelowp.frontends.caffe2.draft import Site, Translator
from fakelowp.frontends.caffe2.operators import elementwise, normalisation, shapes, windows
from fakelowp.frontends.caffe2.operators.elementwise import require_one_shape
from fakelowp.frontends.caffe2.operators.normalisation import layer_norm_attributes
from fakelowp.frontends.caffe2.operators.products import dense_operands, matrix_shape


def _quantising(op: str) -> Translator:
    return Translator("X -> qY", lambda site: site.finish(op, *site.inputs, *site.output_quantisation()))


def _dequantise(site: Site) -> None:
    site.finish("Int8Dequantize", *site.quantised(site.inputs[0]))


def _relu(site: Site) -> None:
    codes, *given = site.quantised(site.inputs[0])
    constants = site.draft.constants
    for argument, old, new in zip(
        ("Y_scale", "Y_zero_point"), given, site.output_quantisation(), strict=True
    ):
        if old in constants and constants[old] != constants[new]:
            raise Error(f"{argument} is {constants[new]}, but must be that of the input, {constants[old]}")
    site.finish("Int8Relu", codes, given[1])


def _swish(site: Site) -> None:
    site.finish("Int8Swish", *site.quantised(site.inputs[0]), *site.output_quantisation())


def _layer_norm(site: Site) -> None:
    inputs = (site.inputs[0], *site.output_quantisation(), *site.inputs[1:])
    site.emit("LayerNormInt8Quantize", inputs, site.outputs, **layer_norm_attributes(site))


def _product_inputs(site: Site, x: str, w: str, *bias: str) -> tuple[str, ...]:
    """The operands, as they were reshaped or moved, each with the scale and zero point of its blob."""
    if _engine(site) and site.arguments.integer("dequantize_output", 0):
        raise Unsupported("dequantize_output is not implemented; follow it with Int8Dequantize instead")
    x_grid, w_grid = (site.quantised(name)[1:] for name in site.inputs[:2])
    b_grid = site.quantised(site.inputs[2])[1:] if bias and site.dtype(site.inputs[2]).kind != "f" else ()
    return (x, *x_grid, w, *w_grid, *site.output_quantisation(), *bias, *b_grid)


def _engine(site: Site) -> str:
    return "DNNLOWP" if site.op.engine.startswith("DNNLOWP") else ""


def _fully_connected(site: Site) -> None:
    x, w, b, shape = dense_operands(site)
    site.finish_as(
        shape, matrix_shape(shape), "Int8FC", *_product_inputs(site, x, w, b), engine=_engine(site)
    )


def _convolution(site: Site) -> None:
    x, w, *bias = site.inputs
    inputs = _product_inputs(site, x, site.to_channels_first("filter", w), *bias)
    site.finish_in_order(
        "Int8Conv", *inputs, engine=_engine(site), **windows.convolution_attributes("Conv", site)
    )


def _sum(site: Site) -> None:
    require_one_shape(site)
    if len(site.inputs) != 2:
        _in_floats(elementwise.OPERATORS["Sum"].translate, site)
        return
    a, b = map(site.quantised, site.inputs)
    site.finish("Int8Add", *a, *b, *site.output_quantisation())


def _then_relu(translate: Callable[[Site], None], site: Site) -> None:
    if _engine(site):  # DNNLOWP spreads the codes over what is left above zero
        levels = np.float32(255 - site.arguments.integer("Y_zero_point", 0))
        site.grid = float(levels * np.float32(site.arguments.number("Y_scale", 1))) / 255, 0
    site.finish("Int8Relu", site.through(translate, *site.inputs), site.output_quantisation()[1])


def _in_floats(translate: Callable[[Site], None], site: Site) -> None:
    """The float operator between a dequantisation and a quantisation, all in fp32 on every profile."""
    site.pinned = "fp32"
    first, inner = site.inputs[0], copy(site)
    inner.inputs = tuple(
        site("Int8Dequantize", *site.quantised(name))
        if name == first or site.draft.is_quantised(name)
        else name
        for name in site.inputs
    )
    inner.outputs, inner.name = (site.temporary("values"), *site.outputs[1:]), site.temporary("floats")
    translate(inner)
    site.finish("Int8Quantize", inner.outputs[0], *site.output_quantisation(like=first))


def _pack_weight(site: Site) -> None:
    blobs = site.outputs
    if len(blobs) > len(site.inputs) or (len(blobs) == 2 and "in_scale" not in site.arguments):
        raise Error("a quantised bias needs a bias as the second input, and the argument 'in_scale'")
    outputs = [name for blob in blobs for name in (blob, *parameter_names(blob))]
    site.draft.quantised.update(blobs)
    site.emit(
        "Int8FCPackWeight", site.inputs[: len(blobs)], outputs, in_scale=site.arguments.number("in_scale", 1)
    )


def _of_floats(name: str) -> Translator:
    plain = next(
        each.OPERATORS[name]
        for each in (elementwise, normalisation, shapes, windows)
        if name in each.OPERATORS
    )
    return Translator(re.sub(r"\b([XY])\b", r"q\1", plain.signature), partial(_in_floats, plain.translate))


_MOVES = ("Concat", "Flatten", "Reshape", "Slice", "Transpose", "ChannelShuffle", "ResizeNearest")
_FUNCTIONS = ("LeakyRelu", "Sigmoid", "Softmax")
_RECTIFIABLE = {
    "Int8FC": Translator("qX qW b -> qY", _fully_connected),
    "Int8Conv": Translator("qX qW b? -> qY", _convolution),
    "Int8Add": Translator("qA qB -> qY", _sum),
    "Int8Sum": Translator("qX... -> qY", _sum),
    **{f"Int8{name}": _of_floats(name) for name in ("MaxPool", "AveragePool")},
}

OPERATORS = {
    "Int8Quantize": _quantising("Int8Quantize"),
    "Int8Dequantize": Translator("qX -> Y", _dequantise),
    "Int8Relu": Translator("qX -> qY", _relu),
    **_RECTIFIABLE,
    **{
        f"{name}Relu": Translator(each.signature, partial(_then_relu, each.translate))
        for name, each in _RECTIFIABLE.items()
    },
    **{f"Int8{name}": _of_floats(name) for name in _MOVES + _FUNCTIONS},
    "Int8FCPackWeight": Translator("W b? -> qW qb?", _pack_weight),
}

# Caffe2 has these only as fake operators.
FUSED = {
    "Int8Swish": Translator("qX -> qY", _swish),
    "TanhInt8Quantize": _quantising("TanhInt8Quantize"),
    "LayerNormInt8Quantize": Translator("X gamma? beta? -> qY _mean? _std?", _layer_norm),
}
