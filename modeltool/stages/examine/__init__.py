"""The work of the commands that measure a model and write none."""
