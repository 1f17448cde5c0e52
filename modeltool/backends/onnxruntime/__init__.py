"""Running a graph in ONNX Runtime, and what that costs."""
