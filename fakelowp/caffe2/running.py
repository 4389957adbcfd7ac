"""A workspace's blobs and nets."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from fakelowp.caffe2.offloading.operator import OnnxifiOperator
from fakelowp.errors import BackendFailure, Error, Unsupported
from fakelowp.float_flags import default_flags
from fakelowp.frontends.caffe2.blobs import Blob
from fakelowp.frontends.caffe2.evaluating import Evaluator, look_up
from fakelowp.frontends.caffe2.schema import NetDef, OperatorDef

Runner = Callable[[Mapping[str, Blob | None]], dict[str, Blob]]


class EnforceError(Error, RuntimeError):
    """Caffe2 raised RuntimeError, and old code catches that."""


class _Unimplemented(EnforceError, Unsupported):
    pass


@contextmanager
def enforcing() -> Iterator[None]:
    try:
        yield
    except (EnforceError, BackendFailure):
        raise
    except Error as error:
        raise (_Unimplemented if isinstance(error, Unsupported) else EnforceError)(*error.args) from error


class Workspace:
    def __init__(self) -> None:
        self.blobs: dict[str, Blob | None] = {}
        self.nets: dict[str, list[Runner]] = {}
        self._random = np.random.default_rng(0)

    @default_flags
    def prepare(self, given: OperatorDef) -> Runner:
        """Checks an operator and creates its outputs, empty. An Onnxifi operator reads its weights now."""
        op = OperatorDef()
        op.CopyFrom(given)  # the caller may go on editing theirs
        runner = OnnxifiOperator(op, self.blobs) if op.type == "Onnxifi" else Evaluator(op, self._random)
        for name in op.input:
            if name not in self.blobs:
                look_up(self.blobs, name, f"the inputs of {op.type}")
        self.blobs.update({name: None for name in op.output if name not in self.blobs})
        return runner

    def prepare_net(self, net: NetDef) -> list[Runner]:
        return list(map(self.prepare, net.op))

    @default_flags
    def run(self, runners: list[Runner]) -> None:
        for runner in runners:
            self.blobs.update(runner(self.blobs))
