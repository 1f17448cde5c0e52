"""LiteRT: writing an ONNX graph as a flatbuffer, and running one."""
