"""Operators that only move data."""

import math
from functools import partial

import numpy as np

from fakelowp.errors import Error
from fakelowp.frontends.caffe2.draft import Site, Translator, composed
from fakelowp.graph.shapes import axis_of


def _reshape(site: Site) -> None:
    x = site.inputs[0]
    old, wanted = site.shape(x), site.whole_numbers("shape", 1)
    sizes = [old[axis] if size == 0 and axis < len(old) else size for axis, size in enumerate(wanted)]
    if 0 in old and 0 in sizes:
        sizes = [max(size, 0) for size in sizes]  # nothing tells what -1 stands for
    try:
        shape = np.broadcast_to(0, old).reshape(sizes).shape
    except ValueError:
        raise Error(f"{x!r} {list(old)} cannot take the shape {list(wanted)}") from None
    site.fill(1, np.array(old, site.dtype(site.inputs[1]) if site.inputs[1:] else np.int64))
    site.finish("Reshape", x, site.constant("shape", shape), allowzero=1)


def _flatten(site: Site) -> None:
    site.finish("Flatten", *site.inputs, axis=site.arguments.integer("axis", 1))


def _flatten_to_vector(site: Site) -> None:
    size = math.prod(site.shape(site.inputs[0]))
    site.finish("Reshape", *site.inputs, site.constant("shape", [size]), allowzero=1)


def _with_dims(op: str, site: Site) -> None:
    if not (dims := sorted(set(site.arguments.integers("dims")))):
        raise Error("it needs the argument 'dims'")
    site.finish(op, *site.inputs, site.constant("dims", dims))


def _transpose(site: Site) -> None:
    order = site.arguments.integers("axes") or range(site.rank(site.inputs[0]))[::-1]
    site.finish("Transpose", *site.inputs, perm=tuple(order))


def _move_channels(to_last: bool, site: Site) -> None:
    rank = site.rank(site.inputs[0])
    order = (0, *range(2, rank), 1) if to_last else (0, rank - 1, *range(1, rank - 1))
    site.finish("Transpose", *site.inputs, perm=order)


def _joining_axis(site: Site, rank: int) -> int:
    return site.axis(rank, -1 if site.is_channels_last() else 1)


def _concat(site: Site) -> None:
    parts = site.inputs
    stacks = bool(site.arguments.integer("add_axis", 0))
    axis = _joining_axis(site, site.rank(parts[0]) + stacks)
    shapes = [site.shape(name) for name in parts]
    if len({shape if stacks else (len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise Error(
            f"the shapes {', '.join(str(list(shape)) for shape in shapes)} cannot be joined at axis {axis}"
        )
    if stacks:
        axes = site.constant("axis", [axis])
        parts = tuple(site.step(f"part_{i}", "Unsqueeze", name, axes) for i, name in enumerate(parts))
    site.fill(1, np.array([1 if stacks else shape[axis] for shape in shapes], np.int32))
    site.finish("Concat", *parts, axis=axis)


def _split(site: Site) -> None:
    x, count = site.inputs[0], len(site.outputs)
    shape = site.shape(x)
    axis = _joining_axis(site, len(shape))
    sizes = site.whole_numbers("split", 1) or (shape[axis] // count,) * count
    if len(sizes) != count or sum(sizes) != shape[axis]:
        raise Error(f"axis {axis} of {x!r} {list(shape)} cannot be split into {count} parts of {list(sizes)}")
    unstacks = site.arguments.integer("add_axis", 0)
    parts = [site.temporary(f"part_{i}") for i in range(count)] if unstacks else site.outputs
    site.emit("Split", (x, site.constant("sizes", sizes)), parts, axis=axis)
    for part, output in zip(parts, site.outputs, strict=True) if unstacks else ():
        site.step("squeeze", "Squeeze", part, site.constant("axis", [axis]), into=output)


def _slice(site: Site) -> None:
    shape = site.shape(site.inputs[0])
    bounds = []
    for position, role in enumerate(("starts", "ends"), 1):
        given = site.whole_numbers(role, position)
        if not 0 < len(given) <= len(shape):
            raise Error(f"{role} has {len(given)} values for {len(shape)} axes")
        # In Caffe2, -1 lies past the last element.
        places = [
            max(size + 1 + each, 0) if each < 0 else each for each, size in zip(given, shape, strict=False)
        ]
        bounds.append(site.constant(role, places))
    site.finish("Slice", site.inputs[0], *bounds)


def _gather(default_axis: int, site: Site) -> None:
    x, indices = site.inputs
    axis = site.axis(site.rank(x), default_axis)
    if site.arguments.integer("match_outer", 0):
        site.finish("GatherND", x, site("Unsqueeze", site.cast(indices, np.int64), [-1]), batch_dims=axis)
    else:
        site.finish("Gather", x, indices, axis=axis)


def _tile(site: Site) -> None:
    repeats = [1] * site.rank(x := site.inputs[0])
    axis = site.whole_numbers("axis", 2)[0] if site.inputs[2:] else site.axis(len(repeats), 0)
    repeats[axis_of(axis, len(repeats))] = (*site.whole_numbers("tiles", 1), 1)[0]
    site.finish("Tile", x, site.constant("repeats", repeats))


def _shape(site: Site) -> None:
    shape, axes = site.shape(site.inputs[0]), site.arguments.integers("axes")
    if not all(0 <= axis < len(shape) for axis in axes):
        raise Error(f"the axes {list(axes)} are out of range for {len(shape)} axes")
    site.fill(0, np.array([shape[axis] for axis in axes] or shape, np.int64))


def _size(site: Site) -> None:
    site.fill(0, np.array(math.prod(site.shape(site.inputs[0])), np.int64))


OPERATORS = {
    "Reshape": Translator("X shape? -> Y _old_shape?", _reshape),
    "ResizeLike": composed(
        "X other -> Y", lambda site, x, other: site.reshaped("resized", x, site.shape(other))
    ),
    "Flatten": Translator("X -> Y", _flatten),
    "FlattenToVec": Translator("X -> Y", _flatten_to_vector),
    "ExpandDims": Translator("X -> Y", partial(_with_dims, "Unsqueeze")),
    "Squeeze": Translator("X -> Y", partial(_with_dims, "Squeeze")),
    "Transpose": Translator("X -> Y", _transpose),
    "NCHW2NHWC": Translator("X -> Y", partial(_move_channels, True)),
    "NHWC2NCHW": Translator("X -> Y", partial(_move_channels, False)),
    "Concat": Translator("X... -> Y _sizes?", _concat),
    "Split": Translator("X sizes? -> Y...", _split),
    "Slice": Translator("X starts? ends? -> Y", _slice),
    "Gather": Translator("X indices -> Y", partial(_gather, 0)),
    "BatchGather": Translator("X indices -> Y", partial(_gather, 1)),
    "Tile": Translator("X tiles? axis? -> Y", _tile),
    "Shape": Translator("X -> Y", _shape),
    "Size": Translator("X -> Y", _size),
}
