"""Choosing each layer's precision under a budget."""
