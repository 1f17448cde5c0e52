"""Reading, identifying, building and writing PyTorch checkpoints."""
