"""`modeltool run`, with the checks, gates and files that only a whole run has."""
