"""Cases of ONNX Runtime's fused operators."""

from functools import partial
from typing import Any

import numpy as np

from fakelowp.operators.composites.cases import rotations, simple
from fakelowp.operators.quantised.cases import codes, grid
from fakelowp.operators.windows.cases import any_window
from fakelowp.strategies.sketch import Drawn, Sketch, cases

_DOMAIN = "com.microsoft."


def _case(*names: str) -> Any:
    """Registers a function of the name and a sketch, which gives the inputs and the attributes."""

    def build(draw: Any, name: str, s: Sketch) -> None:
        inputs, attributes = draw(name, s)
        s.add(_DOMAIN + name, inputs, (), **attributes)

    return lambda draw: cases.update({_DOMAIN + name: partial(build, draw, name) for name in names})


def _maybe(s: Sketch, label: str, *shape: int) -> Drawn | None:
    return s.addend(label, shape) if s.rarely(f"has {label}") else None


def _tokens(s: Sketch) -> Drawn:
    batch, length = s.sizes({"length": (1, 16, 33)}, batch=2, length=5)
    width = s.real_size("width", (384, 768, 1024)) if s.room else s.size("width", 2, 65)
    return s.data("x", (batch, length, width))


simple(_DOMAIN + "Gelu")
simple(_DOMAIN + "QuickGelu", alpha=(None, 1.0))


@_case("BiasGelu", "FastGelu")
def _gelu(name: str, s: Sketch) -> Any:
    x = _tokens(s)
    return [x, s.addend("b", x.shape[2:]) if name == "BiasGelu" or s.rarely("bias") else None], {}


@cases("SimplifiedLayerNormalization")
def _rms_norm(s: Sketch) -> None:
    x, axis = _tokens(s), s.pick("axis", (-1, -1, 1))
    s.add("SimplifiedLayerNormalization", [x, s.parameter("scale", x.shape[axis:])], x.shape, axis=axis)


@_case("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_norm(name: str, s: Sketch) -> Any:
    x = _tokens(s)
    shifts = [_maybe(s, label, x.shape[2]) for label in ("beta", "bias")["Simplified" in name :]]
    return [x, s.data("skip", x.shape), s.parameter("gamma", x.shape[2:]), *shifts], {"epsilon": 1e-3}


@_case("EmbedLayerNormalization")
def _embed(name: str, s: Sketch) -> Any:
    (batch, length), width = s.sizes(batch=2, length=5), s.size("width", 2, 33)
    words, segments = (
        s.feed(label, s.integers(label, (batch, length), 5, np.int32)) for label in ("words", "segments")
    )
    tables = [s.parameter(f"{label}_table", (5, width)) for label in ("word", "place", "segment")]
    inputs = [words, segments, *tables, s.parameter("gamma", (width,)), s.addend("beta", (width,))]
    return [*inputs, _mask(s, batch, length, ("rows",))], {"epsilon": 1e-3, "also": ("lengths", "sum")}


@_case("FusedMatMul")
def _matmul(name: str, s: Sketch) -> Any:
    batch, rows, terms, columns = s.sizes(batch=3, rows=5, terms=65, columns=9)
    inputs, attributes = [], s.attributes(alpha=(None, 0.125, 0.3, 2.0))
    for side, shape in (("A", (rows, terms)), ("B", (terms, columns))):
        swaps, inside = s.rarely(f"trans{side}"), s.rarely(f"transBatch{side}", 4)
        first, second = shape[::-1] if swaps else shape
        inputs.append(s.data(side, (first, batch, second) if inside else (batch, first, second)))
        attributes |= {f"trans{side}": int(swaps), f"transBatch{side}": int(inside)}
    return inputs, attributes


@_case("FusedGemm")
def _gemm(name: str, s: Sketch) -> Any:
    rows, terms, columns = s.sizes(rows=5, terms=65, columns=9)
    inputs = [s.data("x", (rows, terms)), s.parameter("w", (columns, terms), 0.25), _maybe(s, "b", columns)]
    activation = s.pick("activation", ("Relu", "Tanh", "LeakyRelu"))
    return inputs, {
        "transB": 1,
        "activation": activation,
        "activation_alpha": 0.25 if activation == "LeakyRelu" else None,
    }


@_case("FusedConv")
def _conv(name: str, s: Sketch) -> Any:
    x, filters = s.data("x", s.shape((4,), most=5)), s.size("filters", most=5)
    window = any_window(s, x)
    inputs = [
        x,
        s.parameter("w", (filters, x.shape[1], *window["kernel_shape"]), 0.25),
        _maybe(s, "b", filters),
    ]
    activation, parameters = s.pick(
        "activation", (("Relu", None), ("Clip", (0.0, 1.5)), ("HardSigmoid", (0.25, 0.5)))
    )
    return inputs, {"activation": activation, "activation_params": parameters, **window}


def _mask(s: Sketch, batch: int, keys: int, kinds: tuple[str, ...] = ("", "ends", "rows")) -> Drawn | None:
    ends, kind = s.integers("ends", (batch,), keys, np.int32) + 1, s.pick("mask", kinds)
    return (
        s.feed("mask", np.int32(np.arange(keys) < ends[:, None]) if kind == "rows" else ends)
        if kind
        else None
    )


@_case("Attention", "MultiHeadAttention", "QAttention")
def _attention(name: str, s: Sketch) -> Any:
    batch, length, heads, size = s.sizes(batch=2, length=5, heads=3, size=9)
    width, past = heads * size, s.pick("past", (0, 0, 3))
    how = {"num_heads": heads, **s.attributes(unidirectional=(None, 1), scale=(None, None, 0.3))}
    mask, bias = _mask(s, batch, past + length), s.addend("b", (3 * width,))
    if name == "QAttention":
        x_scale, x_zero = grid(s, "x", "uint8", scale=2**-7)
        w_scale, w_zero = grid(s, "w", "uint8", scale=2**-10)
        x = s.feed("x", codes(s, "x", (batch, length, width), "uint8"))
        w = s.weight("w", codes(s, "w", (width, 3 * width), "uint8"))
        pasts = s.data("past", (2, batch, heads, past, size)) if past else None
        return [x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, pasts], how | {"also": ("present",)}
    x, scores = s.data("x", (batch, length, width)), None
    if not past and s.rarely("has a bias for the scores"):
        scores = s.weight("scores", (s.integers("scores", (1, heads, length, length), 9) / 4).astype(s.dtype))
    if name == "Attention":
        pasts = s.data("past", (2, batch, heads, past, size)) if past else None
        return [x, s.parameter("w", (width, 3 * width), 0.25), bias, mask, pasts, scores], how | {
            "also": ("present",)
        }
    both = [s.data(label, (batch, heads, past, size)) for label in ("past_key", "past_value") if past]
    return [x, s.data("k", x.shape), s.data("v", x.shape), bias, mask, scores, *both], how | {
        "also": ("key", "value")
    }


@_case("GroupQueryAttention")
def _group_query(name: str, s: Sketch) -> Any:
    length, heads, share = s.sizes(length=5, heads=2, share=2)
    past, size = s.pick("past", (0, 0, 4)), 16
    batch = s.size("batch", most=2) if length == 1 or not past else 1
    widths = [heads * share * size, heads * size, heads * size]
    qkv = [
        s.data(label, (batch, length, width))
        for label, width in zip("qkv", [sum(widths)] if s.rarely("packed", 3) else widths, strict=False)
    ]
    pasts = [
        s.data(label, (batch, heads, past, size)) if past else None for label in ("past_key", "past_value")
    ]
    last = past + length - 1 - np.arange(batch, dtype=np.int32) * bool(past)
    inputs = (
        [*qkv, None, None][:3]
        + pasts
        + [s.constant("last", last), s.constant("total", past + length, np.int32)]
    )
    how = s.attributes(
        do_rotary=(None, 1),
        rotary_interleaved=(None, 1),
        local_window_size=(None, None, 2),
        softcap=(None, None, 2.0),
    )
    inputs += rotations(s, 16, size) if how["do_rotary"] else []
    return inputs, how | {"num_heads": heads * share, "kv_num_heads": heads, "also": ("key", "value")}


def _blocks(s: Sketch, rows: int, blocks: int, bits: int) -> list[Drawn | None]:
    """Scales, and perhaps packed zero points."""
    zeros = (
        s.constant("zeros", codes(s, "zeros", (rows, -(-blocks * bits // 8)), "uint8"))
        if s.rarely("has zeros")
        else None
    )
    return [
        s.constant("scales", (1 + s.integers("scales", (rows, blocks), 8)) / 2 ** (bits + 3), s.dtype),
        zeros,
    ]


@_case("MatMulNBits")
def _matmul_bits(name: str, s: Sketch) -> Any:
    x = _tokens(s)
    columns = s.size("columns", most=17)
    bits = s.pick("bits", (4, 4, 8))
    block = s.pick("block", (16, 32))
    blocks = -(-x.shape[2] // block)
    w = s.constant("w", codes(s, "w", (columns, blocks, block * bits // 8), "uint8"))
    inputs = [x, w, *_blocks(s, columns, blocks, bits), None, _maybe(s, "b", columns)]
    return inputs, {"K": x.shape[2], "N": columns, "bits": bits, "block_size": block}


@_case("GatherBlockQuantized")
def _gather_blocks(name: str, s: Sketch) -> Any:
    (rows, blocks, count), bits = s.sizes(rows=5, blocks=3, count=5), s.pick("bits", (4, 8))
    table = s.constant("table", codes(s, "table", (rows, blocks * 2 * bits), "uint8"))
    return [
        table,
        s.feed("indices", s.integers("indices", (2, count), rows)),
        *_blocks(s, rows, blocks, bits),
    ], {"bits": bits, "block_size": 16}


@_case("MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QGemm")
def _integer_matmul(name: str, s: Sketch) -> Any:
    rows, terms, columns = s.sizes(rows=5, terms=65, columns=9)
    w = s.weight("w", codes(s, "w", (terms, columns), "uint8"))
    w_grid = grid(s, "w", "uint8", (columns,) * s.rarely("by column"), 2**-9)
    bias = s.constant(
        "b", s.integers("b", (columns,), 4000) - 2000, np.int32 if name == "QGemm" else np.float32
    )
    if name == "DynamicQuantizeMatMul":
        return [s.feed("x", s.values("x", (rows, terms), dtype=np.float32)), w, *w_grid, bias], {}
    x, x_grid = s.feed("x", codes(s, "x", (rows, terms), "uint8")), grid(s, "x", "uint8", scale=0.0371)
    if name == "QGemm":
        return [x, *x_grid, w, *w_grid, bias, *grid(s, "y", "uint8", scale=0.3)], s.attributes(
            alpha=(None, 0.5)
        )
    return [x, w, x_grid[0], w_grid[0], x_grid[1], w_grid[1], bias], {}


_ON_CODES = ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "Concat")


@_case(*(f"QLinear{op}" for op in _ON_CODES))
def _between_codes(name: str, s: Sketch) -> Any:
    op, shape, dtype = name.removeprefix("QLinear"), s.shape((4,), most=5), s.pick("codes", ("uint8", "int8"))
    inputs = []
    for label, scale in (("a", 0.0371), ("b", 0.0113))[: 1 + (op in ("Add", "Mul", "Concat"))]:
        inputs += [s.feed(label, codes(s, label, shape, dtype)), *grid(s, label, dtype, scale=scale)]
    result = [*grid(s, "y", dtype, scale=0.0523)]
    if op == "Softmax":  # the only grid that the quantiser gives it
        result = [s.constant("y_scale", 2**-8, np.float32), s.constant("y_zero", np.iinfo(dtype).min, dtype)]
    own = {
        "Softmax": {"opset": 13},
        "Concat": {"axis": 1},
        "AveragePool": {"kernel_shape": (1, min(shape[3], 3))},
    }
    return result + inputs if op == "Concat" else inputs + result, own.get(op, {})
