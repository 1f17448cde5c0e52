"""Making a float graph faster by removing channels, attention heads and neurons. It needs no labels."""
