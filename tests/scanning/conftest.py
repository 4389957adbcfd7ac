import pytest

from fakelowp.records import OPERATORS


@pytest.fixture
def without_sinh(monkeypatch):
    """Leaves Sinh and Asinh to a fallback."""
    pytest.importorskip("onnxruntime")
    for name in ("Sinh", "Asinh"):
        monkeypatch.delitem(OPERATORS.all, name)
