"""Lowers each operator to named primitives, and runs those on compiled kernels."""

from fakelowp.emulator.engine import EmulatorEngine

__all__ = ["EmulatorEngine"]
