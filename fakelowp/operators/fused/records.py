"""ONNX Runtime's own operators, which its optimiser and quantisers write."""

from fakelowp.operators.fused import attentions, layers, quantised  # noqa: F401 (they add their records)
