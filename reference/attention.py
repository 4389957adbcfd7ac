"""Attention, as ONNX decomposes it."""

from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.layouts.attention import arrange_heads
from fakelowp.reference.activations import softmax
from fakelowp.reference.registry import operator
from fakelowp.reference.rounding import Array
from fakelowp.reference.sums import dot
from fakelowp.reference.unit import Unit


@operator("Attention")
def attention(
    unit: Unit,
    q: Array,
    k: Array,
    v: Array,
    *mask_and_cache: Array | None,
    scale: float | None = None,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int | None = None,  # the profile's `steps` decides
    **arrangement: Any,
) -> tuple[Array, ...]:
    if qk_matmul_output_mode not in range(4):
        raise Error(f"qk_matmul_output_mode must be 0 to 3, not {qk_matmul_output_mode}")
    R, heads = unit.result, arrange_heads(q, k, v, *mask_and_cache, **arrangement)
    root = unit.scalar(np.sqrt(1 / np.sqrt(heads.query.shape[3]) if scale is None else scale))
    scores = unit.step(dot(unit, R(unit.mul(heads.query, root)), R(unit.mul(heads.key, root)).swapaxes(2, 3)))
    capped = unit.mul(softcap, unit.call(np.tanh, unit.div(scores, softcap))) if softcap > 0 else scores
    masked = np.where(heads.allowed, capped if heads.bias is None else unit.add(capped, heads.bias), -np.inf)
    probabilities = np.where(heads.unattended, 0, softmax(unit, masked))
    y = R(dot(unit, probabilities, heads.value))
    exposed = (scores, capped, masked, probabilities)[qk_matmul_output_mode]
    return heads.merged(y), heads.present_key, heads.present_value, R(exposed)
