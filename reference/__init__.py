"""The readable specification: every operator in plain NumPy. docs/arithmetic.md has the same formulas."""

from fakelowp.reference.engine import ReferenceEngine
from fakelowp.reference.products import matmul
from fakelowp.reference.rounding import round_to
from fakelowp.reference.scaling import round_scaled

__all__ = ["ReferenceEngine", "matmul", "round_scaled", "round_to"]
