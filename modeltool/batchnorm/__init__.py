"""Folding and recalibrating BatchNorm."""
