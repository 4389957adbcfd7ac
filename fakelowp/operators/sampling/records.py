"""Bodies of the operators that sample images and suppress boxes."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any

import numpy as np

from fakelowp.errors import Error
from fakelowp.graph.builder import Builder
from fakelowp.graph.shapes import Shape, checked_shape
from fakelowp.graph.windows import place_windows
from fakelowp.operators.bodies import chosen, composite, part, reshaped
from fakelowp.records import Role, Trait

_SUMS = Trait.COMPUTES | Trait.SUMS
_CUBIC = -0.75
_MOST_SAMPLES = 4096


def _polynomial(b: Builder, x: str, first: float, *others: float) -> str:
    return reduce(lambda total, each: b("Add", b("Mul", total, x), each), others, b.number(first))


def _taps(b: Builder, coordinate: str, mode: str) -> tuple[str, dict[int, str]]:
    """A pixel near the coordinate, and the weights of the pixels at some offsets from that."""
    if mode == "nearest":
        return b("Round", coordinate), {0: ""}
    above = b("Sub", coordinate, floor := b("Floor", coordinate))
    below = b("Sub", 1, above)
    if mode == "linear":
        return floor, {0: below, 1: above}
    near, far = (_CUBIC + 2, -_CUBIC - 3, 0, 1), (_CUBIC, -5 * _CUBIC, 8 * _CUBIC, -4 * _CUBIC)
    shapes = {
        -1: (b("Add", above, 1), *far),
        0: (above, *near),
        1: (below, *near),
        2: (b("Add", below, 1), *far),
    }
    return floor, {offset: _polynomial(b, *each) for offset, each in shapes.items()}


def _pixels(sizes: Shape, offsets: Shape, padding: str, aligned: int, *whole: np.ndarray) -> np.ndarray:
    """Their numbers. That after the last stands for a zero outside the image."""
    number, inside = np.array(0), np.array(True)
    for size, offset, coordinate in zip(sizes, offsets, whole, strict=True):
        at = np.nan_to_num(coordinate.astype(np.float64)).clip(-(2**40), 2**40).astype(np.int64) + offset
        if padding == "reflection":
            at %= (period := max(2 * (size - aligned), 1))
            at = np.where(at < size, at, period - at - 1 + aligned)
        inside = inside & ((at >= 0) & (at < size) | (padding != "zeros"))
        number = number * size + at.clip(0, size - 1)
    return np.where(inside, number, prod(sizes))


def _sample(b: Builder, x: str, shape: Shape, coordinates: Sequence[str], mode: str, *border: Any) -> str:
    """`x` has `shape`, each coordinate is (batch, points, 1), and the result (batch, points, channels)."""
    rows = b("Transpose", reshaped(b, x, (*shape[:2], prod(shape[2:]))), perm=(0, 2, 1))
    rows, terms = b("Pad", rows, [0, 1], "", [1]), []
    whole, weights = zip(*(_taps(b, each, mode) for each in coordinates), strict=True)
    for offsets in product(*weights):
        values = b(
            "GatherND", rows, b.host(partial(_pixels, shape[2:], offsets, *border), *whole), batch_dims=1
        )
        factors = filter(None, (each[offset] for each, offset in zip(weights, offsets, strict=True)))
        terms.append(reduce(partial(b, "Mul"), [*factors, values]))
    return b("Sum", *terms, step="sampled")


@composite("GridSample", Trait.COMPUTES | Trait.SAMPLES, since={"": 20})
def _grid_sample(
    b: Builder,
    x: str,
    grid: str,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> str:
    chosen("mode", mode, dict.fromkeys(("linear", "nearest", "cubic")))
    chosen("padding_mode", padding_mode, dict.fromkeys(("zeros", "border", "reflection")))
    shape, (batch, *counts, rank) = b.shape(x), b.shape(grid)
    if (batch, rank) != (shape[0], len(shape) - 2):
        raise Error(f"a grid of shape {list(b.shape(grid))} does not suit an input of shape {list(shape)}")
    halves = (np.array(shape[:1:-1], np.float32) - align_corners) / 2  # the grid has the last axis first
    spanned = b("Mul", b("Add", reshaped(b, grid, (batch, prod(counts), rank)), 1), halves)
    pixels = b("Sub", spanned, 0.5 * (not align_corners), step="coordinates")
    coordinates = b.several(rank, "Split", pixels, axis=2, num_outputs=rank)[::-1]
    y = _sample(b, x, shape, coordinates, mode, padding_mode, align_corners)
    return reshaped(b, b("Transpose", y, perm=(0, 2, 1)), (*shape[:2], *counts))


@composite("AffineGrid", _SUMS, roles=(Role.DATA, Role.INDEX))
def _affine_grid(b: Builder, theta: str, size: str, *, align_corners: int = 0) -> str:
    batch, _, *sizes = map(int, b.value(size))
    checked_shape((batch, *sizes, len(sizes) + 1))
    axes = [
        np.linspace(-1, 1, each) if align_corners else (2 * np.arange(each) + 1) / each - 1 for each in sizes
    ]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(sizes)], -1)
    moved = b("MatMul", points.reshape(-1, len(sizes) + 1), b("Transpose", theta, perm=(0, 2, 1)))
    return reshaped(b, moved, (batch, *sizes, len(sizes)))


@composite("DeformConv", _SUMS | Trait.SAMPLES, ignores=("kernel_shape",))
def _deform_conv(
    b: Builder,
    x: str,
    w: str,
    offset: str,
    bias: str = "",
    mask: str = "",
    *,
    group: int = 1,
    offset_group: int = 1,
    **window: Any,
) -> str:
    (batch, channels, *sizes), (filters, _, *kernel) = b.shape(x), b.shape(w)
    at, images = place_windows(sizes, kernel, **window), batch * offset_group
    taps, outputs = (np.indices(each).reshape(len(sizes), -1) for each in (kernel, at.counts))
    points = taps.shape[1] * outputs.shape[1]
    offset = reshaped(b, offset, (images, taps.shape[1], len(sizes), outputs.shape[1]))
    coordinates = []
    for axis, (dilation, stride, before) in enumerate(zip(at.dilations, at.strides, at.before, strict=True)):
        regular = (taps[axis, :, None] * dilation + outputs[axis] * stride - before).astype(np.float32)
        moved = b("Add", b("Gather", offset, np.array(axis), axis=2), regular, step="coordinates")
        coordinates.append(reshaped(b, moved, (images, points, 1)))
    values = _sample(b, x, (images, channels // offset_group, *sizes), coordinates, "linear", "zeros", 0)
    values = b("Mul", values, reshaped(b, mask, (images, points, 1))) if mask else values
    terms = channels // group * taps.shape[1]
    columns = reshaped(b, b("Transpose", values, perm=(0, 2, 1)), (batch, group * terms, *at.counts))
    return b("Conv", columns, reshaped(b, w, (filters, terms, *[1] * len(sizes))), bias, group=group)


def _pooled(
    b: Builder, x: str, images: np.ndarray, regions: np.ndarray, pool: Callable[..., str], bins: Shape
) -> str:
    """`pool` takes a region's number and corners, and a function that reads pixels of its image.

    That takes (bins, taps) along each axis, and gives (1, channels, rows, taps, columns, taps).
    """
    batch, channels, height, width = b.shape(x)
    flat = reshaped(b, x, (batch, channels, height * width))
    planes = {image: b("Gather", flat, [image]) for image in sorted(set(images.tolist()))}

    def read(image: int, rows: np.ndarray, columns: np.ndarray) -> str:
        checked_shape((channels, rows.size, columns.size), "a region's samples")
        return b("Gather", planes[image], np.add.outer(rows * width, columns), axis=2)

    pairs = enumerate(zip(images.tolist(), regions.tolist(), strict=True))
    results = [pool(number, corners, partial(read, image)) for number, (image, corners) in pairs]
    return b("Concat", np.zeros((0, channels, *bins), np.float32), *results, axis=0)


@composite("RoiAlign", _SUMS | Trait.SAMPLES, roles=(Role.DATA, Role.DATA, Role.INDEX))
def _roi_align(
    b: Builder,
    x: str,
    regions: str,
    images: str,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> str:
    op = chosen("mode", mode, {"avg": "ReduceSum", "max": "ReduceMax"})
    shift = chosen("mode", coordinate_transformation_mode, {"half_pixel": 0.5, "output_half_pixel": 0})
    sizes, bins = b.shape(x)[2:], (output_height, output_width)
    scaled = b("Sub", b("Mul", regions, spatial_scale), shift, step="corners")

    def taps(number: int, corners: Sequence[float], axis: int) -> tuple[np.ndarray, str]:
        """The pixels follow from the region's values; their weights are steps."""
        (start, end), size = corners[1 - axis :: 2], sizes[axis]
        extent = end - start if shift else max(end - start, 1)
        count = sampling_ratio or max(int(np.ceil(extent / bins[axis])), 0)
        if count > _MOST_SAMPLES:
            raise Error(
                f"a region {extent:g} pixels long needs more than {_MOST_SAMPLES:,} samples in each bin"
            )
        samples = np.arange(*checked_shape([bins[axis] * max(count, 1)]))
        shares = ((samples + 0.5) / samples.size).reshape(bins[axis], -1)
        at = start + shares * extent
        low, inside = at.clip(0, size - 1).astype(np.int64), (at >= -1) & (at <= size) & (count > 0)
        first, last = (b("GatherND", scaled, [number, each - axis]) for each in (1, 3))
        span = b("Sub", last, first) if shift else b("Max", b("Sub", last, first), 1)
        coordinates = b("Clip", b("Add", first, b("Mul", span, shares), step="coordinates"), 0, size - 1)
        above = b("Sub", coordinates, low.astype(np.float32))
        weights = b("Where", np.tile(inside, 2), b("Concat", b("Sub", 1, above), above, axis=1), 0)
        return np.hstack([low, np.minimum(low + 1, size - 1)]), weights

    def pool(number: int, corners: Sequence[float], read: Callable[..., str]) -> str:
        (rows, down), (columns, across) = (taps(number, corners, axis) for axis in (0, 1))
        terms = b("Mul", read(rows, columns), b("Mul", b("Unsqueeze", down, [2, 3]), across))
        y = b(op, terms, [3, 5], keepdims=0, step="pooled")
        return b("Div", y, rows.shape[1] * columns.shape[1] // 4) if mode == "avg" else y

    return _pooled(
        b, x, b.value(images), b.value(regions).astype(np.float64) * spatial_scale - shift, pool, bins
    )


@composite("MaxRoiPool")
def _max_roi_pool(
    b: Builder, x: str, regions: str, *, pooled_shape: Shape, spatial_scale: float = 1.0
) -> str:
    def taps(corners: Sequence[int], axis: int) -> tuple[np.ndarray, np.ndarray]:
        (first, last), bins = corners[1 - axis :: 2], pooled_shape[axis]
        edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / bins)
        whole = np.array([np.floor(edges[:-1]), np.ceil(edges[1:])], np.int64)
        starts, ends = (whole + first).clip(0, b.shape(x)[2 + axis])
        pixels = np.minimum(starts[:, None] + np.arange(max((ends - starts).max(), 1)), ends[:, None] - 1)
        return pixels.clip(0), ends > starts

    def pool(_: int, corners: Sequence[int], read: Callable[..., str]) -> str:
        (rows, down), (columns, across) = (taps(corners, axis) for axis in (0, 1))
        return b("Where", np.outer(down, across), b("ReduceMax", read(rows, columns), [3, 5], keepdims=0), 0)

    given = b.value(regions).astype(np.float32)
    scaled = given[:, 1:] * np.float32(spatial_scale)
    corners = (scaled + np.copysign(0.5, scaled)).astype(np.int64)
    return _pooled(b, x, given[:, 0].astype(np.int64), corners, pool, pooled_shape)


def _meeting(centred: int, given: np.ndarray, eligible: np.ndarray) -> np.ndarray:
    """The pairs of eligible boxes that intersect, in order, by their numbers in the whole batch.

    Rounding their corners cannot make others intersect.
    """
    one, other = np.split(given.reshape(-1, 4).astype(np.float64), 2, axis=1)
    low, high = np.sort([one - other / 2, one + other / 2] if centred else [one, other], axis=0)
    pairs = [np.zeros((2, 0), np.int64)]
    for image, counts in enumerate(eligible.max(axis=1, initial=False)):
        boxes = np.flatnonzero(counts) + image * counts.size
        for some in np.array_split(boxes, boxes.size // 256 + 1):
            first, second = np.nonzero(
                ((low[some, None] < high[boxes]) & (high[some, None] > low[boxes])).all(-1)
            )
            pairs.append(np.stack([some[first], boxes[second]]))
    return np.hstack(pairs)


def _surviving(
    scores: np.ndarray, eligible: np.ndarray, pairs: np.ndarray, close: np.ndarray, most: np.ndarray
) -> np.ndarray:
    (first, second), count, kept = pairs[:, close], scores.shape[2], list[tuple[int, int, int]]()
    starts = np.searchsorted(first, np.arange(len(scores) * count + 1))
    for image, kind in np.ndindex(scores.shape[:2]):
        alive, end = eligible[image, kind].copy(), len(kept) + most.item()
        order = np.argsort(-scores[image, kind].astype(np.float64), kind="stable")
        for box in order[alive[order]].tolist():
            if alive[box] and len(kept) < end:
                kept.append((image, kind, box))
                alive[second[slice(*starts[image * count + box :][:2])] - image * count] = False
    return np.array(kept, np.int64).reshape(-1, 3)


@composite(
    "NonMaxSuppression",
    Trait.COMPUTES | Trait.STAYS_WIDE,
    roles=(Role.DATA, Role.DATA, Role.INDEX),
    results=("int64",),
)
def _suppress(
    b: Builder,
    boxes: str,
    scores: str,
    most: str = "",
    overlap: str = "",
    least: str = "",
    *,
    center_point_box: int = 0,
) -> str:
    if b.shape(boxes) != (*b.shape(scores)[::2], 4):
        raise Error(
            f"boxes of shape {list(b.shape(boxes))} do not suit scores of shape {list(b.shape(scores))}"
        )
    one, other = b.several(2, "Split", b("Reshape", boxes, [-1, 4]), axis=1, num_outputs=2)
    if center_point_box:
        one, other = (b(op, one, b("Mul", other, 0.5)) for op in ("Sub", "Add"))
    low, high = b("Min", one, other), b("Max", one, other)

    def area(low: str, high: str, step: str) -> str:
        sides = b("Sub", high, low)
        return b("Mul", part(b, sides, 1, 0, 1), part(b, sides, 1, 1), step=step)

    eligible = b.host(np.greater, scores, least or b.number(-np.inf))
    pairs = b.host(partial(_meeting, center_point_box), boxes, eligible)
    ends = [b("Gather", pairs, np.array(at)) for at in (0, 1)]

    def both(op: str, x: str) -> str:
        return b(op, *(b("Gather", x, each) for each in ends))

    areas = both("Add", area(low, high, "area"))
    shared = area(both("Max", low), both("Min", high), "intersection")
    ratio = b("Div", shared, b("Sub", areas, shared, step="union"), step="overlap")
    close = b("Reshape", b("Greater", ratio, overlap or 0), [-1])
    return b.host(_surviving, scores, eligible, pairs, close, most or b.constant(np.array(0)))
