"""torch's `interpolate` in ONNX's operators, for the exporter.

The exporter's own translations sample other places than torch does unless the scale is a round number, and
some work out their indices in floats, which a profile would narrow.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat, TTensor

from fakelowp.errors import Unsupported
from fakelowp.live.translations import ANTIALIASED, resize_scale

_aten = torch.ops.aten


def _counts(x: Any, sizes: Sequence[int] | None, factors: Sequence[float] | None) -> list[int]:
    if sizes:
        return list(sizes)
    return [int(size * factor) for size, factor in zip(x.shape[2:], factors or (), strict=True)]


def _by_sizes(x: Any, counts: Sequence[int], **attributes: Any) -> Any:
    return op.Resize(x, None, None, op.Constant(value_ints=[*x.shape[:2], *counts]), **attributes)


def _nearest(aten: Any, grid: str, rounding: str) -> Callable[..., Any]:
    def translate(x: TTensor, sizes: Sequence[int] | None, factors: Sequence[float] | None) -> TTensor:
        counts, given = _counts(x, sizes, factors), list(x.shape[2:])
        sources = [_torchs_sources(aten, given, sizes, factors, axis) for axis in range(len(given))]
        offset = grid == "half_pixel"
        if all(
            source == [(2 * place + offset) * size // (2 * count) for place in range(count)]
            for source, size, count in zip(sources, given, counts, strict=True)
        ):
            return _by_sizes(x, counts, coordinate_transformation_mode=grid, nearest_mode=rounding)
        for axis, source in enumerate(sources, 2):
            x = op.Gather(x, op.Constant(value_ints=source), axis=axis)
        return x

    return translate


def _torchs_sources(
    aten: Any, given: list[int], sizes: Sequence[int] | None, factors: Sequence[float] | None, axis: int
) -> list[int]:
    """The input that each output copies along one axis. torch is asked, since its rounding decides."""
    places = torch.arange(given[axis], dtype=torch.float32, device="cpu")
    places = places.reshape(-1, *[1] * (len(given) - axis - 1)).expand(1, 1, *given)
    taken = aten(places, sizes, factors)[0, 0].movedim(axis, 0)
    return taken.reshape(len(taken), -1)[:, 0].long().tolist()


def _interpolating(mode: str, antialias: int = 0) -> Callable[..., Any]:
    attributes: dict[str, Any] = {"mode": mode, **(ANTIALIASED if antialias else {})}

    def translate(
        x: TFloat, sizes: Sequence[int] | None, align_corners: bool, factors: Sequence[float] | None
    ) -> TFloat:
        counts = _counts(x, sizes, factors)
        if align_corners and antialias:
            raise Unsupported("ONNX has no antialiased interpolation that aligns corners as torch does")
        if align_corners:
            return _by_sizes(x, counts, coordinate_transformation_mode="align_corners", **attributes)
        if not factors:
            return _by_sizes(x, counts, **attributes)
        copies = mode == "linear" or antialias  # along an axis that keeps its size, whatever the factor
        scales = [
            1.0 if copies and count == size else resize_scale(size, count, factor)
            for size, count, factor in zip(x.shape[2:], counts, factors, strict=True)
        ]
        return op.Resize(x, None, op.Constant(value_floats=[1.0, 1.0, *scales]), **attributes)

    return translate


TRANSLATIONS = {
    **{
        (aten := getattr(_aten, name.format(rank)).vec): _nearest(aten, grid, rounding)
        for name, grid, rounding in (
            ("upsample_nearest{}d", "asymmetric", "floor"),
            ("_upsample_nearest_exact{}d", "half_pixel", "round_prefer_ceil"),
        )
        for rank in (1, 2, 3)
    },
    _aten.upsample_linear1d.vec: _interpolating("linear"),
    _aten.upsample_bilinear2d.vec: _interpolating("linear"),
    _aten.upsample_trilinear3d.vec: _interpolating("linear"),
    _aten.upsample_bicubic2d.vec: _interpolating("cubic"),
    _aten._upsample_bilinear2d_aa.vec: _interpolating("linear", antialias=1),
    _aten._upsample_bicubic2d_aa.vec: _interpolating("cubic", antialias=1),
}
