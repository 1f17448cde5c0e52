"""Text files for models that take tokens: a text a line, a table with a text column, or JSON Lines."""

import json
import threading
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, brief, missing_extra, some
from modeltool.core.files import existing
from modeltool.core.spec import FREE, InputSpec
from modeltool.data.source import ReadRequest, Source
from modeltool.data.tables import label_column, lines, parse_labels, plain_name, verbatim_rows

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
_TEXT_COLUMNS = ("text", "sentence", "review", "content", "document", "comment")
_MOST_TOKENS = 512


def read_sentences(path: Path, request: ReadRequest) -> Source:
    spec, options = request.spec, request.options
    request.require_no_split(path)
    records = list(_records(path, request))
    numbers, texts = [number for number, _, _ in records], [text for _, text, _ in records]
    labels = [label for _, _, label in records if label is not None]
    if labels and len(labels) != len(texts):
        raise InputError(f"Only {len(labels)} of the {len(texts)} texts in '{path}' have a label. Label all or none.")
    tokenizer, lock = _tokenizer(spec), threading.Lock()
    length = next(one.shape[-1] for one in spec.tensors if one.name == "input_ids")
    most = length if length != FREE else options.max_tokens or min(tokenizer.model_max_length, _MOST_TOKENS)

    def tokens(at: int) -> dict[str, np.ndarray]:
        # Padding would count in the calibration as if it were text, so only a fixed length gets any.
        with lock:
            found = tokenizer(texts[at], truncation=True, max_length=most, padding=length != FREE and "max_length")
        return {one.name: np.array(found.get(one.name) or [0] * len(found["input_ids"])) for one in spec.tensors}

    return Source(
        len(texts), tokens, lambda at: f"line {numbers[at]}", **parse_labels([labels] if labels else [], numbers, path)
    )


def _tokenizer(spec: InputSpec) -> Any:
    try:
        import transformers
    except ImportError:
        raise missing_extra("Text as data", "transformers") from None
    if spec.tokenizer is None and spec.tokenizer_folder is None:
        raise InputError("The model does not record its tokenizer. Pass --tokenizer hf:owner/name, or its folder.")
    name, _, revision = (spec.tokenizer or "").removeprefix("hf:").partition("@")
    source = existing(spec.tokenizer_folder, "The tokenizer") if spec.tokenizer_folder else name
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source, revision=revision or None, trust_remote_code=False
        )
    except Exception as error:  # the hub client raises HTTP, file-system and validation errors alike
        raise InputError(f"Cannot load the tokenizer of '{source}' ({brief(error, 160)}). See --tokenizer.") from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers builds an empty one from the config alone
        raise InputError(f"'{source}' holds no vocabulary. Pass --tokenizer hf:owner/name, or its folder.")
    return tokenizer


def _records(path: Path, request: ReadRequest) -> Iterator[tuple[int, str, str | None]]:
    if path.suffix.lower() == ".txt":
        yield from ((number, text, None) for number, text in lines(path))
        return
    wanted = [plain_name(key) for key in request.options.input_key[:1]] or _TEXT_COLUMNS
    table = _json_rows(path) if path.suffix.lower() == ".jsonl" else iter(verbatim_rows(path, wanted)[0])
    for _, cells in islice(table, 5):
        if not set(wanted).isdisjoint(header := [plain_name(cell) for cell in cells]):
            break
    else:
        raise InputError(f"'{path}' has no header with a text column ({some(_TEXT_COLUMNS)}). See --input-key.")
    text = next(header.index(name) for name in wanted if name in header)
    label = label_column(header, request.label_key, path)
    for number, cells in table:
        if len(cells) > len(header) or max(text, label or 0) >= len(cells):
            raise InputError(
                f"Line {number} of '{path}' has {len(cells)} cells, and the header {len(header)}. Mend it."
            )
        if not cells[text].strip():
            raise InputError(f"Line {number} of '{path}' has no text. Fill or remove it.")
        yield number, cells[text], None if label is None else cells[label].strip() or None


def _json_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    keys: list[str] = []
    for number, line in lines(path):
        try:
            record = dict(json.loads(line))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"Line {number} of '{path}' is not a JSON object. Mend it.") from error
        if not keys:
            yield number, (keys := list(record))
        yield number, [str(record.get(key, "")) for key in keys]
