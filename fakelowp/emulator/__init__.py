"""Lowers each operator to named primitives, and runs those on compiled kernels."""

from fakelowp.emulator.replay import ReplayingProgram

__all__ = ["ReplayingProgram"]
