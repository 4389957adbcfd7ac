"""Each operator as primitives, one family a file. docs/arithmetic.md has the formulas."""

from fakelowp.emulator.lowering import (  # noqa: F401 (importing a family registers it)
    activations,
    elementwise,
    int8,
    normalisation,
    products,
    reductions,
    sparse_lengths,
    spatial,
)
from fakelowp.emulator.lowering.registry import LOWERINGS

__all__ = ["LOWERINGS"]
