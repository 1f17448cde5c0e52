"""One rule for each ONNX operator. Rules write float operators, and `fusion` moves them onto integers."""
