"""What Caffe2's tests are written with: hypothesis_test_util, serialized_test_util and test_util."""

import unittest
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, wraps
from inspect import isfunction
from types import SimpleNamespace
from typing import Any

import numpy as np
from hypothesis import HealthCheck, given, is_hypothesis_test, settings, strategies  # noqa: F401

from fakelowp.backends import load_backend
from fakelowp.caffe2 import core, workspace
from fakelowp.caffe2.strategies import *  # noqa: F403
from fakelowp.deadlines import outside_deadline
from fakelowp.errors import Unsupported
from fakelowp.frontends.caffe2.blobs import DATA_TYPES, to_tensors
from fakelowp.frontends.caffe2.draft import NATIVE
from fakelowp.frontends.caffe2.evaluating import Evaluator
from fakelowp.frontends.caffe2.operators.fills import RANDOM

_NO_GRADIENTS = "gradient checks are skipped, since fakelowp's Caffe2 API is for inference"

cpu_do, cuda_do = core.DeviceOption(0), core.DeviceOption(1)
gpu_do = cuda_do
device_options = expanded_device_options = [cpu_do]
gcs = gcs_cpu_only = gcs_no_hip = {"gc": strategies.just(cpu_do), "dc": strategies.just([cpu_do])}
gcs_gpu_only = gcs_cuda_only = {"gc": strategies.just(gpu_do), "dc": strategies.just([gpu_do])}
DATA_DIR, _output_context = "", SimpleNamespace()  # Caffe2's conftest.py sets options for stored outputs here

if settings.default is settings.get_profile("default"):  # the tests were written for Caffe2's own deadline
    settings.register_profile("caffe2", deadline=10_000, suppress_health_check=[HealthCheck.too_slow])
    settings.load_profile("caffe2")


def run_in_hip(gc: Any, dc: Any) -> bool:
    return False


def rand_array(*dims: int) -> np.ndarray:
    return np.asarray(np.random.rand(*dims) - 0.5, np.float32)


def randBlobFloat32(name: Any, *dims: int, offset: float = 0.0) -> None:
    workspace.FeedBlob(name, np.asarray(np.random.rand(*dims) + offset, np.float32))


def randBlobsFloat32(names: Sequence[Any], *dims: int, offset: float = 0.0) -> None:
    for name in names:
        randBlobFloat32(name, *dims, offset=offset)


@contextmanager
def temp_workspace(name: Any = "temp_ws") -> Iterator[None]:
    with workspace.WorkspaceGuard(name):
        try:
            yield
        finally:
            workspace.ResetWorkspace()


def _feed(op: Any, inputs: Sequence[Any]) -> None:
    if len(inputs) < len(op.input):
        raise ValueError(f"{op.type} reads {len(op.input)} blobs, but {len(inputs)} inputs were given")
    workspace.blobs.update(zip(op.input, inputs, strict=False))


@outside_deadline
def runOpOnInput(
    device_option: Any, op: Any, inputs: Sequence[Any], input_device_options: Any = None
) -> list[Any]:
    with temp_workspace():
        _feed(op, inputs)
        workspace.RunOperatorOnce(op)
        return [
            np.array(blob) if isinstance(blob, np.ndarray) else blob
            for blob in map(workspace.current().blobs.get, op.output)
        ]


def _without_settings(test: Callable[..., Any]) -> Callable[..., Any]:
    plain = wraps(test, updated=())(lambda *arguments, **options: test(*arguments, **options))
    vars(plain).update({name: mark for name, mark in vars(test).items() if "hypothesis" not in name})
    return plain


class TestCase(unittest.TestCase):
    def __init_subclass__(cls, **options: Any) -> None:
        """Hypothesis used to ignore @settings on a test without @given, and now refuses it."""
        super().__init_subclass__(**options)
        for name, member in [*vars(cls).items()]:
            if name.startswith("test") and isfunction(member) and not is_hypothesis_test(member):
                setattr(cls, name, _without_settings(member))

    @cached_property
    def ws(self) -> workspace.NamedWorkspace:
        return workspace.NamedWorkspace()

    def setUp(self) -> None:
        workspace.ResetWorkspace()


class HypothesisTestCase(TestCase):
    _has_checked = _has_skipped = False

    @outside_deadline
    def assertReferenceChecks(
        self,
        device_option: Any,
        op: Any,
        inputs: Sequence[Any],
        reference: Callable[..., Any],
        input_device_options: Any = None,
        threshold: float = 1e-4,
        output_to_grad: Any = None,
        grad_reference: Any = None,
        atol: float | None = None,
        outputs_to_check: Sequence[int] | None = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> list[Any]:
        """The operator gives what `reference(*inputs)` gives."""
        outputs, wanted = runOpOnInput(device_option, op, inputs), reference(*inputs)
        positions = outputs_to_check or range(len(op.output))
        if not isinstance(wanted, tuple | list) or len(wanted) < len(positions):
            raise AssertionError(f"the reference must return a tuple or a list of {len(positions)} outputs")
        for at, want in zip(positions, wanted, strict=not outputs_to_check):
            where = f"output {op.output[at]} of {op.type}"
            np.testing.assert_allclose(
                outputs[at], want, threshold, threshold if atol is None else atol, err_msg=where
            )
        if ensure_outputs_are_inferred:
            with temp_workspace():
                _feed(op, inputs)
                shapes, types = workspace.InferShapesAndTypes([core.NetDef(op=[op])])
            for name, array in ((op.output[at], outputs[at]) for at in positions):
                self.assertEqual(
                    (shapes.get(name), types.get(name)), (list(array.shape), DATA_TYPES[array.dtype])
                )
        self._has_checked = True
        if grad_reference:
            self.assertGradientChecks()
        return [outputs[at] for at in positions]

    @outside_deadline
    def assertDeviceChecks(
        self,
        device_options: Any,
        op: Any,
        inputs: Sequence[Any],
        outputs_to_check: Sequence[int],
        input_device_options: Any = None,
        threshold: float = 0.01,
    ) -> None:
        """There is one CPU, so the devices are the reference and the emulator."""
        outputs, self._has_checked = runOpOnInput(cpu_do, op, inputs), True
        if op.type in (*RANDOM, "Onnxifi"):
            return
        with temp_workspace(), suppress(Unsupported):  # only the reference prepares weights
            _feed(op, inputs)
            emulated = Evaluator(op, np.random.default_rng(0))(
                workspace.current().blobs, load_backend(f"emulator:{NATIVE}").compile
            )
            for name, want in to_tensors({op.output[at]: outputs[at] for at in outputs_to_check}).items():
                np.testing.assert_allclose(
                    to_tensors(emulated)[name], want, threshold, threshold, err_msg=name
                )

    def assertValidationChecks(
        self,
        device_option: Any,
        op: Any,
        inputs: Sequence[Any],
        validator: Callable[..., Any],
        input_device_options: Any = None,
        as_kwargs: bool = True,
    ) -> None:
        outputs, self._has_checked = runOpOnInput(device_option, op, inputs), True
        if as_kwargs:
            validator(**dict(zip([*op.input, *op.output], [*inputs, *outputs], strict=True)))
        else:
            validator(inputs=inputs, outputs=outputs)

    def assertRunOpRaises(
        self,
        device_option: Any,
        op: Any,
        inputs: Sequence[Any],
        input_device_options: Any = None,
        exception: Any = Exception,
        regexp: str | None = None,
    ) -> None:
        self.assertRaisesRegex(exception, regexp or "", runOpOnInput, device_option, op, inputs)

    def assertGradientChecks(self, *arguments: Any, **options: Any) -> None:
        """Warns, so that the forward checks go on. A test that makes none of those is skipped."""
        if not self._has_skipped:
            self._has_skipped = True
            warnings.warn(_NO_GRADIENTS, stacklevel=1)
            self.addCleanup(lambda: self._has_checked or self.skipTest(_NO_GRADIENTS))


class SerializedTestCase(HypothesisTestCase):
    """Caffe2's also compared with outputs stored in its own source tree, which is left out here."""

    def set_disable_serialized_check(self, value: bool) -> nullcontext[None]:
        return nullcontext()
