"""ONNX's moves and casts as Caffe2's."""

import numpy as np

from fakelowp.frontends.caffe2.blobs import DATA_TYPES
from fakelowp.frontends.caffe2.exporting.writer import Exporter, Writer, need
from fakelowp.graph import Node

_HALF_CASTS = {("float32", "float16"): "FloatToHalf", ("float16", "float32"): "HalfToFloat"}


def _reshape(writer: Writer, node: Node) -> None:
    writer.reshape(node.inputs[0], writer.shape(node.outputs[0]), into=node.outputs[0])


def _axis(writer: Writer, node: Node, default: int = 0) -> int:
    axis = node.attributes.get("axis", default)
    return axis + len(writer.shape(node.inputs[0])) if axis < 0 else axis


def _flatten(writer: Writer, node: Node) -> None:
    writer.result("Flatten", *node.inputs, axis=_axis(writer, node, 1))


def _transpose(writer: Writer, node: Node) -> None:
    order = node.attributes.get("perm") or range(len(writer.shape(node.inputs[0])))[::-1]
    writer.result("Transpose", *node.inputs, axes=order)


def _concat(writer: Writer, node: Node) -> None:
    writer.add("Concat", node.inputs, [node.outputs[0], writer.temporary("sizes")], axis=_axis(writer, node))


def _split(writer: Writer, node: Node) -> None:
    axis = _axis(writer, node)
    need(all(node.outputs), "every output")
    sizes = [writer.shape(name)[axis] for name in node.outputs]
    writer.add("Split", node.inputs[:1], node.outputs, axis=axis, split=sizes)


def _slice(writer: Writer, node: Node) -> None:
    """Caffe2 cuts one axis at a time."""
    source = node.inputs[0]
    shape, starts = writer.shape(source), writer.value(1)
    need(starts and set(writer.value(4, [1])) == {1}, "steps of 1")
    cuts = list(zip(writer.value(3, range(len(starts))), starts, writer.value(2), strict=True))
    for count, (axis, start, end) in enumerate(cuts, 1):
        first, last = [0] * len(shape), [-1] * len(shape)
        first[axis], last[axis], _ = slice(start, end).indices(shape[axis])
        last[axis] = max(first[axis], last[axis])
        target = node.outputs[0] if count == len(cuts) else writer.temporary("cut")
        source = writer.add("Slice", [source], [target], starts=first, ends=last).output[0]


def _gather(writer: Writer, node: Node) -> None:
    writer.result("Gather", *node.inputs, axis=_axis(writer, node), wrap_indices=1)


def _tile(writer: Writer, node: Node) -> None:
    source, repeats = node.inputs[0], writer.value(1)
    for axis, count in enumerate(repeats):
        if count != 1:
            source = writer.step("Tile", source, axis=axis, tiles=count)
    writer.result("Copy", source)


def _cast(writer: Writer, node: Node) -> None:
    source, target = (writer.graph.types[name].dtype for name in (node.inputs[0], node.outputs[0]))
    if op_type := "Copy" if source == target else _HALF_CASTS.get((str(source), str(target))):
        writer.result(op_type, node.inputs[0])
        return
    need(
        all(dtype in DATA_TYPES and dtype != np.float16 for dtype in (source, target)),
        "types that Caffe2 casts",
    )
    writer.result("Cast", node.inputs[0], to=DATA_TYPES[np.dtype(target)])


def _dropout(writer: Writer, node: Node) -> None:
    need(not writer.scalar(2), "inference")
    writer.result("Dropout", node.inputs[0], is_test=1)


def _shape(writer: Writer, node: Node) -> None:
    axes = range(len(writer.shape(node.inputs[0])))[node.attributes.get("start") : node.attributes.get("end")]
    need(axes, "at least one axis")
    writer.result("Shape", *node.inputs, axes=axes)


EXPORTERS: dict[str, Exporter] = {
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "Flatten": _flatten,
    "Transpose": _transpose,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "Tile": _tile,
    "Dropout": _dropout,
    "Shape": _shape,
}
