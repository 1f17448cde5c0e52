"""From the bytes of a checkpoint to named tensors. Nothing here knows an architecture."""
