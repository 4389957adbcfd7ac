"""Nets of several operators: small models, and the chains that compilers fuse or fold."""

from functools import cache, partial
from typing import Any

import numpy as np

from fakelowp.operators.activations.cases import per_channel
from fakelowp.operators.elementwise.cases import binary
from fakelowp.operators.embeddings.cases import sparse_lengths
from fakelowp.operators.int8 import cases as int8
from fakelowp.operators.movement.cases import any_reshape, any_transpose, permute, reshape_to, swap_last_axes
from fakelowp.operators.normalisation.cases import ROW_RANKS, batch_norm, caffe2_layer_norm
from fakelowp.operators.products.cases import fully_connected, weight_scale
from fakelowp.operators.windows.cases import conv, convolve
from fakelowp.records import Trait, record_of
from fakelowp.strategies.sketch import NEVER, Builder, Drawn, Layer, Sketch, cases, nets
from fakelowp.strategies.values import Shape

# Real models are mostly made of these, and so are the patterns that compilers fuse.
_COMMON = ("Add", "Mul", "Relu", "MatMul", "Gemm", "Conv", "Transpose", "Reshape")
_PATTERNS = ("MulAdd", "MulAdd", "MatMulAdd", "ConvBatchNorm", "SkipConnection", "Shuffle", "Shuffle")
_MOST_ELEMENTS = 2048
# These are too big, or have Caffe2's own operators, one of which rules a graph out on most backends.
_NOT_IN_GRAPHS = (
    "LayerNormAffine",
    "MLP",
    "ResidualBlock",
    "Int8MLP",
    "Int8FCChain",
    "QuantizeDequantize",
    "TanhQuantize",
    "LayerNormQuantize",
)


def _layer(name: str, s: Sketch, x: Drawn) -> Drawn:
    layer: Any = cases.all[name]
    return layer.apply(s, x)


def _mlp(s: Sketch, x: Drawn) -> Drawn:
    for layer in range(s.pick("layers", (1, 2, 2, 3))):
        with s.scope(f"layer{layer}"):
            x = fully_connected(s, x)
            x = _layer(s.pick("activation", ("Relu", "Relu", "Relu", "Sigmoid", "Tanh", "Swish")), s, x)
    return x


def _residual_block(s: Sketch, x: Drawn) -> Drawn:
    y = x
    for layer in range(2):
        with s.scope(f"layer{layer}"):
            kernel = s.pick("kernel", (1, 3))
            y = convolve(s, y, x.shape[1], kernel_shape=(kernel,) * 2, pads=(kernel // 2,) * 4)
            y = batch_norm(s, y)
            y = _layer("Relu", s, s.add("Add", [y, x], x.shape) if layer else y)
    return y


def _dlrm(s: Sketch) -> Drawn:
    """Dense features and pooled embeddings, their pairwise dot products, and an MLP on top."""
    batch, width = s.size("batch", most=9), 2 * s.size("half width", most=17)
    with s.scope("bottom"):
        dense = s.data("dense", (batch, s.size("features", most=33)))
        w = s.parameter("w", (width, dense.shape[1]), weight_scale(dense.shape[1]))
        dense = _layer(
            "Relu", s, s.add("Gemm", [dense, w, s.addend("b", (width,))], (batch, width), transB=1)
        )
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


def _scale_and_shift(s: Sketch, x: Drawn, shape: Shape) -> Drawn:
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


def _conv_batch_norm(s: Sketch, x: Drawn) -> Drawn:
    with s.scope("folded", constants=not s.rarely("may read inputs", 6)):
        return batch_norm(s, conv(s, x))


def _channel_scale_shift(s: Sketch, x: Drawn) -> Drawn:
    with s.scope("folded", constants=True):
        x = batch_norm(s, x) if s.rarely("batch norm") else conv(s, x)
    return _scale_and_shift(s, x, per_channel(x))


def _layer_norm_affine(s: Sketch, x: Drawn) -> Drawn:
    with s.scope("norm", constants=True):
        y = caffe2_layer_norm(s, x, affine=s.rarely("may be affine already", 4))
    return _scale_and_shift(s, y, x.shape[s.nodes[-1].attributes["axis"] :])


def _matmul_add(s: Sketch, x: Drawn) -> Drawn:
    (rows, terms), columns = x.shape, s.size("columns", most=33)
    product = s.add("MatMul", [x, s.parameter("w", (terms, columns), weight_scale(terms))], (rows, columns))
    bias = s.values("b", (columns,), role="addend")
    bias = np.tile(bias, (rows, 1)) if s.rarely("equal rows", 3) else bias
    return s.add("Add", [product, s.weight("b", bias)], product.shape)


def _multiply_add(s: Sketch, x: Drawn) -> Drawn:
    for op in ("Mul", "Add"):
        with s.scope(op.lower()):
            x = binary(op, s, x)
    return x


def _constant_branch(s: Sketch, x: Drawn) -> Drawn:
    with s.scope("branch", constants=True):
        folded = binary(s.pick("operator", ("Add", "Mul", "Div")), s, s.parameter("a", x.shape))
        if after := s.pick("then", (None, "Sigmoid", "Tanh", "Relu")):
            folded = _layer(after, s, folded)
    return s.add(s.pick("join", ("Add", "Mul")), [x, folded], folded.shape)


def _skip_connection(s: Sketch, x: Drawn) -> Drawn:
    branch = _layer(s.pick("activation", ("Relu", "Relu", "Relu", "Sigmoid", "Tanh", "Gelu")), s, x)
    return s.add(s.pick("join", ("Add", "Mul")), [x, branch], x.shape)


def _shuffle(s: Sketch, x: Drawn) -> Drawn:
    """As when attention's heads are merged."""
    return any_reshape(s, any_transpose(s, x))


def _channels_last(s: Sketch, x: Drawn) -> Drawn:
    x = permute(s, x, (0, 3, 1, 2))
    return permute(s, batch_norm(s, x) if s.rarely("batch norm") else conv(s, x), (0, 2, 3, 1))


def _through_int8(before: str | None, s: Sketch, x: Drawn) -> Drawn:
    if before:
        x = caffe2_layer_norm(s, x, affine=False) if before == "LayerNorm" else s.add(before, [x], x.shape)
    return int8.dequantise(s, int8.quantise(s, x))


def _int8_swish(s: Sketch) -> int8.Quantised:
    x = int8.dequantise(s, int8.codes(s))
    return int8.quantise(s, s.add("Swish", [x], x.shape))


def _int8_mlp(s: Sketch, x: Drawn) -> Drawn:
    scale = s.pick("scale", (2**-5, 0.0371))
    q = int8.quantise(s, x, scale=scale)
    with s.scope("fc"):
        q = int8.fully_connected(s, q, scale)
    return int8.dequantise(s, int8.relu(s, q) if s.rarely("relu") else q)


def _int8_fc_chain(s: Sketch) -> Drawn | int8.Quantised:
    x = int8.dequantise(s, int8.int8_fc(s))
    with s.scope("then"):
        return _layer("Relu", s, x) if s.pick("relu", (False, True)) else int8.quantise(s, x)


@cache
def _layers_for(rank: int) -> list[str]:
    layers = {name: each for name, each in sorted(cases.all.items()) if isinstance(each, Layer)}
    usable = [
        name for name in layers if name not in _NOT_IN_GRAPHS and Trait.OWN not in record_of(name).traits
    ]
    return [name for name in (*(_COMMON + _PATTERNS) * 5, *usable) if rank in layers[name].ranks]


def _random_graph(s: Sketch) -> None:
    """Chains any of the layers, with branches and shared tensors."""
    s.data("x", s.shape((1, 2, 2, 2, 3, 3, 4, 4, 4), most=33))
    for step in range(s.pick("steps", (1, 2, 3, 3, 4, 4, 5, 6))):
        with s.scope(f"n{step}"):
            usable = [
                each for each in s.floats if each.size <= max(_MOST_ELEMENTS, s.room // 4) and each.rank < 6
            ]
            if s.pick("present", (False, *[True] * 15)) or not s.nodes:
                x = usable[-1 - s.pick("reads", (0, 0, 0, 0, 0, *range(min(len(usable), 4))))]
                _layer(s.pick("operator", _layers_for(x.rank)), s, x)
    # A compiler must not fuse away a tensor that is also an output.
    if s.rarely("exposes a tensor", 4):
        s.exposed.append(s.nodes[s.pick("exposed", range(len(s.nodes)))].name)


_NETS: dict[str, Builder] = {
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
    "Int8FCChain": _int8_fc_chain,
    "Graph": _random_graph,
}
cases.update(_NETS)
nets.update(_NETS)
# `probe` only tests these. They show a backend that fuses operators, or keeps fp32 between them.
PROBED_NETS = ("MLP", "ResidualBlock")
