"""The records of ONNX Runtime's operators, in three files. Importing each adds them."""

from fakelowp.operators.fused.records import attentions, layers, quantised  # noqa: F401
