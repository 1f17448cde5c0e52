"""Changes from one float graph to another that computes the same and quantizes better."""
