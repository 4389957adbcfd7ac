"""The Onnxifi operator, and the planning that makes one."""
