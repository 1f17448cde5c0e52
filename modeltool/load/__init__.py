"""Reading and writing models and data: checkpoints, ONNX files, libraries of models, and samples."""
