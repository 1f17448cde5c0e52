"""Renderings of reports as text."""
