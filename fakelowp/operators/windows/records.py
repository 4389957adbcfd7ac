"""Records of the convolutions and pools."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.shapes import checked_shape
from fakelowp.graph.windows import Windows, place_windows
from fakelowp.operators.products.records import LINEAR_LAYER
from fakelowp.operators.windows.geometry import (
    conv_windows,
    indices_of,
    spatial_sizes,
    spread_places,
    tap_rows,
)
from fakelowp.records import Trait, record


def _check_filters(w: Any, b: Any, count: int, kernel_shape: Sequence[int] | None) -> None:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise Error(f"kernel_shape is {list(kernel_shape)}, but the weights have shape {list(w.shape)}")
    if b is not None and b.shape != (count,):
        raise Error(f"the bias must have shape [{count}], not {list(b.shape)}")


def _check_conv(x: Any, w: Any, b: Any = None, **attributes: Any) -> None:
    windows = conv_windows(x.shape, w.shape, **attributes)
    checked_shape((*windows.kernel, *windows.counts), "the table of windows")
    _check_filters(w, b, w.shape[0], attributes["kernel_shape"])


def _check_transposed(x: Any, w: Any, b: Any = None, **attributes: Any) -> None:
    spread_places(x.shape, w.shape, **attributes)
    _check_filters(w, b, w.shape[1] * attributes["group"], attributes["kernel_shape"])


def _pool_windows(
    x: Any, kernel_shape: Sequence[int], storage_order: int = 0, count_include_pad: int = 0, **placement: Any
) -> Windows:
    windows = place_windows(spatial_sizes(x.shape), kernel_shape, **placement)
    checked_shape((*windows.kernel, *windows.counts), "the table of windows")
    return windows


def _check_channels(x: Any) -> None:
    if x.ndim < 2:
        raise Error(f"the input needs a batch and a channel axis, but has shape {list(x.shape)}")


def _max_pool(x: np.ndarray, **attributes: Any) -> tuple[np.ndarray, np.ndarray]:
    windows = _pool_windows(x, **attributes)
    maxima = tap_rows(x, windows, np.iinfo(x.dtype).min).max(axis=-1)
    return maxima, indices_of(x, maxima, windows, attributes["storage_order"])


_WINDOW = {"strides": None, "dilations": None, "pads": None, "auto_pad": "NOTSET"}
_CONV = {**_WINDOW, "group": 1, "kernel_shape": None}
_CONV_KNOBS = ("bias", "conv_order", "padding")
_AVERAGES = Trait.COMPUTES | Trait.SUMS | Trait.PLAIN_SUM

CONV = record("Conv", LINEAR_LAYER, attributes=_CONV, more_knobs=_CONV_KNOBS, check=_check_conv)
record(
    "ConvTranspose",
    LINEAR_LAYER,
    attributes={**_CONV, "output_padding": None, "output_shape": None},
    more_knobs=_CONV_KNOBS,
    check=_check_transposed,
)
record(
    "MaxPool",
    Trait.COMPUTES,
    attributes={**_WINDOW, "ceil_mode": 0, "storage_order": 0},
    results=("data", "int64"),
    more_knobs=("maximum",),
    check=_pool_windows,
    exact=_max_pool,
)
record(
    "AveragePool",
    _AVERAGES,
    attributes={**_WINDOW, "ceil_mode": 0, "count_include_pad": 0},
    check=_pool_windows,
)
record("GlobalMaxPool", Trait.COMPUTES | Trait.REDUCES, more_knobs=("maximum",), check=_check_channels)
record("GlobalAveragePool", _AVERAGES | Trait.REDUCES, check=_check_channels)
