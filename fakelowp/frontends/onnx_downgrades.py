"""Writes a graph at the opset of the model that it came from, since runtimes pick their kernels by opset."""

from dataclasses import replace

import numpy as np
import onnx

from fakelowp.frontends.onnx_upgrades import NOW_INPUTS, OLD_DEFAULTS
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.export import LOWEST_OPSET, admits
from fakelowp.graph.inference import static_shape
from fakelowp.graph.model import claim_name
from fakelowp.graph.schemas import attribute_types, schema_of, type_proto

OLDEST_OPSET = 7  # before it, operators broadcast by other rules


def at_own_opset(graph: Graph, opsets: range) -> onnx.ModelProto:
    """If its opset is not among `opsets`, or cannot express the graph, the model has the lowest that can."""
    opset = graph.opset
    if opset is None or opset not in opsets:
        return graph.to_onnx()
    older = _Downgrade(graph, opset).graph() if opset < LOWEST_OPSET else None
    model = (older or graph).to_onnx()
    if older:
        # The types were inferred for the newest forms, which the nodes no longer have.
        del model.graph.output[:]
        model.graph.output.extend(_outputs(graph))
    if older or opset > model.opset_import[0].version:
        set_opset(model, opset)
    return model


def set_opset(model: onnx.ModelProto, opset: int) -> None:
    """For a model from `to_onnx`, whose first import is ONNX's own domain."""
    model.opset_import[0].version = opset
    needed = onnx.helper.find_min_ir_version_for(model.opset_import[:1])
    model.ir_version = max(model.ir_version, needed)


def _outputs(graph: Graph) -> list[onnx.ValueInfoProto]:
    return [onnx.helper.make_value_info(name, type_proto(graph.types[name])) for name in graph.outputs]


class _Downgrade:
    """Undoes `Upgrade`. Each method gives None if the old opset has no form with the same meaning."""

    def __init__(self, graph: Graph, opset: int) -> None:
        self._graph, self._opset = graph, opset
        self._constants = dict(graph.constants)

    def graph(self) -> Graph | None:
        nodes = [node if node.domain else self._node(node) for node in self._graph.nodes]
        if None in nodes:
            return None
        older = replace(self._graph, nodes=tuple(filter(None, nodes)), constants=self._constants)
        return replace(older, constants={k: v for k, v in self._constants.items() if older.uses[k]})

    def _type(self, name: str) -> TensorType:
        return self._graph.types.get(name, TensorType())

    def _node(self, node: Node) -> Node | None:
        if node.subgraphs:
            older = {name: _Downgrade(each, self._opset).graph() for name, each in node.subgraphs.items()}
            return replace(node, attributes={**node.attributes, **older}) if all(older.values()) else None
        if node.op == "SimplifiedLayerNormalization":  # ONNX Runtime has it in ONNX's domain, at any opset
            return node
        given = {name: value for name, value in node.attributes.items() if value is not None}
        old = self._same_meaning(replace(node, attributes=given))
        old = old and self._with_inputs_as_attributes(old)
        if not old:
            return None
        schema = schema_of(old.op, self._opset)
        fits = schema and len(old.outputs) <= schema.max_output and len(old.inputs) >= schema.min_input
        dtypes = tuple(self._type(name).dtype for name in old.inputs)
        return old if fits and admits(old.op, self._opset, frozenset(old.attributes), dtypes) else None

    def _same_meaning(self, node: Node) -> Node | None:
        opset, attributes = self._opset, dict(node.attributes)
        x = self._type(node.inputs[0]) if node.inputs else TensorType()
        match node.op:
            case "Softmax" | "LogSoftmax" | "Hardmax" if opset < 13:
                last = len(x.shape) - 1 if x.shape else -1
                if attributes.get("axis", -1) not in (-1, last):
                    return None
                attributes["axis"] = last
            case "Reshape" if opset < 14 and attributes.get("allowzero"):
                if 0 in (static_shape(x) or (0,)):
                    return None
                del attributes["allowzero"]
            case "Split" if "num_outputs" in attributes:
                size = x.shape[attributes.get("axis", 0)] if x.shape else None
                if not isinstance(size, int) or size % attributes.pop("num_outputs"):
                    return None
            case "Clip" if opset < 11:
                # The old limits default to fp32's largest, and the new ones to none.
                if x.dtype != np.float16 and not all((*node.inputs, "", "")[1:3]):
                    return None
            case "Resize" if opset < 13:
                return self._resize(node)
            case "ScatterElements" if opset < 11:
                return replace(node, op="Scatter")
            case "RoiAlign" if opset < 16:
                return self._without_old_defaults(node)
            case "Cast" if not admits("Cast", opset, frozenset(), (self._type(node.outputs[0]).dtype,)):
                return None
            case "Dropout" if opset < 10 and any(self._graph.uses[name] for name in node.outputs[1:]):
                return None  # its mask was not boolean
        return replace(node, attributes=attributes)

    def _without_old_defaults(self, node: Node) -> Node | None:
        defaults = OLD_DEFAULTS[node.op][1]
        if any(node.attributes.get(name) != value for name, value in defaults.items()):
            return None
        return replace(node, attributes={k: v for k, v in node.attributes.items() if k not in defaults})

    def _resize(self, node: Node) -> Node | None:
        x, roi, scales, sizes = (*node.inputs, "", "", "")[:4]
        if self._opset >= 11:  # an input that is not wanted is empty, and not omitted
            empty = claim_name(f"{node.name}/empty", {*self._graph.types, *self._constants})
            self._constants[empty] = np.zeros(0, np.float32)
            return replace(node, inputs=(x, roi or empty, scales or empty, *filter(None, [sizes])))
        if self._opset == 10 and node.attributes.get("mode", "nearest") == "nearest":
            # It rounds down along an axis that grows, and up along one that shrinks.
            factors, rounds_up = self._constants.get(scales), node.attributes.get("nearest_mode") == "ceil"
            if factors is None or (factors > 1 if rounds_up else factors < 1).any():
                return None
            if rounds_up:
                node = replace(node, attributes={**node.attributes, "nearest_mode": "floor"})
        old = self._without_old_defaults(node)
        if not (old and scales):
            return None
        return replace(old, op="Resize" if self._opset == 10 else "Upsample", inputs=(x, scales))

    def _with_inputs_as_attributes(self, node: Node) -> Node | None:
        roles = NOW_INPUTS.get(node.op, ())
        if not roles or roles[0] not in attribute_types(node.op, self._opset):
            return node
        given = [name for name in node.inputs[1:] if name]
        if any(node.inputs[1 + len(roles) :]) or not all(name in self._constants for name in given):
            return None
        attributes = dict(node.attributes)
        for role, name in zip(roles, node.inputs[1:], strict=False):
            if name:
                array = self._constants[name]
                is_scalar = role in ("min", "max", "value", "k")
                attributes[role] = array.item() if is_scalar else tuple(array.ravel().tolist())
        return replace(node, inputs=node.inputs[:1], attributes=attributes)
