"""Limits on input. They lie well above real use, and turn a hang into a quick refusal."""

from modeltool.core.errors import InputError

MAX_MODEL_BYTES = 256 * 2**30
MAX_PICKLE_BYTES = 256 * 2**20
MAX_TENSORS = 200_000
MAX_NESTING = 32
MAX_CLASSES = 5000  # in a confusion matrix
MAX_TEXT_BYTES = 2**30
MAX_RECORDING_BYTES = 4 * 2**30
MAX_EXAMPLE_ELEMENTS = 2**30


def check_limit(amount: int, limit: int, what: str, source: object) -> None:
    if amount > limit:
        raise InputError(f"'{source}' is past a limit: {amount:,} {what}, where {limit:,} are allowed.")
