"""The work that the commands and `run` share. A step returns its model and its report, and the caller saves."""
