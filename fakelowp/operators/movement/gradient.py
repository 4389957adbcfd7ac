"""Gradients of moves and casts."""

import numpy as np

from fakelowp.operators.backward import Backward, gradient


def _transpose(b: Backward) -> list[str]:
    order = b.settings.get("perm") or range(len(b.shape(b.x)))[::-1]
    return [b("Transpose", b.dy, perm=tuple(np.argsort(order).tolist()))]


gradient.update(
    {
        "Transpose": _transpose,
        "Where": lambda b: b.broadcast_back("", b("Where", b.x, b.dy, 0.0), b("Where", b.x, 0.0, b.dy)),
        **dict.fromkeys(("Cast", "CastLike"), lambda b: [b("CastLike", b.dy, b.x)]),
        **dict.fromkeys(
            ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
            lambda b: [b.reshape(b.dy, b.shape(b.x))],
        ),
    }
)
