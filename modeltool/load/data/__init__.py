"""Users' data, as streamed batches of arrays."""
