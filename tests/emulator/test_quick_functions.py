"""The quick ways to a function's value give the reference's bits."""

import numpy as np
import pytest

import fakelowp
from fakelowp.emulator import engine
from fakelowp.graph.model import single_node
from fakelowp.profiles.formats import BF16, FP16


def same_bits(op, x, profile, **attributes):
    graph = single_node(op, {"x": x}, **attributes)
    fakelowp.check(graph, x, f"emulator:{profile}", f"reference:{profile}", "exact")


@pytest.mark.parametrize(
    ("profile", "format"),
    [("fp16-acc32", FP16), ("bf16", BF16), ("fp16,subnormals=flush,overflow=saturate,rounding=up", FP16)],
)
@pytest.mark.parametrize(
    ("op", "attributes"),
    [("Gelu", {}), ("Gelu", {"approximate": "tanh"}), ("Elu", {"alpha": 0.3}), ("Log", {})],
)
def test_a_table_stands_for_a_function_of_many_16_bit_numbers(op, attributes, profile, format):
    engine._table.cache_clear()
    every = np.arange(2**16, dtype=np.uint16).view(format.dtype).astype(np.float32)
    with np.errstate(all="ignore"):
        same_bits(op, np.concatenate([every, every * np.float32(1.0003)]), profile, **attributes)
    assert engine._table.cache_info().currsize == 1


def test_exp_is_rounded_rightly_near_ties_and_at_both_ends():
    """scripts/check-all-floats tries every input."""
    x = np.linspace(-112, 92, 2**22, dtype=np.float32)
    to_tie = np.abs((np.exp(x.astype(np.float64)).view(np.int64) & (2**29 - 1)) - 2**28)
    edges = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 88.72283, 88.72284, -103.97208, -103.972084, 1e-40])
    same_bits("Exp", np.concatenate([x[np.argsort(to_tie)[:2000]], x[::97], edges]), "fp32")
