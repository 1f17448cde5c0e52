"""Bringing a graph into the plain form that plans and rewrites start from. No step needs calibration."""
