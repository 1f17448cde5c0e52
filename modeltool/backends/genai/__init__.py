"""onnxruntime-genai: its builder, its files and its generator."""
