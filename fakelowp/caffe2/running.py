"""A workspace's blobs and nets."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import SkipTest

import numpy as np

from fakelowp.caffe2.offloading.operator import OnnxifiOperator
from fakelowp.errors import BackendFailure, Error, Unsupported
from fakelowp.float_flags import default_flags
from fakelowp.frontends.caffe2.blobs import Blob
from fakelowp.frontends.caffe2.evaluating import Evaluator, look_up
from fakelowp.frontends.caffe2.operators import Training
from fakelowp.frontends.caffe2.schema import NetDef, OperatorDef
from fakelowp.frontends.caffe2.steps import Sharing

Runner = tuple[OperatorDef, Callable[[Mapping[str, Blob | None]], dict[str, Blob]]]

# One stream for the process, so that unseeded fills differ after ResetWorkspace, but not from run to run.
_RANDOM = np.random.default_rng(0)


class EnforceError(Error, RuntimeError):
    """Caffe2 raised RuntimeError, and old code catches that."""


class _Unimplemented(EnforceError, Unsupported):
    pass


class TrainingSkipped(_Unimplemented, SkipTest):
    """A test that needs gradients is skipped."""


@contextmanager
def enforcing() -> Iterator[None]:
    try:
        yield
    except (EnforceError, BackendFailure):
        raise
    except Error as error:
        kind = _Unimplemented if isinstance(error, Unsupported) else EnforceError
        raise (TrainingSkipped if isinstance(error, Training) else kind)(*error.args) from error


class Workspace:
    def __init__(self) -> None:
        self.blobs: dict[str, Blob | None] = {}
        self.nets: dict[str, list[Runner]] = {}
        self._sharing = Sharing()

    @default_flags
    def prepare(self, given: OperatorDef) -> Runner:
        """Checks an operator and creates its outputs, empty. An Onnxifi operator reads its weights now."""
        op = OperatorDef()
        op.CopyFrom(given)  # the caller may go on editing theirs
        runner = OnnxifiOperator(op, self.blobs) if op.type == "Onnxifi" else Evaluator(op, _RANDOM)
        for name in op.input:
            if name not in self.blobs:
                look_up(self.blobs, name, f"the inputs of {op.type}")
        self.blobs.update({name: None for name in op.output if name not in self.blobs})
        return op, runner

    def prepare_net(self, net: NetDef) -> list[Runner]:
        return list(map(self.prepare, net.op))

    @default_flags
    def run(self, runners: list[Runner]) -> None:
        for op, runner in runners:
            for name, blob in runner(self.blobs).items():
                self.store(name, blob, may_reuse=op.type != "Alias")
            self._sharing.note(op)

    def store(self, name: str, blob: Blob, may_reuse: bool = True) -> None:
        """A blob of the same type and size reuses its memory, which an Alias shares."""
        old: Any = self.blobs.get(name)
        fits = (
            isinstance(old, np.ndarray)
            and isinstance(blob, np.ndarray)
            and (old.dtype, old.size) == (blob.dtype, blob.size)
        )
        self.blobs[name] = blob
        for other in self._sharing.written(name, fits and may_reuse) & self.blobs.keys():
            self.blobs[other] = np.reshape(blob, np.shape(self.blobs[other]))  # type: ignore[arg-type]
