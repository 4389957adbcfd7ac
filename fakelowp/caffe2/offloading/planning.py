"""Which operators of a net a backend can take, judged before the inputs are fed."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fakelowp.backends import Backend
from fakelowp.backends.protocol import abilities_of
from fakelowp.caffe2.offloading.hints import expected_type
from fakelowp.errors import Unsupported
from fakelowp.frontends.caffe2.arguments import make_argument
from fakelowp.frontends.caffe2.blobs import DATA_TYPES, Blob, parameter_names, parameter_tensors
from fakelowp.frontends.caffe2.nets import draft_for
from fakelowp.frontends.caffe2.operators import input_roles, results, translate
from fakelowp.frontends.caffe2.operators.fakes import FAKES
from fakelowp.frontends.caffe2.operators.fills import RANDOM
from fakelowp.frontends.caffe2.schema import MESSAGES, Argument, TensorProto
from fakelowp.frontends.caffe2.steps import NetStep, free_inputs
from fakelowp.graph import Graph, Node, TensorType
from fakelowp.graph.partition import Part, cutter, partition


def converted(graph: Graph, backend: Backend) -> Graph:
    """As in Glow, a profile's format applies even beside half tensors, but never to float64."""
    profile = abilities_of(backend).profile
    if not profile or not profile.format.is_narrow:
        return graph
    nodes = [
        replace(node, pinned="fp32")
        if node.inputs and graph.types[node.inputs[0]].dtype == "float64"
        else node
        for node in graph.nodes
    ]
    return replace(graph, nodes=tuple(nodes), mixed=False)


class Offloading:
    """A net translated at its hinted shapes. A blob in the workspace has its real shape instead."""

    def __init__(
        self,
        steps: Sequence[NetStep],
        outputs: Sequence[str],
        present: Mapping[str, Blob],
        hints: Mapping[str, TensorType],
        weights: Collection[str],
        bounds: tuple[int, int],
    ) -> None:
        self.steps, self.weights = steps, weights
        self.reads = Counter(name for step in steps for name in step.inputs)
        self.outputs = set(outputs)
        fed = {name: blob for name, blob in present.items() if name not in weights}
        self._draft = draft = draft_for(fed, {name: present[name] for name in present.keys() - fed.keys()})
        embedding = {name for step in steps if "Lengths" in step.op.type for name in step.inputs}
        roles = input_roles(steps)
        for name in (name for name in free_inputs(steps) if name not in present):
            role = roles.get(name, "")
            draft.add_inputs(
                {name: expected_type(role, hints.get(name), bounds if name in embedding else None)}
            )
            if role.startswith("q"):
                draft.quantised.add(name)
                draft.add_inputs(
                    {key: TensorType.of(value) for key, value in parameter_tensors(name, 1, 0).items()}
                )
        draft.names.update(name for step in steps for name in step.outputs)
        self._nodes = {step: nodes for step in steps if (nodes := self._translated(step)) is not None}
        known = [name for name in outputs if name in draft.names]
        self._graph = Graph(tuple(draft.nodes), draft.inputs, tuple(known), draft.constants)

    def _translated(self, step: NetStep) -> list[Node] | None:
        """None if some shape around the operator is unknown. Later operators then find its outputs so."""
        draft, start = self._draft, len(self._draft.nodes)
        try:
            if all(draft.known_shape(name) is not None for name in step.inputs):
                translate(draft, step)
                is_known = all(draft.known_shape(name) is not None for name in step.outputs)
                return draft.nodes[start:] if is_known else None
        except Unsupported:
            pass  # it stays native, and says why when the net runs
        draft.add_inputs(dict.fromkeys(step.outputs, TensorType()))
        return None

    def split(self, backend: Backend, blocked: Collection[int]) -> list[Part[NetStep]]:
        """Fake operators always stay native, so that an old test compares two implementations."""

        def takes(step: NetStep) -> bool:
            if step.position in blocked or step not in self._nodes or step.op.type in FAKES.keys() | RANDOM:
                return False
            if ask := abilities_of(backend).supports_operator:
                # ONNXIFI has no way to return a by-product, such as LayerNorm's statistics. As in Caffe2,
                # one that is merely an external output is dropped.
                if any(self.reads[name] for name in step.outputs if name not in results(step)):
                    return False
                weights = {
                    name: array for name, array in self._draft.constants.items() if name in step.inputs
                }
                return ask(step.renamed(), self._types((*step.inputs, *step.outputs)), weights)
            return all(backend.supports(node, self._graph) for node in self._nodes[step])

        review = abilities_of(backend).review
        return partition(self.steps, takes, (lambda steps: review(self._cut(steps))) if review else None)

    def graphs(self, parts: Sequence[Part[NetStep]], backend: Backend) -> list[Graph]:
        return [converted(self._cut(part.nodes), backend) for part in parts if part.taken]

    def _cut(self, steps: Sequence[NetStep]) -> Graph:
        return cutter(self._graph)([node for step in steps for node in self._nodes[step]])

    def _types(self, blobs: Sequence[str]) -> dict[str, TensorType]:
        draft = self._draft
        return {name: draft.type(name) for blob in blobs for name in draft.tensors_of(blob)}

    def shape_arguments(self, side: str, blobs: Sequence[str]) -> list[Argument]:
        """`input_shape_info` and `input_qshape_info`, or the same for `output`."""
        draft = self._draft
        plain, quantised = make_argument(f"{side}_shape_info", []), make_argument(f"{side}_qshape_info", [])
        for name in blobs:
            type = draft.type(name)
            fields = {"name": name, "dims": type.shape, "data_type": DATA_TYPES.get(np.dtype(type.dtype), 0)}
            if not draft.is_quantised(name):
                plain.tensors.append(TensorProto(**fields))
                continue
            scale, zero_point = (draft.constants.get(each) for each in parameter_names(name))
            parameters = {"scale": 1 if scale is None else scale.item(), "bias": int(zero_point or 0)}
            quantised.qtensors.append(
                MESSAGES["QTensorProto"](precision=0, is_signed=False, **fields, **parameters)
            )
        return [plain, quantised]
