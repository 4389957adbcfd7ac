"""Cases of the Fourier transforms."""

from typing import Any

import numpy as np

from fakelowp.strategies.sketch import Sketch, cases


@cases("DFT")
def _dft(s: Sketch) -> None:
    batch, size = s.sizes({"batch": (16, 64), "samples": (256, 400, 512, 1024)}, batch=3, samples=65)
    form: dict[str, Any] = dict.fromkeys(s.pick("form", ((), (), ("onesided",), ("inverse",))), 1)
    x = s.data("x", (batch, size, 1 if "onesided" in form else s.pick("parts", (1, 2))))
    length = (
        s.constant("length", s.size("length", most=65), np.int64) if s.rarely("has a length", 3) else None
    )
    s.add("DFT", [x, length, s.constant("axis", 1, np.int64)], (), **form)


@cases("STFT")
def _stft(s: Sketch) -> None:
    batch, size, hop, more = s.sizes(
        {"frame": (256, 400, 512), "hop": (128, 160), "more": (4000, 16000)},
        batch=2,
        frame=33,
        hop=9,
        more=33,
    )
    x = s.data("x", (batch, size + more, 1))
    window = s.parameter("window", (size,)) if s.rarely("windowed") else None
    inputs = [x, s.constant("hop", hop, np.int64), window, s.constant("length", size, np.int64)]
    s.add("STFT", inputs, (), **s.attributes(onesided=(None, 0)))
