"""Training a model against a teacher or labels. Nothing here knows of ONNX graphs or integers."""
