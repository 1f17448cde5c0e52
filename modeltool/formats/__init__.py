"""The formats that a model is read from and written to: one file for each, and one table."""
