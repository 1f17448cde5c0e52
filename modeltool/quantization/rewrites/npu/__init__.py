"""The rewrites for targets that run on integers alone."""
