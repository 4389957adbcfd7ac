"""The rest of ONNX's operators, each a few lines of the others."""
