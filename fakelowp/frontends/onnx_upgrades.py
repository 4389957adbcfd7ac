"""Rewrites the operators of older opsets in the form that they have in the newest."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from fakelowp.errors import Unsupported
from fakelowp.frontends.validation import check_subgraphs
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.inference import Inference, with_types_from
from fakelowp.graph.model import claim_name
from fakelowp.profiles.formats import FP32

_AXES = ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin")

# Attributes that became the operator's further inputs, in order.
NOW_INPUTS = {
    **dict.fromkeys((*_AXES, "ReduceProd", "ReduceSum", "ReduceSumSquare"), ("axes",)),
    "Squeeze": ("axes",),
    "Unsqueeze": ("axes",),
    "Split": ("split",),
    "Slice": ("starts", "ends", "axes"),
    "Pad": ("pads", "value"),
    "Clip": ("min", "max"),
    "TopK": ("k",),
    "Upsample": ("scales",),
}

# Defaults that have changed: the opset that changed each, and what it was before.
OLD_DEFAULTS: dict[str, tuple[int, dict[str, Any]]] = {
    "RoiAlign": (16, {"coordinate_transformation_mode": "output_half_pixel"}),
    "Resize": (11, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}),
}


def _is_extreme(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float32 and abs(value.item()) == FP32.largest


def _without_tf_half_pixel(node: Node) -> dict[str, str]:
    """Opset 13 dropped this mode, whose coordinates are half a pixel above those of half_pixel."""
    if (node.attributes.get("mode", "nearest"), node.attributes.get("nearest_mode")) != ("nearest", "floor"):
        raise Unsupported(f"{node} has tf_half_pixel_for_nn, which needs mode=nearest and nearest_mode=floor")
    return {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_ceil"}


class Upgrade:
    """Takes a model's nodes in topological order, and adds the constants that their new forms need."""

    def __init__(
        self,
        opset: int,
        inputs: Mapping[str, TensorType],
        constants: dict[str, np.ndarray],
        nodes: list[Node],
        is_ours: bool,
        inside: Callable[[Graph], Graph],
    ) -> None:
        self._opset, self._constants, self._is_ours = opset, constants, is_ours
        self._taken = {*inputs, *constants, *(name for node in nodes for name in node.outputs)}
        self._inference, self._inferred = Inference(inputs, constants), 0
        self.nodes: list[Node] = []
        for node in nodes:
            if node.subgraphs:
                if node.op == "Scan" and opset < 9:
                    raise Unsupported(
                        f"{node} of opset {opset} has a batch axis; export it at opset 9 or later"
                    )
                check_subgraphs(node)
                outer = [self._type_of(name) if name else None for name in node.inputs]
                node = node.with_subgraphs(partial(with_types_from, node, outer)).with_subgraphs(inside)
            self.nodes += [node] if node.domain else self._upgraded(node)

    def _type_of(self, name: str) -> TensorType:
        for node in self.nodes[self._inferred :]:  # few models get here, so inference waits until now
            self._inference.add_node(node)
        self._inferred = len(self.nodes)
        return self._inference.types.get(name, TensorType())

    def _fresh(self, node: Node, role: str) -> str:
        return claim_name(f"{node.name}/{role}", self._taken)

    def _constant(self, node: Node, role: str, array: np.ndarray) -> str:
        name = self._fresh(node, role)
        self._constants[name] = array
        self._inference.add_constant(name, array)
        return name

    def _upgraded(self, node: Node) -> Iterable[Node]:
        opset = self._opset
        if node.op == "Clip" and 6 <= opset < 11:
            node = replace(node, attributes={"min": -FP32.largest, "max": FP32.largest, **node.attributes})
        is_first_resize = node.op == "Resize" and opset < 11
        node = self._with_attributes_as_inputs(node)
        if node.op == "Upsample" or is_first_resize:
            node = replace(node, op="Resize", inputs=(*node.inputs[:1], "", *node.inputs[1:]))
        changed, defaults = OLD_DEFAULTS.get(node.op, (0, {}))
        attributes = {**(defaults if opset < changed else {}), **node.attributes}
        match node.op:
            case "AveragePool" if not self._is_ours:  # ours leave it out where a profile is to decide
                attributes.setdefault("count_include_pad", 0)
            case "Split" if not any(node.inputs[1:]):
                attributes.setdefault("num_outputs", len(node.outputs))
            case "Dropout" | "BatchNormalization" if opset < 7 and not attributes.pop("is_test", 0):
                raise Unsupported(f"{node} of opset {opset} trains, since it lacks is_test=1")
            case "BatchNormalization" if opset < 14 and any(node.outputs[1:]):
                raise Unsupported(f"{node} of opset {opset} trains, which needs opset 14 or later here")
            case "PRelu" if opset < 7:
                return self._with_slopes_by_channel(node)
            case "Dropout":
                attributes.pop("ratio", None)
            case "BatchNormalization" if attributes.get("spatial") == 1:
                del attributes["spatial"]
            case "GridSample" if opset < 20:
                attributes["mode"] = str(attributes.get("mode", "linear")).removeprefix("bi")
            case "DFT" if opset < 20:
                axis = self._constant(node, "axis", np.array(attributes.pop("axis", 1), np.int64))
                node = replace(node, inputs=(*(*node.inputs, "")[:2], axis))
            case "CastLike" if node.inputs[0] in self._constants:  # so that the result is a constant too
                if (dtype := self._type_of(node.inputs[1]).dtype) is not None:
                    node = replace(node, op="Cast", inputs=node.inputs[:1])
                    attributes["to"] = np_dtype_to_tensor_dtype(dtype)
            case "ConstantOfShape" if _is_extreme(attributes.get("value")):
                # As a constant, a mask's -FLT_MAX follows the knob extreme_constants.
                fill = self._constant(node, "value", attributes["value"].reshape(()))
                return [replace(node, op="Expand", inputs=(fill, *node.inputs), attributes={})]
            case "HammingWindow" if opset >= 29:  # ours keep the old defaults, which runtimes have
                attributes = {"alpha": 0.54, "beta": 0.46, **attributes}
            case "Scatter":
                node = replace(node, op="ScatterElements")
            case "Resize" if is_first_resize and attributes.get("mode", "nearest") == "nearest":
                return self._rounding_up_to_shrink(replace(node, attributes=attributes))
            case "Resize":
                node = replace(node, inputs=(*node.inputs[:1], *map(self._unless_empty, node.inputs[1:])))
                if attributes.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
                    attributes |= _without_tf_half_pixel(node)
            case "Softmax" | "LogSoftmax" | "Hardmax" if opset < 13:
                return self._over_trailing_axes(node)
            case "GroupNormalization" if opset < 21:
                return self._with_parameters_by_channel(node)
        return [replace(node, attributes=attributes)]

    def _unless_empty(self, name: str) -> str:
        return "" if name in self._constants and not self._constants[name].size else name

    def _with_attributes_as_inputs(self, node: Node) -> Node:
        roles = NOW_INPUTS.get(node.op, ())
        if len(node.inputs) != 1 or node.attributes.keys().isdisjoint(roles):
            return node
        attributes, inputs = dict(node.attributes), list(node.inputs)
        for role in roles:
            value = attributes.pop(role, None)
            if isinstance(value, float):
                with np.errstate(over="ignore"):
                    array = np.array(value).astype(self._type_of(inputs[0]).dtype or np.float32)
            elif value is not None:
                array = np.array(value, np.float32 if role == "scales" else np.int64, ndmin=1)
            inputs.append("" if value is None else self._constant(node, role, array))
        while not inputs[-1]:
            inputs.pop()
        return replace(node, inputs=tuple(inputs), attributes=attributes)

    def _helper(self, node: Node, role: str, op: str, *inputs: str, **attributes: Any) -> Node:
        output = self._fresh(node, role)
        return replace(node, op=op, inputs=inputs, outputs=(output,), attributes=attributes, name=output)

    def _over_trailing_axes(self, node: Node) -> list[Node]:
        """Before opset 13, these operators took `axis` and all after it as one."""
        (x,), axis = node.inputs, node.attributes.get("axis", 1)
        if axis == -1 or len(self._type_of(x).shape or ()) == axis + 1:
            return [replace(node, attributes={"axis": -1})]
        shape = self._helper(node, "shape", "Shape", x)
        rows = self._helper(node, "rows", "Flatten", x, axis=axis)
        core = replace(
            node, inputs=rows.outputs, outputs=(self._fresh(node, "flat"),), attributes={"axis": -1}
        )
        restored = self._helper(node, "restored", "Reshape", *core.outputs, *shape.outputs, allowzero=1)
        return [shape, rows, core, replace(restored, outputs=node.outputs)]

    def _rounding_up_to_shrink(self, node: Node) -> list[Node]:
        """Opset 10 takes the input below along an axis that grows, and the one above if it shrinks."""
        x, _, scales = node.inputs
        upwards = {**node.attributes, "nearest_mode": "ceil"}
        if scales in self._constants and (self._constants[scales] >= 1).all():
            return [node]
        if scales in self._constants and (self._constants[scales] <= 1).all():
            return [replace(node, attributes=upwards)]
        one = self._constant(node, "one", np.ones((), np.float32))
        less = self._helper(node, "less", "Min", scales, one)
        more = self._helper(node, "more", "Max", scales, one)
        shrunk = self._helper(node, "shrunk", "Resize", x, "", *less.outputs, **upwards)
        return [less, more, shrunk, replace(node, inputs=(*shrunk.outputs, "", *more.outputs))]

    def _with_slopes_by_channel(self, node: Node) -> list[Node]:
        """Before opset 7, a vector of slopes ran along axis 1 and not along the last."""
        x, slope = (self._type_of(name).shape for name in node.inputs)
        if x is None or slope is None:
            raise Unsupported(f"{node} of opset {self._opset} needs inputs of known rank")
        if len(slope) != 1 or len(x) <= 2:
            return [node]
        axes = self._constant(node, "axes", np.arange(1, len(x) - 1))
        column = self._helper(node, "by_channel", "Unsqueeze", node.inputs[1], axes)
        return [column, replace(node, inputs=(node.inputs[0], *column.outputs))]

    def _with_parameters_by_channel(self, node: Node) -> list[Node]:
        """Before opset 21, the scale and the bias had one value for each group."""
        x, scale, bias = node.inputs
        channels = (self._type_of(x).shape or (None, None))[1]
        if not isinstance(channels, int) or channels > 2**24:
            raise Unsupported(f"{node} of opset {self._opset} needs a known number of channels")
        groups = self._constant(
            node, "groups", np.arange(channels) * node.attributes["num_groups"] // channels
        )
        spread = [self._helper(node, "by_channel", "Gather", name, groups) for name in (scale, bias)]
        return [*spread, replace(node, inputs=(x, *(each.outputs[0] for each in spread)))]


def with_standard_norms(graph: Graph) -> Graph:
    """ONNX Runtime writes its own RMS norm in ONNX's domain, which ONNX's checker does not allow."""

    def standard(node: Node) -> Node:
        if node.full_op == "SimplifiedLayerNormalization" and not any(
            x and graph.uses[x] for x in node.outputs[1:]
        ):
            return replace(node, op="RMSNormalization", outputs=node.outputs[:1])
        return node.with_subgraphs(with_standard_norms)

    return replace(graph, nodes=tuple(map(standard, graph.nodes)))
