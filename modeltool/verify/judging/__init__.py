"""Judging a model by its decisions and by the worst part of its outputs."""
