"""Cases of the operators that sample images and suppress boxes."""

from typing import Any

import numpy as np

from fakelowp.strategies.sketch import Drawn, Sketch, cases
from fakelowp.strategies.values import Shape


def _places(s: Sketch, label: str, shape: Shape, low: int, high: int, steps: int = 8) -> np.ndarray:
    """Never whole, where rounding could choose another pixel."""
    return ((2 * s.integers(label, shape, (high - low) * steps // 2) + 1) / steps + low).astype(s.dtype)


def _image(s: Sketch) -> Drawn:
    real = {"channels": (32, 64), "height": (14, 28), "width": (14, 28)}
    return s.data("x", tuple(s.sizes(real, batch=2, channels=4, height=9, width=9)))


@cases("GridSample")
def _grid_sample(s: Sketch) -> None:
    x, counts = _image(s), s.sizes({"rows": (14, 28), "columns": (14, 28)}, rows=4, columns=9)
    grid = s.feed("grid", _places(s, "grid", (x.shape[0], *counts, 2), -2, 2, 64))
    mode = s.pick("mode", (None, None, "nearest", "cubic"))
    how = s.attributes(padding_mode=(None, "border", "reflection"), align_corners=(None, 1))
    s.add("GridSample", [x, grid], (*x.shape[:2], *counts), mode=mode, **how)


@cases("AffineGrid")
def _affine_grid(s: Sketch) -> None:
    batch, rank = s.size("batch", most=3), s.pick("rank", (2, 2, 3))
    sizes = [s.size(f"size {axis}", 2, 5) for axis in range(rank)]
    inputs = [s.data("theta", (batch, rank, rank + 1)), s.constant("size", [batch, 1, *sizes], np.int64)]
    s.add("AffineGrid", inputs, (batch, *sizes, rank), **s.attributes(align_corners=(None, 1)))


@cases("DeformConv")
def _deform_conv(s: Sketch) -> None:
    batch, filters, rows, columns, kernel, group, offset_group = s.sizes(
        {"filters": (32,), "rows": (28,), "columns": (28,)},
        batch=2,
        filters=3,
        rows=3,
        columns=5,
        kernel=3,
        group=2,
        offset_group=2,
    )
    stride = s.pick("stride", (1, 2))
    pad = s.pick("pad", range((kernel + 1) // 2))
    taps = offset_group * kernel**2
    sizes = [(count - 1) * stride + kernel - 2 * pad for count in (rows, columns)]
    inputs = [
        s.data("x", (batch, 4, *sizes)),
        s.parameter("w", (filters * group, 4 // group, kernel, kernel), 0.25),
        s.feed("offset", _places(s, "offset", (batch, 2 * taps, rows, columns), -1, 1)),
        s.addend("b", (filters * group,)) if s.rarely("bias") else None,
        s.feed("mask", _places(s, "mask", (batch, taps, rows, columns), 0, 1))
        if s.rarely("masked")
        else None,
    ]
    window: dict[str, Any] = {"strides": (stride,) * 2, "pads": (pad,) * 4, "kernel_shape": (kernel,) * 2}
    s.add(
        "DeformConv",
        inputs,
        (batch, filters * group, rows, columns),
        group=group,
        offset_group=offset_group,
        **window,
    )


def _regions(s: Sketch, x: Drawn) -> tuple[np.ndarray, np.ndarray]:
    count = s.size("regions", most=3)
    corners = np.sort(_places(s, "regions", (count, 2, 2), -1, 10).astype(np.float32), axis=1)
    return corners.reshape(count, 4).astype(s.dtype), s.integers("images", (count,), x.shape[0])


@cases("RoiAlign")
def _roi_align(s: Sketch) -> None:
    (rows, columns), (regions, images) = s.sizes(rows=3, columns=3), _regions(s, x := _image(s))
    how = s.attributes(
        mode=(None, None, "max"),
        sampling_ratio=(None, 2),
        spatial_scale=(None, 0.5),
        coordinate_transformation_mode=(None, "output_half_pixel"),
    )
    inputs = [x, s.feed("regions", regions), s.feed("images", images)]
    shape = (len(images), x.shape[1], rows, columns)
    s.add("RoiAlign", inputs, shape, output_height=rows, output_width=columns, **how)


@cases("MaxRoiPool")
def _max_roi_pool(s: Sketch) -> None:
    bins, (regions, images) = tuple(s.sizes(rows=3, columns=3)), _regions(s, x := _image(s))
    inputs = [x, s.constant("regions", np.hstack([images[:, None].astype(s.dtype), regions]))]
    s.add(
        "MaxRoiPool",
        inputs,
        (len(images), x.shape[1], *bins),
        pooled_shape=bins,
        **s.attributes(spatial_scale=(None, 0.5)),
    )


@cases("NonMaxSuppression")
def _suppress(s: Sketch) -> None:
    batch, kinds, count = s.sizes({"boxes": (300,)}, batch=2, kinds=3, boxes=33)
    ranks = s.integers("scores", (batch, kinds, count), 1000).argsort(kind="stable")  # so that none are equal
    inputs = [
        s.feed("boxes", np.float32(s.integers("boxes", (batch, count, 4), 4) + np.array([0, 0, 4, 4]))),
        s.feed("scores", np.float32(ranks / 64)),
        s.constant("most", [s.pick("most", (3, 100))], np.int64),
        s.constant("overlap", [s.pick("overlap", (0.3183, 0.5772))], np.float32),
        s.constant("least", [0.1], np.float32) if s.rarely("has a threshold") else None,
    ]
    s.add("NonMaxSuppression", inputs, (0, 3), is_float=False, **s.attributes(center_point_box=(None, 1)))
