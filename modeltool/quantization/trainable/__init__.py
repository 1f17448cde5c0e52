"""A calibrated ONNX graph as a torch module that computes what the integer kernels do, and has gradients."""
