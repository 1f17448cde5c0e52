"""Keeping users' text as text in the formats that we write."""

import re


def printable(text: str) -> str:
    """Escape control characters, which could move a terminal's cursor or break a row."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", lambda match: repr(match[0])[1:-1], text)


def csv_cell(value: object) -> object:
    """Escape a cell, so that a spreadsheet does not run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return f"'{printable(value)}" if value.lstrip().startswith(("=", "+", "-", "@")) else printable(value)


def markdown_cell(text: str) -> str:
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<!\w)_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
