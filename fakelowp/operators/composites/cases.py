"""Cases of the operators that are a few lines of the others."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from fakelowp.operators.windows.cases import any_window, counts_of
from fakelowp.strategies.sketch import Drawn, Sketch, cases


def simple(
    op: str, ranks: Sequence[int] = (2, 3), inputs: int = 1, costly: bool = False, **options: Sequence[Any]
) -> None:
    """Its inputs have one shape. `options` are the values to try for its attributes."""

    @cases(op)
    def draw(s: Sketch) -> None:
        x = s.data("x", s.shape(ranks) if s.room and not costly else s.shape(ranks, most=17))
        s.add(op, [x, *(s.parameter("b", x.shape) for _ in range(1, inputs))], (), **s.attributes(**options))


simple("Shrink", lambd=(None, 1.5), bias=(None, 0.25))
simple("GeGLU", inputs=2, approximate=(None, "tanh"))
simple("SwiGLU", inputs=2, alpha=(None, 1.702))
simple("LogCumSumExp", costly=True, axis=(None, -1))
simple("Hardmax", axis=(None, 0, 1))
simple("MeanVarianceNormalization", (4,), axes=(None, (1, 2, 3)))
simple("LpNormalization", axis=(None, 0), p=(None, 1))
simple("GlobalLpPool", (3, 4), p=(None, 1, 3))
simple("LRN", (4,), size=(1, 3, 5), alpha=(None, 0.5), beta=(None, 0.5), bias=(None, 2.0))


@cases("LpPool")
def _lp_pool(s: Sketch) -> None:
    x = s.data("x", s.shape((3, 4), most=9))
    s.add("LpPool", [x], (), p=s.pick("p", (None, 1, 3)), **any_window(s, x))


@cases("Col2Im")
def _columns_to_image(s: Sketch) -> None:
    image = Drawn(
        "",
        tuple(
            s.sizes(
                {"channels": (8, 16), "height": (14, 28), "width": (14, 28)},
                batch=2,
                channels=3,
                height=5,
                width=9,
            )
        ),
    )
    window = any_window(s, image)
    window.pop("auto_pad", None)
    window["pads"] = window.get("pads", tuple(size - 1 for size in window["kernel_shape"]) * 2)
    count, kernel = prod(counts_of(image, **window)), window.pop("kernel_shape")
    x = s.data("x", (image.shape[0], image.shape[1] * prod(kernel), count))
    sizes = s.constant("image", image.shape[2:], np.int64), s.constant("block", kernel, np.int64)
    s.add("Col2Im", [x, *sizes], image.shape, **window)


@cases("CumProd")
def _cumulative_product(s: Sketch) -> None:
    x = s.data("x", s.shape((1, 2), most=9))
    how = s.attributes(exclusive=(None, 1), reverse=(None, 1))
    s.add("CumProd", [x, s.constant("axis", s.axis(x), np.int64)], x.shape, **how)


@cases("Det")
def _determinant(s: Sketch) -> None:
    batch, size = s.sizes({"batch": (1024,)}, batch=3, size=4)
    s.add("Det", [s.data("x", (batch, size, size))], (batch,))


def _loss(op: str, s: Sketch) -> None:
    batch, classes, *rest = s.sizes({"classes": (1000, 4096, 32000)}, batch=9, classes=33, length=3)[
        : s.pick("rank", (2, 3))
    ]
    x = s.data("x", (batch, classes, *rest))
    labels = s.feed("labels", s.integers("labels", (batch, *rest), classes))
    weights = s.weight("weights", np.abs(s.values("weights", (classes,)))) if s.rarely("weighted") else None
    s.add(
        op,
        [x, labels, weights],
        (),
        **s.attributes(reduction=(None, "sum", "none"), ignore_index=(None, None, 1)),
    )


cases.update({op: partial(_loss, op) for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")})


def rotations(s: Sketch, count: int, size: int) -> list[Drawn]:
    """Tables of cosines and sines."""
    angles = np.arange(count)[:, None] * 0.7 ** np.arange(size // 2)
    return [s.constant(each.__name__, each(angles).astype(np.float16), s.dtype) for each in (np.cos, np.sin)]


def _rotary(op: str, s: Sketch) -> None:
    batch, heads, length, half = s.sizes(
        {"heads": (4, 8), "length": (1, 77, 128), "half": (32, 40, 64)}, batch=2, heads=3, length=5, half=9
    )
    flat, turned = s.rarely("heads are flattened"), s.pick("turned", (None, None, 2))
    x = s.data("x", (batch, length, heads * 2 * half) if flat else (batch, heads, length, 2 * half))
    tables = rotations(s, max(length + 8, 16), turned or 2 * half)
    places = s.feed("places", s.integers("places", (batch, length), 16))
    if "." in op and s.rarely("has an offset", 3):
        places = s.feed("offset", s.integers("offset", (1,), 8))
    how: dict[str, Any] = {
        "rotary_embedding_dim": turned,
        "num_heads": heads,
        "interleaved": s.pick("interleaved", (None, 1)),
    }
    s.add(op, [x, places, *tables] if "." in op else [x, *tables, places], x.shape, **how)


cases.update({op: partial(_rotary, op) for op in ("RotaryEmbedding", "com.microsoft.RotaryEmbedding")})


@cases("GroupedMatMul")
def _grouped(s: Sketch) -> None:
    rows, terms, columns, groups, picks = s.sizes(
        {"rows": (16, 64), "terms": (256, 512), "columns": (64, 128)},
        rows=5,
        terms=33,
        columns=9,
        groups=3,
        picks=2,
    )
    inputs = [s.data("x", (rows, terms)), s.parameter("w", (groups, terms, columns), 0.25)]
    inputs.append(s.feed("groups", s.integers("groups", (rows, picks), groups)))
    s.add("GroupedMatMul", [*inputs, s.addend("b", (groups, columns)) if s.rarely("bias") else None], ())


@cases("CausalConvWithState")
def _causal_conv(s: Sketch) -> None:
    batch, channels, length, kernel = s.sizes(
        {"channels": (256, 768), "length": (1, 64, 129)}, batch=2, channels=5, length=9, kernel=4
    )
    inputs = [
        s.data("x", (batch, channels, length)),
        s.parameter("w", (channels, 1, kernel)),
        s.addend("b", (channels,)),
    ]
    past = s.data("past", (batch, channels, kernel - 1)) if kernel > 1 and s.rarely("has a past") else None
    s.add(
        "CausalConvWithState", [*inputs, past], (), also=("state",), **s.attributes(activation=(None, "silu"))
    )


@cases("LinearAttention")
def _linear_attention(s: Sketch) -> None:
    batch, length, heads, size = s.sizes(
        {"length": (1, 8), "heads": (4, 8), "size": (64, 128)}, batch=2, length=3, heads=2, size=5
    )
    shape, rule = (batch, length, heads * size), s.pick("rule", ("linear", "gated", "delta", "gated_delta"))
    rates = ((1 + s.integers("rates", (batch, length, heads), 7)) / 8).astype(s.dtype)
    inputs = [s.data("q", shape), s.parameter("k", shape, 0.5), s.parameter("v", shape), None]
    inputs += [
        s.feed("decay", -rates) if "gated" in rule else None,
        s.feed("beta", rates) if "delta" in rule else None,
    ]
    s.add(
        "LinearAttention",
        inputs,
        shape,
        also=("state",),
        q_num_heads=heads,
        kv_num_heads=heads,
        update_rule=rule,
    )
