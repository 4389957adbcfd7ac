"""ONNX Runtime's own operators, which its optimiser and its quantisers write."""
