"""Gradients of Conv and the global average."""

import numpy as np

from fakelowp.graph.windows import place_windows
from fakelowp.operators.backward import Backward, gradient
from fakelowp.operators.reductions.gradient import spread_back


def _conv(b: Backward) -> list[str]:
    (batch, channels, *sizes), (maps, _, *kernel) = b.shape(b.x), b.shape(b.inputs[1])
    if not batch * channels * maps:
        return []
    given = {
        name: value for name, value in b.node.attributes.items() if name not in ("group", "kernel_shape")
    }
    windows = place_windows(sizes, kernel, **given)
    group, rank = b.settings["group"], len(sizes) + 2
    spatial = list(range(2, rank))
    # Unpadded, the transposed convolution covers what the windows read; the rest of x has no gradient.
    spread = b(
        "ConvTranspose", b.dy, b.inputs[1], group=group, strides=windows.strides, dilations=windows.dilations
    )
    spread = b("Pad", spread, [0] * (rank + 2) + list(windows.strides))
    dx = b("Slice", spread, windows.before, np.add(windows.before, sizes).tolist(), spatial)
    # The filter's gradient is a convolution too, with the batch as its channels and dy as its filter.
    grouped = b.swap(b.reshape(b.x, (batch, group, channels // group, *sizes)), rank + 1, 0, 2)
    dw = b(
        "Conv",
        b.reshape(grouped, (channels // group, group * batch, *sizes)),
        b.swap(b.dy, rank, 0, 1),
        group=group,
        strides=windows.dilations,
        dilations=windows.strides,
        pads=windows.before + windows.after,
    )
    dw = b.swap(b("Slice", dw, [0] * len(kernel), kernel, spatial), rank, 0, 1)
    return [dx, dw, b("ReduceSum", b.dy, [0, *spatial], keepdims=0)]


gradient.update({"Conv": _conv, "GlobalAveragePool": spread_back})
