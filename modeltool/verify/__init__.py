"""Accuracy, output differences, timing and parameter statistics."""
