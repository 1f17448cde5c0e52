"""Which channels of a graph are coupled. Pruning removes them together, and equalization gives them one gain."""
