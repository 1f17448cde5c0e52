"""The terminal's text for the commands that only describe or measure."""
