"""Reading, describing and writing ONNX files. Nothing here imports torch."""
