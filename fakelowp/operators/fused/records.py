"""Bodies of ONNX Runtime's fused operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fakelowp.errors import Error, Unsupported
from fakelowp.graph.builder import Builder
from fakelowp.operators.bodies import Body, chosen, composite, part, reshaped
from fakelowp.operators.quantised.records import (
    CODES,
    EXACT,
    FROM_CODES,
    QLINEAR,
    TO_CODES,
    WIDE,
    along,
    centred,
    decoded,
    dynamic_product,
    encoded,
    product,
    requantised,
    to_floats,
)
from fakelowp.records import Role, Trait

DATA, INDEX = Role.DATA, Role.INDEX
_SUMS = Trait.COMPUTES | Trait.SUMS
_UNKNOWN_SHAPE: dict[str, Any] = {"shapes": lambda *_, **__: []}


def _fused(name: str, traits: Trait = Trait.COMPUTES, **facts: Any) -> Callable[[Body], Body]:
    return composite(f"com.microsoft.{name}", traits, **facts)


def _biased(b: Builder, x: str, bias: str) -> str:
    return b("Add", x, bias, step="biased") if bias else x


_fused("Gelu")(lambda b, x: b("Gelu", x, step="gelu"))
_fused("BiasGelu")(lambda b, x, bias: b("Gelu", _biased(b, x, bias), step="gelu"))
_fused("FastGelu")(lambda b, x, bias="": b("Gelu", _biased(b, x, bias), approximate="tanh", step="gelu"))
_fused("QuickGelu")(lambda b, x, *, alpha=1.702: b("Swish", x, alpha=alpha, step="swish"))


@composite("SimplifiedLayerNormalization", _SUMS, ignores=("stash_type",), results=("data", "statistic"))
def _rms_norm(b: Builder, x: str, scale: str, *, axis: int = -1, epsilon: float = 1e-5) -> tuple[str, str]:
    mean_square = b("ReduceMean", b("Mul", x, x), range(axis, b.rank(x) if axis >= 0 else 0))
    inverse = b("Reciprocal", b("Sqrt", b("Add", mean_square, epsilon)))
    return b("RMSNormalization", x, scale, axis=axis, epsilon=epsilon, step="norm"), inverse


_SKIP: dict[str, Any] = {"results": ("data", "statistic", "statistic", "data")}


@_fused("SkipLayerNormalization", _SUMS, **_SKIP)
def _skip_norm(
    b: Builder, x: str, skip: str, gamma: str, beta: str = "", bias: str = "", *, epsilon: float = 1e-12
) -> list[str]:
    total = _biased(b, b("Add", x, skip, step="sum"), bias)
    return [*b.several(3, "LayerNormalization", total, gamma, beta, epsilon=epsilon, step="norm"), total]


@_fused("SkipSimplifiedLayerNormalization", _SUMS, **_SKIP)
def _skip_rms_norm(
    b: Builder, x: str, skip: str, gamma: str, bias: str = "", *, epsilon: float = 1e-12
) -> list[str]:
    total = _biased(b, b("Add", x, skip, step="sum"), bias)
    y, inverse = _rms_norm(b, total, gamma, epsilon=epsilon)
    return [y, b("Expand", 0, b("Shape", inverse)), inverse, total]


@_fused(
    "EmbedLayerNormalization",
    _SUMS,
    ignores=("mask_index_type",),
    roles=(INDEX, INDEX, *[DATA] * 5, INDEX),
    results=("data", "int32", "data"),
    **_UNKNOWN_SHAPE,
)
def _embed(b: Builder, *inputs: str, epsilon: float = 1e-12) -> list[str]:
    words, segments, word_table, place_table, segment_table, gamma, beta, mask, places = (*inputs, "", "")[:9]
    places = places or b.host(lambda ids: np.arange(ids.shape[1]), words)
    lookups = (word_table, words), (place_table, places), (segment_table, segments)
    total = b("Sum", *(b("Gather", *pair) for pair in lookups if all(pair)), step="sum")
    lengths = b.host(lambda ids: (ids * bool(mask)).sum(axis=1, dtype=np.int32), mask or words)
    return [b("LayerNormalization", total, gamma, beta, epsilon=epsilon, step="norm"), lengths, total]


@_fused("FusedMatMul", _SUMS, **_UNKNOWN_SHAPE)
def _matmul(
    b: Builder,
    x: str,
    w: str,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> str:
    def arranged(operand: str, swaps: int, batch_is_inside: int) -> str:
        axes = list(range(b.rank(operand)))
        axes = [*axes[1:-1], 0, axes[-1]] if batch_is_inside else axes
        return b("Transpose", operand, perm=(*axes[:-2], *axes[-2:][:: -1 if swaps else 1]))

    x, w = arranged(x, transA, transBatchA), arranged(w, transB, transBatchB)
    if abs(alpha) < 1 and b.is_narrow:  # a kernel scales its accumulator before that could overflow
        return b("MatMul", b("Mul", x, alpha, step="scaled"), w, step="product")
    return b("Mul", b("MatMul", x, w, step="product"), alpha)


def _activated(b: Builder, x: str, activation: str, parameters: Sequence[float]) -> str:
    if activation == "Clip":
        return b("Clip", x, *parameters)
    plain = dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ())
    sloped = dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",))
    names = chosen("activation", activation, plain | sloped | {"HardSigmoid": ("alpha", "beta")})
    return b(activation, x, step="activated", **dict(zip(names, parameters, strict=False)))


@_fused("FusedGemm", _SUMS, ignores=("activation_gamma",), **_UNKNOWN_SHAPE)
def _gemm(b: Builder, *inputs: str, activation: str, **how: Any) -> str:
    parameters = [how.pop(name) for name in ("activation_alpha", "activation_beta") if name in how]
    return _activated(b, b("Gemm", *inputs, step="product", **how), activation, parameters)


@_fused("FusedConv", _SUMS, **_UNKNOWN_SHAPE)
def _conv(
    b: Builder, *inputs: str, activation: str = "", activation_params: Sequence[float] = (), **window: Any
) -> str:
    y = _biased(b, b("Conv", *inputs[:3], step="product", **window), "".join(inputs[3:]))
    return _activated(b, y, activation, activation_params) if activation else y


def _by_head(b: Builder, x: str, heads: int) -> str:
    return b("Transpose", b("Reshape", x, [0, 0, heads, -1]), perm=(0, 2, 1, 3))


def _attend(b: Builder, *inputs: str, scale: float = 0, **how: Any) -> list[str]:
    """From heads that are apart, to a result whose heads are joined, and the keys and values so far."""
    y, *present = b.several(3, "Attention", *inputs, scale=scale or None, step="attention", **how)
    return [b("Reshape", b("Transpose", y, perm=(0, 2, 1, 3)), [0, 0, -1]), *present]


def _padding(mask: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Which scores a mask leaves out. A vector has each row's end, and then perhaps its start."""
    batch, places = len(keys[0]), np.arange(sum(each.shape[2] for each in keys))
    if mask.shape in ((batch,), (2 * batch,)):
        starts = mask[batch:, None] if mask.size > batch else 0
        mask = (starts <= places) & (places < mask[:batch, None])
    if mask.ndim not in (2, 3):
        raise Unsupported(f"it has a mask of shape {list(mask.shape)}, which only GPU kernels take")
    return (mask <= 0).reshape(batch, 1, -1, mask.shape[-1])


def _masked(
    b: Builder,
    qkv: Sequence[str],
    mask: str,
    bias: str,
    past: Sequence[str],
    *,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    scale: float = 0,
) -> list[str]:
    if mask:
        fill = b("Where", b.host(_padding, mask, qkv[1], *filter(None, past[:1])), mask_filter_value, 0)
        bias = _biased(b, fill, bias)
    return _attend(b, *qkv, bias, *past, is_causal=unidirectional, scale=scale)


def _self_attention(
    b: Builder,
    projected: str,
    mask: str,
    past: str,
    bias: str,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **how: Any,
) -> list[str]:
    parts = b.several(3, "Split", projected, qkv_hidden_sizes or "", axis=2, num_outputs=3)
    pasts = [b("Gather", past, np.array(at)) for at in (0, 1) if past]
    y, *present = _masked(b, [_by_head(b, each, num_heads) for each in parts], mask, bias, pasts, **how)
    return [y, b("Concat", *(b("Unsqueeze", each, [0]) for each in present), axis=0)]


_ATTENTION = _UNKNOWN_SHAPE | {
    "neutral": {"do_rotary": 0, "past_present_share_buffer": 0, "rotary_embedding_dim": 0}
}


@_fused("Attention", _SUMS, roles=(DATA, DATA, DATA, INDEX, DATA), **_ATTENTION)
def _attention(
    b: Builder,
    x: str,
    w: str,
    bias: str = "",
    mask: str = "",
    past: str = "",
    scores_bias: str = "",
    **how: Any,
) -> list[str]:
    return _self_attention(b, b("Gemm", x, w, bias, step="projected"), mask, past, scores_bias, **how)


@_fused("MultiHeadAttention", _SUMS, roles=(*[DATA] * 4, INDEX, DATA), **_UNKNOWN_SHAPE)
def _multi_head(
    b: Builder,
    query: str,
    key: str = "",
    value: str = "",
    bias: str = "",
    mask: str = "",
    scores_bias: str = "",
    past_key: str = "",
    past_value: str = "",
    *,
    num_heads: int,
    **how: Any,
) -> list[str]:
    if not value:
        raise Unsupported("its keys and values are packed, which only GPU kernels take")
    size = b.shape(query)[2]
    biases = [bias and part(b, bias, 0, *ends) for ends in ((0, size), (size, 2 * size), (2 * size,))]
    qkv = [
        x if b.rank(x) == 4 else _by_head(b, _biased(b, x, each), num_heads)
        for x, each in zip((query, key, value), biases, strict=True)
    ]
    return _masked(b, qkv, mask, scores_bias, (past_key, past_value), **how)


@_fused("RotaryEmbedding", roles=(DATA, INDEX, DATA), neutral={"is_packed_batching": 0, "scale": 1.0})
def _rotary(
    b: Builder,
    x: str,
    places: str,
    cos: str,
    sin: str,
    *,
    num_heads: int = 0,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
) -> str:
    shape = b.shape(x)
    if b.rank(places) < 2:  # that of the first token
        places = b("Add", places, np.tile(np.arange(shape[-2]), (shape[0], 1)))
    heads = (num_heads or shape[2] // (2 * b.shape(cos)[1])) if len(shape) == 3 else None
    how = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim, "num_heads": heads}
    return b("RotaryEmbedding", x, cos, sin, places, step="rotated", **how)


@_fused(
    "GroupQueryAttention",
    _SUMS,
    roles=(*[DATA] * 5, INDEX, INDEX, DATA, DATA, INDEX, DATA),
    ignores=("qk_norm_epsilon",),
    neutral={
        "causal": 1,
        "qk_output": 0,
        "sliding_window_cache": 0,
        "k_quant_type": "NONE",
        "v_quant_type": "NONE",
    },
    **_UNKNOWN_SHAPE,
)
def _group_query(
    b: Builder,
    query: str,
    key: str,
    value: str,
    past_key: str,
    past_value: str,
    last: str,
    total: str,
    cos: str = "",
    sin: str = "",
    given_places: str = "",
    bias: str = "",
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    smooth_softmax: int = 0,
    scale: float = 0,
    softcap: float = 0,
) -> list[str]:
    if smooth_softmax > 0:
        raise Unsupported("it has smooth_softmax")
    count, length, ends = b.shape(query)[1], b.value(total).item(), b.value(last).reshape(-1, 1) + 1
    heads = (num_heads, kv_num_heads, kv_num_heads)
    if key:
        q, k, v = map(partial(_by_head, b), (query, key, value), heads)
    else:
        q, k, v = b.several(3, "Split", _by_head(b, query, sum(heads)), heads, axis=1)
    places = (ends - count) * (count < length) + np.arange(count)  # a first prompt is padded on the right
    if not 0 <= places.min() <= places.max() < length:
        raise Error(f"seqlens_k does not suit {count} new tokens among {length}")
    if do_rotary:
        how = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * b.shape(cos)[1]}
        q, k = (
            b("RotaryEmbedding", x, cos, sin, given_places or places, step="rotated", **how) for x in (q, k)
        )
    room = max(length, b.shape(past_key)[2] if past_key else 0)
    keys, caches = np.arange(room), []
    for past, new in ((past_key, k), (past_value, v)):
        cache = b("Pad", past or new, [0, room - (b.shape(past)[2] if past else count)], "", [2])
        written = b("TensorScatter", cache, new, places[:, 0])
        caches.append(b("Where", (keys <= places[:, -1:])[:, None, :, None], written, 0))
    behind = places[:, None, :, None] - keys
    allowed = (
        (behind >= 0)
        & (keys < ends[:, None, None])
        & ((behind < local_window_size) | (local_window_size < 0))
    )
    mask = b.constant(allowed[..., :length])
    mask = b("Where", mask, part(b, bias, 3, 0, length), -np.inf) if bias else mask
    filled = (part(b, each, 2, 0, length) for each in caches)
    return [_attend(b, q, *filled, mask, scale=scale, softcap=softcap)[0], *caches]


def _unpacked(b: Builder, packed: str, bits: int) -> str:
    """The codes in each byte of the last axis, lowest bits first."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"it has codes of {bits} bits")
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return b.host(lambda x: (x[..., None] >> shifts & 2**bits - 1).reshape(*x.shape[:-1], -1), packed)


@_fused(
    "MatMulNBits",
    _SUMS | Trait.DEQUANTISES,
    roles=(DATA, CODES, Role.PARAMETER, INDEX, INDEX, DATA),
    ignores=("accuracy_level",),
    neutral={"weight_prepacked": 0},
    **_UNKNOWN_SHAPE,
)
def _matmul_bits(
    b: Builder,
    x: str,
    w: str,
    scales: str,
    zeros: str = "",
    _groups: str = "",
    bias: str = "",
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
) -> str:
    blocks = -(-K // block_size)
    if zeros and b.dtype(zeros) == np.uint8:
        zeros = part(b, _unpacked(b, b("Reshape", zeros, [N, -1]), bits), 1, 0, blocks)
    zeros = reshaped(b, zeros, (N, blocks, 1)) if zeros else b.number(2 ** (bits - 1))
    codes = reshaped(b, _unpacked(b, w, bits), (N, blocks, block_size))
    weights = reshaped(
        b, decoded(b, codes, reshaped(b, scales, (N, blocks, 1)), zeros), (N, blocks * block_size)
    )
    return b("Gemm", x, part(b, weights, 1, 0, K), bias, transB=1, step="product")


@_fused("GatherBlockQuantized", FROM_CODES, roles=(CODES, INDEX, DATA, INDEX), **_UNKNOWN_SHAPE)
def _gather_blocks(
    b: Builder,
    table: str,
    indices: str,
    scales: str,
    zeros: str = "",
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> str:
    size = b.shape(table)[quantize_axis]
    if b.dtype(table) == np.uint8:
        middle = np.full(b.shape(scales), 2 ** (bits - 1), np.uint8)
        table, size = _unpacked(b, table, bits), size * 8 // bits
        zeros = _unpacked(b, zeros, bits) if zeros else b.constant(middle)
    parts = [table, scales, zeros]
    apart = (gather_axis - quantize_axis) % b.rank(scales)
    if apart:  # then only the rows that are read are decoded
        rows = b("Reshape", indices, [-1])
        parts = [each and b("Gather", each, rows, axis=gather_axis) for each in parts]
    spread = (
        each and b("Gather", each, np.arange(size) // block_size, axis=quantize_axis) for each in parts[1:]
    )
    places = b.host(lambda x: np.arange(x.size).reshape(x.shape), indices) if apart else indices
    return b("Gather", decoded(b, parts[0], *spread), places, axis=gather_axis)


@_fused(
    "MatMulIntegerToFloat",
    FROM_CODES,
    roles=(CODES, CODES, DATA, DATA, INDEX, INDEX, DATA),
    unrounded=(2, 3),
    **_UNKNOWN_SHAPE,
)
def _integer_matmul(
    b: Builder, x: str, w: str, x_scale: str, w_scale: str, x_zero: str = "", w_zero: str = "", bias: str = ""
) -> str:
    return to_floats(b, product(b, x, w, along(b, x_zero), w_zero), along(b, x_scale), w_scale, bias)


@_fused(
    "DynamicQuantizeMatMul",
    FROM_CODES | Trait.STAYS_WIDE,
    roles=(DATA, CODES, INDEX, INDEX, DATA),
    **_UNKNOWN_SHAPE,
)
def _dynamic_matmul(b: Builder, *inputs: str) -> str:
    return dynamic_product(b, *inputs)


@_fused("QAttention", FROM_CODES | _SUMS, roles=(CODES, CODES, DATA, *[INDEX] * 5, DATA), **_ATTENTION)
def _integer_attention(b: Builder, *inputs: str, **how: Any) -> list[str]:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = (*inputs, *[""] * 4)[:9]
    projected = to_floats(b, product(b, x, w, x_zero, w_zero), x_scale, w_scale, bias)
    return _self_attention(b, projected, mask, past, "", **how)


def _to_codes(b: Builder, y: str, scale: str, zero: str, like: str) -> str:
    return encoded(b, b.at(WIDE)("Div", y, scale, step="scaled"), zero, b.dtype(zero or like))


def _between_codes(op: str, operands: int, **facts: Any) -> None:
    """Each operand, and then the result, has a scale and a zero point."""

    def body(b: Builder, *inputs: str, **attributes: Any) -> str:
        inputs += ("",)
        floats = [decoded(b, *inputs[3 * at : 3 * at + 3]) for at in range(operands)]
        scale, zero = inputs[3 * operands :][:2]
        return _to_codes(b, b.at(WIDE)(op, *floats, **attributes), scale, zero, inputs[0])

    roles = (CODES, INDEX, INDEX) * operands + (INDEX,)
    _fused(f"QLinear{op}", FROM_CODES | TO_CODES, roles=roles, results=(0,), **_UNKNOWN_SHAPE, **facts)(body)


for _op in ("Add", "Mul"):
    _between_codes(_op, 2)
for _op in ("Sigmoid", "LeakyRelu"):
    _between_codes(_op, 1)
for _op in ("AveragePool", "GlobalAveragePool"):
    _between_codes(_op, 1, neutral={"channels_last": 0})


@_fused("QLinearSoftmax", FROM_CODES | TO_CODES, roles=(CODES, INDEX), results=(0,))
def _integer_softmax(
    b: Builder, x: str, scale: str, zero: str, y_scale: str, y_zero: str, *, opset: int, axis: int = -1
) -> str:
    wide, floats = b.at(WIDE), decoded(b, x, scale, zero)
    y = (
        wide("Softmax", floats, axis=axis)
        if opset >= 13
        else wide("Softmax", b("Flatten", floats, axis=axis))
    )
    return _to_codes(b, reshaped(b, y, b.shape(x)), y_scale, y_zero, x)


@_fused(
    "QLinearConcat",
    FROM_CODES | TO_CODES,
    roles=(INDEX, INDEX, *(CODES, INDEX, INDEX) * 64),
    results=(1,),
    **_UNKNOWN_SHAPE,
)
def _integer_concat(b: Builder, scale: str, zero: str, *inputs: str, axis: int) -> str:
    floats = [decoded(b, *inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return _to_codes(b, b("Concat", *floats, axis=axis), scale, zero, zero)


@_fused("QGemm", FROM_CODES | TO_CODES, roles=QLINEAR["roles"], results=(8,), **_UNKNOWN_SHAPE)
def _integer_gemm(b: Builder, *inputs: str, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> str:
    x, x_scale, x_zero, w, w_scale, w_zero, bias, y_scale, y_zero = (*inputs, "", "", "")[:9]
    if not y_zero:
        raise Unsupported("it gives floats; ONNX Runtime's quantiser writes it to give codes")
    wide, x, w = b.at(WIDE), b("Transpose", x) if transA else x, b("Transpose", w) if transB else w
    sums = product(b, x, w, x_zero, w_zero)
    sums = b.at(EXACT)("Add", sums, centred(b, bias, "")) if bias else sums
    return requantised(b, sums, (wide("Mul", x_scale, alpha), w_scale), y_scale, y_zero)
