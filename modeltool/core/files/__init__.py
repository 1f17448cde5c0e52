"""File handling: inputs stay as they are, and outputs appear whole or not at all."""

from modeltool.core.files.ledger import is_input, keeping_inputs, note_inputs
from modeltool.core.files.reading import PathLike, existing, explain_impostor, read_text, sha256
from modeltool.core.files.writing import (
    beside,
    cannot_write,
    check_output,
    is_stream,
    move_into_place,
    scratch_folder,
    staged,
    write_text,
)

__all__ = [
    "PathLike",
    "beside",
    "cannot_write",
    "check_output",
    "existing",
    "explain_impostor",
    "is_input",
    "is_stream",
    "keeping_inputs",
    "move_into_place",
    "note_inputs",
    "read_text",
    "scratch_folder",
    "sha256",
    "staged",
    "write_text",
]
