"""ONNX's quantised operators."""
