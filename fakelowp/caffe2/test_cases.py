"""The base classes of Caffe2's tests: hypothesis_test_util and serialized_test_util."""

import unittest
from collections.abc import Callable
from functools import wraps
from inspect import isfunction
from typing import Any

from hypothesis import given, is_hypothesis_test, strategies

from fakelowp.caffe2 import core, workspace

__all__ = ["HypothesisTestCase", "SerializedTestCase", "cpu_do", "gcs", "gcs_cpu_only", "given"]

cpu_do = core.DeviceOption(0)
gcs = gcs_cpu_only = {"gc": strategies.just(cpu_do), "dc": strategies.just([cpu_do])}


def _without_settings(test: Callable[..., Any]) -> Callable[..., Any]:
    plain = wraps(test, updated=())(lambda *arguments, **options: test(*arguments, **options))
    vars(plain).update({name: mark for name, mark in vars(test).items() if "hypothesis" not in name})
    return plain


class HypothesisTestCase(unittest.TestCase):
    def __init_subclass__(cls, **options: Any) -> None:
        """Hypothesis used to ignore @settings on a test without @given, and now refuses it."""
        super().__init_subclass__(**options)
        for name, member in [*vars(cls).items()]:
            if name.startswith("test") and isfunction(member) and not is_hypothesis_test(member):
                setattr(cls, name, _without_settings(member))

    def setUp(self) -> None:
        workspace.ResetWorkspace()


class SerializedTestCase(HypothesisTestCase):
    """Caffe2's also compared with outputs stored in its own source tree, which FakeLowP's tests never did."""
