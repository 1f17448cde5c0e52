"""From a torch module to a verified ONNX file."""
