"""Records of the moves and casts, with the NumPy function that each is. Results may be views."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fakelowp.errors import Error, Unsupported, unknown
from fakelowp.graph.builder import Builder
from fakelowp.graph.shapes import check_broadcast, checked_shape
from fakelowp.operators.bodies import chosen, code_of, part, reshaped
from fakelowp.profiles.formats import format_of
from fakelowp.records import Operator, Role, Trait, record

_PAD_MODES = ("constant", "reflect", "edge", "wrap")
DATA, INDEX = Role.DATA, Role.INDEX


def integers(array: np.ndarray) -> list[int]:
    return [int(each) for each in array.ravel()]


def reshape(x: np.ndarray, shape: np.ndarray, allowzero: int = 0) -> np.ndarray:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(integers(shape))]
    return x.reshape(sizes)


def flatten(x: np.ndarray, axis: int = 1) -> np.ndarray:
    if not -x.ndim <= axis <= x.ndim:
        raise Error(f"axis {axis} is out of range for {x.ndim} axes")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
    return np.squeeze(x, None if axes is None else tuple(integers(axes)))


def concat(*parts: np.ndarray, axis: int) -> np.ndarray:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    checked_shape(shape)
    return np.concatenate(parts, axis)


def split(
    x: np.ndarray, sizes: np.ndarray | None = None, axis: int = 0, num_outputs: int | None = None
) -> list[np.ndarray]:
    length = x.shape[axis]
    if sizes is not None:
        lengths = integers(sizes)
        if sum(lengths) != length or min(lengths) < 0:
            raise Error(f"parts of {lengths} do not make up an axis of {length}")
        return np.split(x, np.cumsum(lengths[:-1], dtype=np.int64), axis)
    if not num_outputs or not 0 < num_outputs <= max(length, 1024):
        raise Error(f"an axis of {length} cannot be split into {num_outputs} parts")
    return np.split(x, -(-length // num_outputs) * np.arange(1, num_outputs), axis)


def slice_(
    x: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    axes: np.ndarray | None = None,
    steps: np.ndarray | None = None,
) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        range(starts.size) if axes is None else integers(axes),
        integers(starts),
        integers(ends),
        [1] * starts.size if steps is None else integers(steps),
        strict=True,
    ):
        # Going backwards from before the first element, ONNX starts at it and Python takes nothing.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def expand(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x, checked_shape(np.broadcast_shapes(x.shape, checked_shape(shape.ravel()))))


def tile(x: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    counts = integers(repeats)
    checked_shape(size * count for size, count in zip(x.shape, counts, strict=True))
    return np.tile(x, counts)


def depth_to_space(x: np.ndarray, blocksize: int, mode: str = "DCR") -> np.ndarray:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


def space_to_depth(x: np.ndarray, blocksize: int, mode: str = "DCR") -> np.ndarray:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * blocksize**2, rows, columns)


def dropout(
    x: np.ndarray, ratio: np.ndarray | None = None, training_mode: np.ndarray | None = None, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    if training_mode is not None and training_mode.item() and (ratio is None or ratio.item()):
        raise Unsupported("it drops values at random; export the model for inference")
    return x, np.broadcast_to(True, x.shape)


def transpose(x: np.ndarray, perm: Sequence[int] | None = None) -> np.ndarray:
    return x.transpose(None if perm is None else [normalize_axis_index(axis, x.ndim) for axis in perm])


def gather(x: np.ndarray, indices: np.ndarray, axis: int = 0) -> np.ndarray:
    axis = normalize_axis_index(axis, x.ndim)
    checked_shape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    return np.take(x, indices, axis)


def _along_axis(x: np.ndarray, indices: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    if indices.ndim != x.ndim:
        raise Error("the data and the indices must have the same number of axes")
    index: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def _by_rows(indices: np.ndarray, batch_dims: int = 0) -> tuple[np.ndarray, ...]:
    """The NumPy index for ONNX's, whose last axis holds the coordinates."""
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return (*batches, *np.moveaxis(indices, -1, 0))


def gather_nd(x: np.ndarray, indices: np.ndarray, batch_dims: int = 0) -> np.ndarray:
    checked_shape(indices.shape[:-1] + x.shape[batch_dims + indices.shape[-1] :])
    return x[_by_rows(indices, batch_dims)]


def _scattered(x: np.ndarray, index: tuple[np.ndarray, ...], updates: np.ndarray) -> np.ndarray:
    result = x.astype(np.result_type(x, updates))
    result[index] = updates
    return result


def scatter_elements(
    x: np.ndarray, indices: np.ndarray, updates: np.ndarray, axis: int = 0, reduction: str = "none"
) -> np.ndarray:
    return _scattered(x, _along_axis(x, indices, axis), updates)


def scatter_nd(
    x: np.ndarray, indices: np.ndarray, updates: np.ndarray, reduction: str = "none"
) -> np.ndarray:
    return _scattered(x, _by_rows(indices), updates)


def _reduced_into(b: Builder, x: str, indices: str, updates: str, *, reduction: str, axis: int | None) -> str:
    """A scatter's reduction. Each round applies the next update of every place that still has one."""
    op = chosen(
        "reduction", reduction, {"add": "Add", "mean": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
    )
    shape, given = b.shape(x), b.value(indices)
    numbers = np.arange(math.prod(lead := shape[: given.shape[-1]] if axis is None else shape)).reshape(lead)
    places = numbers[_by_rows(given) if axis is None else _along_axis(numbers, given, axis)].ravel()
    width, order = math.prod(shape[len(lead) :]), np.argsort(places, kind="stable")
    rows, updates = reshaped(b, x, (numbers.size, width)), reshaped(b, updates, (places.size, width))
    found = np.array(np.unique(places[order], return_index=True, return_counts=True))
    targets, starts, counts = found[:, np.argsort(-found[2], kind="stable")]
    total, live, finished = b("Gather", rows, targets), len(targets), list[str]()
    averages_integers = reduction == "mean" and not format_of(b.dtype(x))
    total = b("Cast", total, to=code_of(np.int64)) if averages_integers else total
    for turn in range(counts.max(initial=0)):
        if counts[live - 1] == turn:
            live = int(np.searchsorted(-counts, -turn))
            finished.append(part(b, total, 0, live))
            total = part(b, total, 0, 0, live)
        total = b(op, total, b("Gather", updates, order[starts[:live] + turn]), step="total")
    total, terms = b("Concat", total, *finished[::-1], axis=0), counts[:, None] + 1
    if averages_integers:  # rounding down
        total = b("Cast", b("Div", b("Sub", total, b("Mod", total, terms)), terms), to=code_of(b.dtype(x)))
    elif reduction == "mean":
        total = b("Div", total, terms.astype(np.float64))
    return reshaped(b, b("ScatterND", rows, targets[:, None], total), shape)


def tensor_scatter(
    cache: np.ndarray,
    update: np.ndarray,
    starts: np.ndarray | None = None,
    axis: int = -2,
    mode: str = "linear",
) -> np.ndarray:
    wraps = chosen("mode", mode, {"linear": False, "circular": True})
    result = cache.astype(np.result_type(cache, update))
    rows, new = np.moveaxis(result, axis, 1), np.moveaxis(update, axis, 1)
    places = np.arange(new.shape[1]) + (0 if starts is None else starts[:, None])
    rows[np.arange(len(rows))[:, None], places % rows.shape[1] if wraps else places] = new
    return result


def reverse_sequence(
    x: np.ndarray, lengths: np.ndarray, batch_axis: int = 1, time_axis: int = 0
) -> np.ndarray:
    rows = np.moveaxis(x, (batch_axis, time_axis), (0, 1))
    times, ends = np.arange(rows.shape[1]), lengths[:, None]
    turned = rows[np.arange(len(rows))[:, None], np.where(times < ends, ends - 1 - times, times)]
    return np.moveaxis(turned, (0, 1), (batch_axis, time_axis))


def centre_crop_pad(x: np.ndarray, shape: np.ndarray, axes: Sequence[int] | None = None) -> np.ndarray:
    changed = np.array(range(x.ndim) if axes is None else axes, np.int64)
    more = shape - np.take(x.shape, changed)
    before = np.sign(more) * (np.abs(more) // 2)
    return pad(x, np.concatenate([before, more - before]), None, changed)


def max_unpool(
    x: np.ndarray,
    indices: np.ndarray,
    shape: np.ndarray | None = None,
    *,
    kernel_shape: Sequence[int],
    **window: Any,
) -> np.ndarray:
    pads = np.reshape(window.get("pads", [0, 0] * len(kernel_shape)), (2, -1)).sum(axis=0)
    sizes = np.multiply(np.subtract(x.shape[2:], 1), window.get("strides", 1)) + kernel_shape - pads
    result = np.zeros(checked_shape((*x.shape[:2], *sizes) if shape is None else shape), x.dtype)
    result.reshape(-1)[indices] = x
    return result


def trilu(x: np.ndarray, k: np.ndarray | None = None, upper: int = 1) -> np.ndarray:
    rows, columns = x.shape[-2:]
    diagonal = 0 if k is None else min(max(int(k.item()), -rows), columns)
    return np.triu(x, diagonal) if upper else np.tril(x, diagonal)


def constant_of_shape(shape: np.ndarray, value: np.ndarray | None = None) -> np.ndarray:
    fill = np.float32(0) if value is None else value.reshape(())
    return np.broadcast_to(fill, checked_shape(shape.ravel()))


def range_(start: np.ndarray, limit: np.ndarray, delta: np.ndarray, stash_type: int = 1) -> np.ndarray:
    first, last, step = start.item(), limit.item(), delta.item()
    if not step or not all(map(math.isfinite, (first, last, step))):
        raise Error(f"there is no range from {first} to {last} in steps of {step}")
    if start.dtype.kind in "iu":
        count = math.ceil(Fraction(last - first, step))
    else:
        count = math.ceil((last - first) / step)
    return (first + step * np.arange(*checked_shape([max(count, 0)]))).astype(start.dtype)


def pad(
    x: np.ndarray,
    pads: np.ndarray,
    value: np.ndarray | None = None,
    axes: np.ndarray | None = None,
    mode: str = "constant",
) -> np.ndarray:
    if mode not in _PAD_MODES:
        raise unknown("mode", mode, _PAD_MODES)
    amounts, widths = integers(pads), [(0, 0)] * x.ndim
    padded_axes = range(x.ndim) if axes is None else integers(axes)
    count = len(padded_axes)
    for axis, before, after in zip(padded_axes, amounts[:count], amounts[count:], strict=True):
        widths[axis] = before, after
    checked_shape(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
    if mode != "constant":  # negative pads crop, and what they remove is not repeated
        grown: Any = np.maximum(widths, 0)
        return np.pad(x[_kept(x.shape, widths)], grown, mode)  # type: ignore[call-overload]
    shape = [size + sum(width) for size, width in zip(x.shape, widths, strict=True)]
    fill = np.zeros((), x.dtype) if value is None or not value.size else value.reshape(())
    result = np.full(shape, fill, np.result_type(x, fill))
    result[_kept(result.shape, [(-before, -after) for before, after in widths])] = x[_kept(x.shape, widths)]
    return result


def _kept(shape: tuple[int, ...], widths: list[tuple[int, int]]) -> tuple[slice, ...]:
    """What is left of each axis once the negative widths are cut from its ends."""
    return tuple(
        slice(max(-before, 0), max(size + min(after, 0), 0))
        for size, (before, after) in zip(shape, widths, strict=True)
    )


def one_hot(indices: np.ndarray, depth: np.ndarray, values: np.ndarray, axis: int = -1) -> np.ndarray:
    count = checked_shape((*indices.shape, depth.item()))[-1]
    positions = indices.astype(np.int64)[..., None]
    hot = np.where(positions < 0, positions + count, positions) == np.arange(count)
    return np.moveaxis(np.where(hot, values[1], values[0]), -1, axis)


def _target(to: int, **_: Any) -> np.dtype:
    from onnx.helper import tensor_dtype_to_np_dtype

    return tensor_dtype_to_np_dtype(to)


def _cast(x: np.ndarray, dtype: np.dtype, saturate: int = 1, round_mode: str = "up", **_: Any) -> np.ndarray:
    if dtype != ml_dtypes.float8_e8m0fnu:
        return x.astype(dtype)
    fraction, exponent = np.frexp(np.abs(x.astype(np.float64)))  # e8m0 holds a power of two, less 127
    rises = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    code = np.where(fraction == 0, 0, np.where(np.isfinite(fraction), exponent + 126 + rises, 255))
    return np.where(np.isnan(fraction), 255, code.clip(0, 255 - saturate)).astype(np.uint8).view(dtype)


def _move(name: str, exact: Callable[..., Any], traits: Trait = Trait.NONE, **facts: Any) -> Operator:
    return record(name, Trait.MOVES | traits, exact=exact, **{"roles": (DATA, INDEX), **facts})


_RESHAPES = Trait.RESHAPES
_move("Identity", lambda x: x, _RESHAPES)
_move("Reshape", reshape, _RESHAPES)
_move("Flatten", flatten, _RESHAPES)
_move("Transpose", transpose, _RESHAPES)
_move("Squeeze", squeeze, _RESHAPES)
_move("Unsqueeze", lambda x, axes: np.expand_dims(x, tuple(integers(axes))), _RESHAPES)
_move("Concat", concat, _RESHAPES, roles=(DATA,))
_move("Split", split, _RESHAPES)
_move("Slice", slice_, _RESHAPES)
_move("Expand", expand, _RESHAPES)
_move("Tile", tile, _RESHAPES)
_move("DepthToSpace", depth_to_space, _RESHAPES)
_move("SpaceToDepth", space_to_depth, _RESHAPES)
_move("Dropout", dropout, _RESHAPES, results=("data", "bool"))

_MEASURES = _RESHAPES | Trait.READS_SHAPE
_move(
    "Shape",
    lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    _MEASURES,
    results=("int64",),
)
_move("Size", lambda x: np.array(x.size, np.int64), _MEASURES, results=("int64",))

_move("Gather", gather)
_move("GatherElements", lambda x, indices, axis=0: x[_along_axis(x, indices, axis)])
_move("GatherND", gather_nd)
_move("Compress", lambda x, condition, axis=None: np.compress(condition, x, axis))
_move("Where", np.where, roles=(INDEX, DATA), check=check_broadcast)
_move("Trilu", trilu)
_move("ReverseSequence", reverse_sequence)
_move("CenterCropPad", centre_crop_pad)
_move("MaxUnpool", max_unpool)
_move("TensorScatter", tensor_scatter, roles=(DATA, DATA, INDEX))


def _scatter(name: str, exact: Callable[..., Any], axis: int | None) -> None:
    """With a reduction it computes, and is no move."""
    roles = DATA, INDEX, DATA
    reducing = Operator(
        name, Trait.COMPUTES, {"axis": axis}, roles=roles, since={"mean": 29}, body=_reduced_into
    )
    _move(
        name,
        exact,
        roles=roles,
        variant=lambda reduction="none", **_: None if reduction == "none" else reducing,
    )


_scatter("ScatterElements", scatter_elements, 0)
_scatter("ScatterND", scatter_nd, None)
_move("Pad", pad, roles=(DATA, INDEX, DATA, INDEX), since={"wrap": 19})
_move("Range", range_, Trait.FLOAT_SHAPE | Trait.STAYS_WIDE, roles=(DATA,))
_move("OneHot", one_hot, Trait.STAYS_WIDE, roles=(INDEX, INDEX, DATA))
_move(
    "ConstantOfShape",
    constant_of_shape,
    roles=(INDEX,),
    makes=lambda value=None: np.dtype(np.float32) if value is None else value.dtype,
)

# A cast to a float type is a rounding, which is the engine's; `exact` serves the other types.
record("Cast", Trait.CASTS, makes=_target, exact=lambda x, **how: _cast(x, _target(**how), **how))
record("CastLike", Trait.CASTS, exact=lambda x, like, **how: _cast(x, like.dtype, **how))
