"""The base classes of Caffe2's tests: hypothesis_test_util and serialized_test_util."""

import unittest
from typing import Any

from hypothesis import given, is_hypothesis_test, strategies

from fakelowp.caffe2 import core, workspace

__all__ = ["HypothesisTestCase", "SerializedTestCase", "cpu_do", "gcs", "gcs_cpu_only", "given"]

cpu_do = core.DeviceOption(0)
gcs = gcs_cpu_only = {"gc": strategies.just(cpu_do), "dc": strategies.just([cpu_do])}


class HypothesisTestCase(unittest.TestCase):
    def __init_subclass__(cls, **options: Any) -> None:
        """Hypothesis used to ignore @settings on a test without @given, and now refuses it."""
        super().__init_subclass__(**options)
        for member in vars(cls).values():
            if hasattr(member, "_hypothesis_internal_settings_applied") and not is_hypothesis_test(member):
                del member._hypothesis_internal_settings_applied

    def setUp(self) -> None:
        workspace.ResetWorkspace()


class SerializedTestCase(HypothesisTestCase):
    """Caffe2's also compared with outputs stored in its own source tree, which FakeLowP's tests never did."""
