"""Integer checkpoints and QDQ ONNX models."""
