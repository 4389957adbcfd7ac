"""Nets of several operators: small models, and the chains that compilers fuse or fold."""

from functools import partial

import numpy as np

from fakelowp.strategies.builders import quantized
from fakelowp.strategies.builders.elementwise import binary, per_channel, unary
from fakelowp.strategies.builders.embeddings import sparse_lengths
from fakelowp.strategies.builders.movement import (
    any_reshape,
    any_transpose,
    permute,
    reshape_to,
    swap_last_axes,
)
from fakelowp.strategies.builders.normalization import ROW_RANKS, batch_norm, caffe2_layer_norm
from fakelowp.strategies.builders.products import fully_connected, weight_scale
from fakelowp.strategies.builders.windows import conv, convolve
from fakelowp.strategies.sketch import NEVER, Builder, Layer, Sketch, Tensor
from fakelowp.strategies.values import Shape


def _mlp(s: Sketch, x: Tensor) -> Tensor:
    for layer in range(s.pick("layers", (1, 2, 2, 3))):
        with s.scope(f"layer{layer}"):
            x = fully_connected(s, x)
            x = unary(s.pick("activation", ("Relu", "Relu", "Relu", "Sigmoid", "Tanh", "Swish")), s, x)
    return x


def _residual_block(s: Sketch, x: Tensor) -> Tensor:
    y = x
    for layer in range(2):
        with s.scope(f"layer{layer}"):
            kernel = s.pick("kernel", (1, 3))
            y = convolve(s, y, x.shape[1], kernel_shape=(kernel,) * 2, pads=(kernel // 2,) * 4)
            y = batch_norm(s, y)
            y = unary("Relu", s, s.add("Add", [y, x], x.shape) if layer else y)
    return y


def _dlrm(s: Sketch) -> Tensor:
    """Dense features and pooled embeddings, their pairwise dot products, and an MLP on top."""
    batch, width = s.size("batch", most=9), 2 * s.size("half width", most=17)
    with s.scope("bottom"):
        dense = s.data("dense", (batch, s.size("features", most=33)))
        w = s.parameter("w", (width, dense.shape[1]), weight_scale(dense.shape[1]))
        dense = unary("Relu", s, s.add("Gemm", [dense, w, s.addend("b", (width,))], (batch, width), transB=1))
    features = [dense]
    for table in range(s.pick("tables", (1, 2, 3))):
        with s.scope(f"table{table}"):
            features.append(sparse_lengths(s, shape=(batch, width)))
    count = len(features)
    with s.scope("pairs"):
        stacked = s.add("Concat", features, (batch, count * width), axis=1)
        stacked = reshape_to(s, stacked, (batch, count, width))
        products = s.add("MatMul", [stacked, swap_last_axes(s, stacked)], (batch, count, count))
        products = s.add("Flatten", [products], (batch, count * count))
    with s.scope("top"):
        return _mlp(s, s.add("Concat", [dense, products], (batch, width + count * count), axis=1))


def _scale_and_shift(s: Sketch, x: Tensor, shape: Shape) -> Tensor:
    chains = (
        ("Mul",),
        ("Add",),
        ("Mul", "Add"),
        ("Mul", "Add"),
        ("Mul", "Add"),
        ("Add", "Mul"),
        ("Sub", "Div"),
    )
    for op in s.pick("operators", chains):
        with s.scope(op.lower(), constants=not s.rarely(f"{op} may read an input", 6)):
            x = s.add(op, [x, s.parameter("b", shape)], x.shape)
    return x


def _conv_batch_norm(s: Sketch, x: Tensor) -> Tensor:
    with s.scope("folded", constants=not s.rarely("may read inputs", 6)):
        return batch_norm(s, conv(s, x))


def _channel_scale_shift(s: Sketch, x: Tensor) -> Tensor:
    with s.scope("folded", constants=True):
        x = batch_norm(s, x) if s.rarely("batch norm") else conv(s, x)
    return _scale_and_shift(s, x, per_channel(x))


def _layer_norm_affine(s: Sketch, x: Tensor) -> Tensor:
    with s.scope("norm", constants=True):
        y = caffe2_layer_norm(s, x, affine=s.rarely("may be affine already", 4))
    return _scale_and_shift(s, y, x.shape[s.nodes[-1].attributes["axis"] :])


def _matmul_add(s: Sketch, x: Tensor) -> Tensor:
    (rows, terms), columns = x.shape, s.size("columns", most=33)
    product = s.add("MatMul", [x, s.parameter("w", (terms, columns), weight_scale(terms))], (rows, columns))
    bias = s.values("b", (columns,), role="addend")
    bias = np.tile(bias, (rows, 1)) if s.rarely("equal rows", 3) else bias
    return s.add("Add", [product, s.weight("b", bias)], product.shape)


def _multiply_add(s: Sketch, x: Tensor) -> Tensor:
    for op in ("Mul", "Add"):
        with s.scope(op.lower()):
            x = binary(op, s, x)
    return x


def _constant_branch(s: Sketch, x: Tensor) -> Tensor:
    with s.scope("branch", constants=True):
        folded = binary(s.pick("operator", ("Add", "Mul", "Div")), s, s.parameter("a", x.shape))
        if after := s.pick("then", (None, "Sigmoid", "Tanh", "Relu")):
            folded = unary(after, s, folded)
    return s.add(s.pick("join", ("Add", "Mul")), [x, folded], folded.shape)


def _skip_connection(s: Sketch, x: Tensor) -> Tensor:
    branch = unary(s.pick("activation", ("Relu", "Relu", "Relu", "Sigmoid", "Tanh", "Gelu")), s, x)
    return s.add(s.pick("join", ("Add", "Mul")), [x, branch], x.shape)


def _shuffle(s: Sketch, x: Tensor) -> Tensor:
    """As when attention's heads are merged."""
    return any_reshape(s, any_transpose(s, x))


def _channels_last(s: Sketch, x: Tensor) -> Tensor:
    x = permute(s, x, (0, 3, 1, 2))
    return permute(s, batch_norm(s, x) if s.rarely("batch norm") else conv(s, x), (0, 2, 3, 1))


def _through_int8(before: str | None, s: Sketch, x: Tensor) -> Tensor:
    if before:
        x = caffe2_layer_norm(s, x, affine=False) if before == "LayerNorm" else s.add(before, [x], x.shape)
    return quantized.dequantize(s, quantized.quantize(s, x))


def _int8_swish(s: Sketch) -> quantized.Quantized:
    x = quantized.dequantize(s, quantized.codes(s))
    return quantized.quantize(s, s.add("Swish", [x], x.shape))


def _int8_mlp(s: Sketch, x: Tensor) -> Tensor:
    scale = s.pick("scale", (2**-5, 0.0371))
    q = quantized.quantize(s, x, scale=scale)
    with s.scope("fc"):
        q = quantized.fully_connected(s, q, scale)
    return quantized.dequantize(s, quantized.relu(s, q) if s.rarely("relu") else q)


BUILDERS: dict[str, Builder] = {
    "MLP": Layer(_mlp, (2,), -1, NEVER, 130),
    "ResidualBlock": Layer(_residual_block, (4,), -1, NEVER, 9),
    "DLRM": _dlrm,
    "ConvBatchNorm": Layer(_conv_batch_norm, (4,), None, NEVER, 17),
    "ChannelScaleShift": Layer(_channel_scale_shift, (4,), None, NEVER, 17),
    "ChannelsLast": Layer(_channels_last, (4,), None, NEVER, 17),
    "LayerNormAffine": Layer(_layer_norm_affine, ROW_RANKS, -1, NEVER, 130),
    "MatMulAdd": Layer(_matmul_add, (2,), -1, NEVER, 130),
    "MulAdd": Layer(_multiply_add),
    "SkipConnection": Layer(_skip_connection),
    "Shuffle": Layer(_shuffle, (2, 3, 3, 4), empty=NEVER, most=65),
    "ConstantBranch": Layer(_constant_branch, empty=NEVER, most=130),
    "QuantizeDequantize": Layer(partial(_through_int8, None)),
    "TanhQuantize": Layer(partial(_through_int8, "Tanh")),
    "LayerNormQuantize": Layer(partial(_through_int8, "LayerNorm"), ROW_RANKS, -1, NEVER, 130),
    "DequantizeSwishQuantize": _int8_swish,
    "Int8MLP": Layer(_int8_mlp, (2,), -1, NEVER, 130),
}
