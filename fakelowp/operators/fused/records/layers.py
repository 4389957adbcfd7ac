"""Bodies of ONNX Runtime's fused activations, norms and products."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fakelowp.graph.builder import Builder
from fakelowp.operators.bodies import Body, chosen, composite
from fakelowp.records import Role, Trait

DATA, INDEX = Role.DATA, Role.INDEX
SUMS = Trait.COMPUTES | Trait.SUMS
UNKNOWN_SHAPE: dict[str, Any] = {"shapes": lambda *_, **__: []}


def fused(name: str, traits: Trait = Trait.COMPUTES, **facts: Any) -> Callable[[Body], Body]:
    return composite(f"com.microsoft.{name}", traits, **facts)


def biased(b: Builder, x: str, bias: str) -> str:
    return b("Add", x, bias, step="biased") if bias else x


fused("Gelu")(lambda b, x: b("Gelu", x, step="gelu"))
fused("BiasGelu")(lambda b, x, bias: b("Gelu", biased(b, x, bias), step="gelu"))
fused("FastGelu")(lambda b, x, bias="": b("Gelu", biased(b, x, bias), approximate="tanh", step="gelu"))
fused("QuickGelu")(lambda b, x, *, alpha=1.702: b("Swish", x, alpha=alpha, step="swish"))


@composite("SimplifiedLayerNormalization", SUMS, ignores=("stash_type",), results=("data", "statistic"))
def _rms_norm(b: Builder, x: str, scale: str, *, axis: int = -1, epsilon: float = 1e-5) -> tuple[str, str]:
    mean_square = b("ReduceMean", b("Mul", x, x), range(axis, b.rank(x) if axis >= 0 else 0))
    inverse = b("Reciprocal", b("Sqrt", b("Add", mean_square, epsilon)))
    return b("RMSNormalization", x, scale, axis=axis, epsilon=epsilon, step="norm"), inverse


_SKIP: dict[str, Any] = {"results": ("data", "statistic", "statistic", "data")}


@fused("SkipLayerNormalization", SUMS, **_SKIP)
def _skip_norm(
    b: Builder, x: str, skip: str, gamma: str, beta: str = "", bias: str = "", *, epsilon: float = 1e-12
) -> list[str]:
    total = biased(b, b("Add", x, skip, step="sum"), bias)
    return [*b.several(3, "LayerNormalization", total, gamma, beta, epsilon=epsilon, step="norm"), total]


@fused("SkipSimplifiedLayerNormalization", SUMS, **_SKIP)
def _skip_rms_norm(
    b: Builder, x: str, skip: str, gamma: str, bias: str = "", *, epsilon: float = 1e-12
) -> list[str]:
    total = biased(b, b("Add", x, skip, step="sum"), bias)
    y, inverse = _rms_norm(b, total, gamma, epsilon=epsilon)
    return [y, b("Expand", 0, b("Shape", inverse)), inverse, total]


@fused(
    "EmbedLayerNormalization",
    SUMS,
    ignores=("mask_index_type",),
    roles=(INDEX, INDEX, *[DATA] * 5, INDEX),
    results=("data", "int32", "data"),
    **UNKNOWN_SHAPE,
)
def _embed(b: Builder, *inputs: str, epsilon: float = 1e-12) -> list[str]:
    words, segments, word_table, place_table, segment_table, gamma, beta, mask, places = (*inputs, "", "")[:9]
    places = places or b.host(lambda ids: np.arange(ids.shape[1]), words)
    lookups = (word_table, words), (place_table, places), (segment_table, segments)
    total = b("Sum", *(b("Gather", *pair) for pair in lookups if all(pair)), step="sum")
    lengths = b.host(lambda ids: (ids * bool(mask)).sum(axis=1, dtype=np.int32), mask or words)
    return [b("LayerNormalization", total, gamma, beta, epsilon=epsilon, step="norm"), lengths, total]


@fused("FusedMatMul", SUMS, **UNKNOWN_SHAPE)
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


@fused("FusedGemm", SUMS, ignores=("activation_gamma",), **UNKNOWN_SHAPE)
def _gemm(b: Builder, *inputs: str, activation: str, **how: Any) -> str:
    parameters = [how.pop(name) for name in ("activation_alpha", "activation_beta") if name in how]
    return _activated(b, b("Gemm", *inputs, step="product", **how), activation, parameters)


@fused("FusedConv", SUMS, **UNKNOWN_SHAPE)
def _conv(
    b: Builder, *inputs: str, activation: str = "", activation_params: Sequence[float] = (), **window: Any
) -> str:
    y = biased(b, b("Conv", *inputs[:3], step="product", **window), "".join(inputs[3:]))
    return _activated(b, y, activation, activation_params) if activation else y
