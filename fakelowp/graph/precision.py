"""Which float type a graph declares for each node."""

from collections.abc import Sequence

import numpy as np

from fakelowp.graph.model import Graph, Node
from fakelowp.profiles.formats import FP32, FP64, Format, format_of

# Inputs that hold parameters or statistics. Their type says nothing of the data's precision.
_PARAMETERS = {
    "Resize": slice(1, None),
    "Dropout": slice(1, None),
    "OneHot": slice(0, 2),
    "Pow": slice(1, None),
    "BatchNormalization": slice(1, None),
    "Int8Quantize": slice(1, None),
    "TanhInt8Quantize": slice(1, None),
    "LayerNormInt8Quantize": slice(1, None),
    "Int8Dequantize": slice(None),
    "Int8Relu": slice(None),
    "Int8FC": slice(None),
    "Int8Swish": slice(None),
    # A Caffe2 table may be stored as fp16 in an fp32 net.
    "SparseLengthsReduce": slice(0, 1),
}


def data_positions(node: Node) -> list[int]:
    positions = range(len(node.inputs))
    parameters = positions[_PARAMETERS.get(node.op, slice(0))]
    return [position for position in positions if position not in parameters]


def made_dtype(node: Node) -> np.dtype | None:
    """The dtype that a node's attributes give its output."""
    if node.op == "Cast":
        from onnx.helper import tensor_dtype_to_np_dtype

        return tensor_dtype_to_np_dtype(node.attributes["to"])
    if node.op == "ConstantOfShape":
        return node.attributes["value"].dtype if "value" in node.attributes else np.dtype(np.float32)
    return None


def float_formats(graph: Graph) -> set[Format]:
    """The float types that the graph's data has anywhere.

    Exporters leave Python's floats in float64 and cast them, which says nothing of the model's precision.
    So beside another type, float64 does not count if only constants have it.
    """
    formats = _formats_in(graph, graph.nodes)
    if FP64 not in formats or len(formats) == 1:
        return formats
    varying = [node for node in graph.nodes if not _gives_a_constant(node, graph)]
    return formats if FP64 in _formats_in(graph, varying) else formats - {FP64}


def _gives_a_constant(node: Node, graph: Graph) -> bool:
    read = node.inputs[:1] if node.op == "CastLike" else node.outputs
    return not graph.constant_names.isdisjoint(read)


def _formats_in(graph: Graph, nodes: Sequence[Node]) -> set[Format]:
    data = {node.inputs[position] for node in nodes for position in data_positions(node)}
    dtypes = [
        *(type.dtype for name, type in graph.inputs.items() if name in data),
        *(array.dtype for name, array in graph.constants.items() if name in data),
        *map(made_dtype, nodes),
    ]
    return {format for dtype in dtypes if (format := format_of(dtype))}


def is_mixed(graph: Graph) -> bool:
    return len(float_formats(graph)) > 1 if graph.mixed is None else graph.mixed


def why_nothing_is_narrow(graph: Graph) -> str | None:
    """A warning for the model that no profile changes, though its author may expect one to."""
    if graph.mixed is not None or float_formats(graph) != {FP32, FP64}:
        return None
    return (
        "the model mixes float32 and float64, so it keeps those types under any profile and nothing "
        "is narrow; export it with float32 alone"
    )


def declared_format(node: Node, input_formats: Sequence[Format | None]) -> Format:
    """The float type that a node computes in: that of its first float data input."""
    return next(filter(None, (input_formats[position] for position in data_positions(node))), FP32)


def result_format(node: Node, position: int, declared: Format) -> Format:
    """ONNX declares the statistics of a narrow LayerNormalization float32."""
    is_statistic = position > 0 and node.op == "LayerNormalization"
    return FP32 if is_statistic and declared.is_narrow else declared
