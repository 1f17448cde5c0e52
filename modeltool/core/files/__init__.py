"""File handling: inputs stay as they are, and outputs appear whole or not at all."""

from modeltool.core.files.folders import can_be_moved, replace_in_folder
from modeltool.core.files.ledger import is_input, keeping_inputs, note_inputs
from modeltool.core.files.reading import PathLike, existing, explain_impostor, read_text, sha256, sha256_of_all
from modeltool.core.files.writing import (
    beside,
    cannot_write,
    check_output,
    is_scratch,
    is_stream,
    move_into_place,
    scratch_folder,
    sole_publisher,
    staged,
    why_no_room,
    write_text,
)

__all__ = [
    "PathLike",
    "beside",
    "can_be_moved",
    "cannot_write",
    "check_output",
    "existing",
    "explain_impostor",
    "is_input",
    "is_scratch",
    "is_stream",
    "keeping_inputs",
    "move_into_place",
    "note_inputs",
    "read_text",
    "replace_in_folder",
    "scratch_folder",
    "sha256",
    "sha256_of_all",
    "sole_publisher",
    "staged",
    "why_no_room",
    "write_text",
]
