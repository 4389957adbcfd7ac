"""Int8 operators."""

from fakelowp.errors import Error
from fakelowp.frontends.caffe2.blobs import parameter_names
from fakelowp.frontends.caffe2.draft import Site, Translator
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


def _fully_connected(site: Site) -> None:
    x_parameters, w_parameters = (site.quantised(name)[1:] for name in site.inputs[:2])
    bias = site.inputs[2]
    b_parameters = () if site.dtype(bias).kind == "f" else site.quantised(bias)[1:]
    x, w, b, shape = dense_operands(site)
    inputs = (x, *x_parameters, w, *w_parameters, *site.output_quantisation(), b, *b_parameters)
    engine = "DNNLOWP" if site.op.engine.startswith("DNNLOWP") else ""
    site.finish_as(shape, matrix_shape(shape), "Int8FC", *inputs, engine=engine)


def _pack_weight(site: Site) -> None:
    blobs = site.outputs
    if len(blobs) > len(site.inputs) or (len(blobs) == 2 and "in_scale" not in site.arguments):
        raise Error("a quantised bias needs a bias as the second input, and the argument 'in_scale'")
    outputs = [name for blob in blobs for name in (blob, *parameter_names(blob))]
    site.draft.quantised.update(blobs)
    site.emit(
        "Int8FCPackWeight", site.inputs[: len(blobs)], outputs, in_scale=site.arguments.number("in_scale", 1)
    )


OPERATORS = {
    "Int8Quantize": _quantising("Int8Quantize"),
    "Int8Dequantize": Translator("qX -> Y", _dequantise),
    "Int8Relu": Translator("qX -> qY", _relu),
    "Int8FC": Translator("qX qW b -> qY", _fully_connected),
    "Int8FCPackWeight": Translator("W b? -> qW qb?", _pack_weight),
}

# Caffe2 has these only as fake operators.
FUSED = {
    "Int8Swish": Translator("qX -> qY", _swish),
    "TanhInt8Quantize": _quantising("TanhInt8Quantize"),
    "LayerNormInt8Quantize": Translator("X gamma? beta? -> qY _mean? _std?", _layer_norm),
}
