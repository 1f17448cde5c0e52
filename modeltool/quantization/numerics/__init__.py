"""Rounding weights and choosing ranges, in torch. Nothing here knows of graphs."""
