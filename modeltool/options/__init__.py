"""Each option once: its name, type, default and help."""
