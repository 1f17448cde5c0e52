"""Measuring models that generate text."""
