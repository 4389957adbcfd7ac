"""Where the windows of a convolution or a pool lie."""

from collections.abc import Sequence
from dataclasses import dataclass

from fakelowp.errors import Error

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Windows:
    """Every field has one entry for each spatial axis."""

    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    before: Sizes
    after: Sizes
    overhang: Sizes  # how far ceil_mode's last window reaches past the padding
    counts: Sizes  # the output's size


def place_windows(
    sizes: Sequence[int],
    kernel: Sequence[int],
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Windows:
    """Resolves ONNX's window attributes for an input whose spatial axes have these sizes."""
    rank = len(sizes)
    strides, dilations, pads = strides or (1,) * rank, dilations or (1,) * rank, pads or (0,) * 2 * rank
    if not rank or (len(kernel), len(strides), len(dilations), len(pads)) != (rank, rank, rank, 2 * rank):
        raise Error(f"the kernel, strides, dilations or pads do not suit an input with {rank} spatial axes")
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise Error("the kernel, strides and dilations must be positive, and the pads not negative")
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Error(f"unknown auto_pad {auto_pad!r}")
    axes = []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        before, after = (pads[axis], pads[rank + axis]) if auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):
            total = max((-(-size // stride) - 1) * stride + span - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        slack = before + size + after - span
        count = (-(-slack // stride) if ceil_mode else slack // stride) + 1
        if ceil_mode and (count - 1) * stride >= before + size:
            count -= 1  # a window may not start in the trailing padding
        if count < 1:
            raise Error(
                f"a window of {span} does not fit the {before + size + after} values of axis {axis + 2}"
            )
        axes.append((before, after, max((count - 1) * stride - slack, 0), count))
    return Windows(tuple(kernel), tuple(strides), tuple(dilations), *zip(*axes, strict=True))
