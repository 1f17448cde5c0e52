"""The steps around a model, from a picture to an answer: run in NumPy, put into a graph, or described in JSON."""
