"""A net under construction."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fakelowp.errors import Unsupported
from fakelowp.frontends.caffe2.arguments import make_operator
from fakelowp.frontends.caffe2.blobs import parameter_names
from fakelowp.frontends.caffe2.schema import NetDef, OperatorDef
from fakelowp.graph import Graph, Node, Tensors
from fakelowp.graph.inference import static_shape
from fakelowp.graph.model import claim_name


def need(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(f"it needs {what}")


class Writer:
    node: Node  # the one being written

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.written: set[str] = set()
        self._ops: list[OperatorDef] = []
        self.constants = dict(graph.constants)
        self._parameters: set[str] = set()
        self._names = {*graph.inputs, *graph.constants, *graph.producers}

    def finish(self) -> tuple[NetDef, Tensors]:
        outputs = [name for name in self.graph.outputs if name not in self._parameters]
        reads = dict.fromkeys([*(name for op in self._ops for name in op.input), *outputs])
        inputs = [name for name in reads if name not in self.written]
        net = NetDef(name=self.graph.name, op=self._ops, external_input=inputs, external_output=outputs)
        return net, {
            name: array for name, array in self.constants.items() if name in reads or name in self._parameters
        }

    def shape(self, name: str) -> tuple[int, ...]:
        shape = static_shape(self.graph.types[name])
        if shape is None:
            raise Unsupported(f"the shape of {name!r} is not known")
        return shape

    def input(self, position: int) -> str:
        return self.node.inputs[position] if position < len(self.node.inputs) else ""

    def value(self, position: int, default: Any = None) -> Any:
        """An input that Caffe2 takes as an argument, as a Python number or list."""
        name = self.input(position)
        need(not name or name in self.constants, f"{name!r} to be a constant")
        return self.constants[name].tolist() if name else default

    def scalar(self, position: int) -> Any:
        value = self.value(position)
        return None if value is None else np.array(value).item()

    def temporary(self, role: str) -> str:
        return claim_name(f"{self.node.name}/{role}", self._names)

    def constant(self, role: str, array: np.ndarray) -> str:
        name = self.temporary(role)
        self.constants[name] = array
        return name

    def add(
        self, op_type: str, inputs: Sequence[str], outputs: Sequence[str], **arguments: Any
    ) -> OperatorDef:
        self._ops.append(make_operator(op_type, inputs, outputs, **arguments))
        self.written.update(outputs)
        return self._ops[-1]

    def result(self, op_type: str, *inputs: str, **arguments: Any) -> OperatorDef:
        return self.add(op_type, inputs, self.node.outputs[:1], **arguments)

    def step(self, op_type: str, *inputs: str, **arguments: Any) -> str:
        return self.add(op_type, inputs, [self.temporary(op_type.lower())], **arguments).output[0]

    def reshape(self, name: str, shape: Sequence[int], into: str) -> None:
        need(shape and 0 not in shape, "a result that is neither a scalar nor empty")
        self.add("Reshape", [name], [into, self.temporary("old_shape")], shape=shape)

    def reshaped(self, name: str, shape: tuple[int, ...]) -> str:
        """A parameter in the shape that Caffe2 wants. A weight stays a weight, as Glow requires."""
        if self.shape(name) == shape:
            return name
        if name in self.constants:
            return self.constant("parameter", self.constants[name].reshape(shape))
        self.reshape(name, shape, result := self.temporary("parameter"))
        return result

    def quantised(self, codes: str, scale: str, zero_point: str) -> str:
        """Declares an Int8 blob."""
        for given, name in zip((scale, zero_point), parameter_names(codes), strict=True):
            if given != name:
                need(given in self.constants, f"{given!r} to be a constant")
                known = self.constants.setdefault(name, self.constants[given].reshape(()))
                need(known.tobytes() == self.constants[given].tobytes(), f"one quantisation for {codes!r}")
            self._parameters.add(name)
        return codes

    def quantisation(self, position: int) -> dict[str, Any]:
        """The arguments that describe the first output, from the two inputs at `position`."""
        self.quantised(self.node.outputs[0], *self.node.inputs[position : position + 2])
        return {"Y_scale": float(self.scalar(position)), "Y_zero_point": int(self.scalar(position + 1))}


Exporter = Callable[[Writer, Node], object]
