"""Cases of the recurrent layers."""

from functools import partial

import numpy as np

from fakelowp.operators.quantised.cases import codes, grid
from fakelowp.strategies.sketch import Drawn, Sketch, cases

_REAL = {"batch": (1, 8, 16), "width": (80, 128, 256), "size": (64, 128)}


def _layer(op: str, gates: int, s: Sketch) -> None:
    times, batch, width, size = s.sizes(_REAL, times=3, batch=3, width=17, size=9)
    direction = s.pick("direction", (None, None, None, "reverse", "bidirectional"))
    ways, scale = 1 + (direction == "bidirectional"), 2**-4 if s.room else 0.25

    def maybe(label: str, *shape: int) -> Drawn | None:
        return s.parameter(label, (ways, *shape)) if s.rarely(f"has {label}") else None

    inputs = [
        s.data("x", (times, batch, width)),
        s.parameter("w", (ways, gates * size, width), scale),
        s.parameter("r", (ways, gates * size, size), scale),
        maybe("b", 2 * gates * size),
        s.feed("lengths", s.integers("lengths", (batch,), times, np.int32) + 1)
        if s.rarely("ragged", 4)
        else None,
        maybe("h", batch, size),
    ]
    own = s.attributes(linear_before_reset=(None, 1)) if op == "GRU" else {}
    if op == "LSTM":
        inputs += [maybe("c", batch, size), maybe("peepholes", 3 * size)]
        own = s.attributes(input_forget=(None, None, None, 1))
    if s.rarely("other activations", 5):
        names = ("HardSigmoid", "Softsign", "Relu")[: max(gates - 1, 1)] * ways
        own |= {"activations": names, "activation_alpha": (0.25,) * ways, "activation_beta": (0.5,) * ways}
    last, clip = ("h", "c")[: 1 + (op == "LSTM")], s.pick("clip", (None, None, None, 1.0))
    s.add(
        op,
        inputs,
        (times, ways, batch, size),
        also=last,
        hidden_size=size,
        direction=direction,
        clip=clip,
        **own,
    )


cases.update({op: partial(_layer, op, gates) for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))})


@cases("com.microsoft.DynamicQuantizeLSTM")
def _quantised(s: Sketch) -> None:
    times, batch, width, size = s.sizes(_REAL, times=3, batch=3, width=17, size=9)
    x = s.feed("x", s.values("x", (times, batch, width), dtype=np.float32))
    weights = [
        s.constant(label, codes(s, label, (1, terms, 4 * size), "uint8"))
        for label, terms in (("w", width), ("r", size))
    ]
    bias = s.constant("b", s.values("b", (1, 8 * size), dtype=np.float32))
    grids = [each for label in "wr" for each in grid(s, label, "uint8", (1,), 2**-9)]
    inputs = [x, *weights, bias, *[None] * 4, *grids]
    s.add("com.microsoft.DynamicQuantizeLSTM", inputs, (), also=("h", "c"), hidden_size=size)
