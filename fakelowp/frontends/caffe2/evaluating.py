"""Runs one operator at once on the reference: a plain one in its declared types, a fake one as pinned."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fakelowp.errors import Error, unknown
from fakelowp.frontends.caffe2.blobs import Blob, to_blob, to_tensors
from fakelowp.frontends.caffe2.draft import Draft, on_the_reference
from fakelowp.frontends.caffe2.operators import check, is_custom, translate
from fakelowp.frontends.caffe2.schema import OperatorDef
from fakelowp.frontends.caffe2.steps import single_assignment
from fakelowp.graph import Graph, TensorType


def look_up(blobs: Mapping[str, Blob | None], name: str, where: str = "") -> Blob:
    """None stands for a blob that exists but was never written."""
    if name not in blobs:
        raise unknown("blob", name, blobs, where)
    if (blob := blobs[name]) is None:
        raise Error(f"the blob {name!r} has no value yet{f', in {where}' if where else ''}")
    return blob


class Evaluator:
    """One operator of one net. A custom operator keeps its state from call to call."""

    def __init__(self, op: OperatorDef, random: np.random.Generator) -> None:
        (self._step,), _ = single_assignment([op])
        self._random = random
        check(self._step)
        self._custom = None
        if is_custom(op.type):
            draft = Draft(dict.fromkeys(op.input, TensorType()), {})
            translate(draft, self._step)
            self._custom = on_the_reference(draft.graph(self._step.outputs, mixed=True))

    def __call__(
        self, blobs: Mapping[str, Blob | None], compile: Callable[[Graph], Any] | None = None
    ) -> dict[str, Blob]:
        step = self._step
        tensors = to_tensors({name: look_up(blobs, name, str(step)) for name in step.inputs})
        if self._custom:
            results = self._custom(tensors)
        else:
            draft = Draft({}, tensors, self._random)
            translate(draft, step)
            graph = draft.graph(step.outputs, mixed=True)
            results = (compile or on_the_reference)(graph)({}) if graph.nodes else dict(graph.constants)
        return {blob: to_blob(name, results) for blob, name in zip(step.op.output, step.outputs, strict=True)}
