"""Weights in 4 and 8 bits for models that generate text, one transformer block at a time."""
