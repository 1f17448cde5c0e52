"""The rewrites around attention and its blocks."""
