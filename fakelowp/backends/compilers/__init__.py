"""The backends that take an ONNX model: TVM, IREE and ONNX Runtime."""
