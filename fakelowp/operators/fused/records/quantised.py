"""Bodies of ONNX Runtime's operators on codes."""

from typing import Any

import numpy as np

from fakelowp.errors import Unsupported
from fakelowp.graph.builder import Builder
from fakelowp.operators.bodies import part, reshaped
from fakelowp.operators.fused.records.attentions import ATTENTION, self_attention
from fakelowp.operators.fused.records.layers import DATA, INDEX, SUMS, UNKNOWN_SHAPE, fused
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


def _unpacked(b: Builder, packed: str, bits: int) -> str:
    """The codes in each byte of the last axis, lowest bits first."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"it has codes of {bits} bits")
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return b.host(lambda x: (x[..., None] >> shifts & 2**bits - 1).reshape(*x.shape[:-1], -1), packed)


@fused(
    "MatMulNBits",
    SUMS | Trait.DEQUANTISES,
    roles=(DATA, CODES, Role.PARAMETER, INDEX, INDEX, DATA),
    ignores=("accuracy_level",),
    neutral={"weight_prepacked": 0},
    **UNKNOWN_SHAPE,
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


@fused("GatherBlockQuantized", FROM_CODES, roles=(CODES, INDEX, DATA, INDEX), **UNKNOWN_SHAPE)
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


@fused(
    "MatMulIntegerToFloat",
    FROM_CODES,
    roles=(CODES, CODES, DATA, DATA, INDEX, INDEX, DATA),
    unrounded=(2, 3),
    **UNKNOWN_SHAPE,
)
def _integer_matmul(
    b: Builder, x: str, w: str, x_scale: str, w_scale: str, x_zero: str = "", w_zero: str = "", bias: str = ""
) -> str:
    return to_floats(b, product(b, x, w, along(b, x_zero), w_zero), along(b, x_scale), w_scale, bias)


@fused(
    "DynamicQuantizeMatMul",
    FROM_CODES | Trait.STAYS_WIDE,
    roles=(DATA, CODES, INDEX, INDEX, DATA),
    **UNKNOWN_SHAPE,
)
def _dynamic_matmul(b: Builder, *inputs: str) -> str:
    return dynamic_product(b, *inputs)


@fused("QAttention", FROM_CODES | SUMS, roles=(CODES, CODES, DATA, *[INDEX] * 5, DATA), **ATTENTION)
def _integer_attention(b: Builder, *inputs: str, **how: Any) -> list[str]:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = (*inputs, *[""] * 4)[:9]
    projected = to_floats(b, product(b, x, w, x_zero, w_zero), x_scale, w_scale, bias)
    return self_attention(b, projected, mask, past, "", **how)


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
    fused(f"QLinear{op}", FROM_CODES | TO_CODES, roles=roles, results=(0,), **UNKNOWN_SHAPE, **facts)(body)


for _op in ("Add", "Mul"):
    _between_codes(_op, 2)
for _op in ("Sigmoid", "LeakyRelu"):
    _between_codes(_op, 1)
for _op in ("AveragePool", "GlobalAveragePool"):
    _between_codes(_op, 1, neutral={"channels_last": 0})


@fused("QLinearSoftmax", FROM_CODES | TO_CODES, roles=(CODES, INDEX), results=(0,))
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


@fused(
    "QLinearConcat",
    FROM_CODES | TO_CODES,
    roles=(INDEX, INDEX, *(CODES, INDEX, INDEX) * 64),
    results=(1,),
    **UNKNOWN_SHAPE,
)
def _integer_concat(b: Builder, scale: str, zero: str, *inputs: str, axis: int) -> str:
    floats = [decoded(b, *inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return _to_codes(b, b("Concat", *floats, axis=axis), scale, zero, zero)


@fused("QGemm", FROM_CODES | TO_CODES, roles=QLINEAR["roles"], results=(8,), **UNKNOWN_SHAPE)
def _integer_gemm(b: Builder, *inputs: str, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> str:
    x, x_scale, x_zero, w, w_scale, w_zero, bias, y_scale, y_zero = (*inputs, "", "", "")[:9]
    if not y_zero:
        raise Unsupported("it gives floats; ONNX Runtime's quantiser writes it to give codes")
    wide, x, w = b.at(WIDE), b("Transpose", x) if transA else x, b("Transpose", w) if transB else w
    sums = product(b, x, w, x_zero, w_zero)
    sums = b.at(EXACT)("Add", sums, centred(b, bias, "")) if bias else sums
    return requantised(b, sums, (wide("Mul", x_scale, alpha), w_scale), y_scale, y_zero)
