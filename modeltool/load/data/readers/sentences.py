"""Text files for models that take tokens: a text a line, or a table or JSON Lines of texts or pairs of texts."""

import json
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, some
from modeltool.core.limits import check_limit
from modeltool.core.spec import FREE
from modeltool.load.data import processors
from modeltool.load.data.source import LABEL_NAMES, Pairs, ReadRequest, Source
from modeltool.load.data.tables import (
    Row,
    label_columns,
    labels_in,
    lines,
    plain_name,
    stated_labels,
    usual_labels,
    verbatim_rows,
)

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl")
_TEXT_COLUMNS = ("text", "sentence", "review", "content", "document", "comment")
_PAIRED_COLUMNS = (
    *((f"{word}{first}", f"{word}{second}") for word in ("sentence", "text", "question")
      for first, second in (("1", "2"), (" 1", " 2"), (" a", " b"))),
    *((first, second) for first in ("query", "question")
      for second in ("passage", "document", "context", "sentence", "answer", "positive")),
    ("premise", "hypothesis"), ("anchor", "positive"), ("text", "text pair"),
)  # fmt: skip
_LABEL_COLUMNS = (*LABEL_NAMES, "sentiment", "polarity", "intent", "emotion")
_SCORE_COLUMNS = ("score", "similarity", "similarity score", "relevance", "relevant", "is duplicate")
_MOST_KEYS = 1000
_TOKENIZING = threading.Lock()  # a tokenizer keeps the settings of a call on itself


def read_sentences(path: Path, request: ReadRequest) -> Source:
    spec, options, embedder = request.spec, request.options, request.spec.embedder
    request.require_no_split(path)
    header, text_columns, body = _table(path, request)
    names, numbers = [header[at] for at in text_columns], [number for number, _ in body]
    texts = [[cells[at] for at in text_columns] for _, cells in body]
    stated = [] if path.suffix.lower() == ".txt" else stated_labels(header, request, path)
    chosen = stated or usual_labels(header, _LABEL_COLUMNS + _SCORE_COLUMNS if len(names) == 2 else _LABEL_COLUMNS)
    if not stated and not any(at < len(cells) and cells[at].strip() for at in chosen for _, cells in body):
        chosen = []
    others = [at for at in range(len(header)) if at not in text_columns]

    def read(positions: list[int]) -> dict[str, Any]:
        for number, cells in body:
            if any(at >= len(cells) or not cells[at].strip() for at in positions):
                raise InputError(f"Line {number} of '{path}' has no label, and others do. Label all or none.")
        return labels_in(body, positions, path)

    columns, labels, task = label_columns(header, body, others, chosen, bool(stated), read), None, None
    if len(names) == 2 and "class_names" not in (fields := read(chosen[:1])):
        task = _task_of_pairs(names, texts, fields.get("labels"), embedder is not None)
        labels = np.ones(len(texts), np.int64) if task and not chosen else None
    tokenizer = processors.tokenizer(spec)
    ids = next(tensor for tensor in spec.tensors if tensor.name == "input_ids")
    length = ids.shape[-1]
    marks_second_text = len(names) == 2 and not embedder and any(tokenizer("a", "b").get("token_type_ids", ()))
    if marks_second_text and "token_type_ids" not in request.model_inputs:
        spec = replace(spec, tensors=(*spec.tensors, replace(ids, name="token_type_ids")))
    longest = min(tokenizer.model_max_length, spec.max_tokens or 2**31)  # a tokenizer without a limit says 1e30
    most = length if length != FREE else options.max_tokens or longest

    def tokens(at: int, side: int = 0) -> dict[str, np.ndarray]:
        given = texts[at]
        if embedder:  # the two columns take turns, so that calibration sees both
            column = (at + side) % len(given)
            prompt = (
                (embedder.query_prompt, embedder.document_prompt)[column] if task == "retrieval" else embedder.prompt
            )
            given = [(prompt + given[column]).lower() if embedder.lower_case else prompt + given[column]]
        # Padding would count in the calibration as if it were text, so only a fixed length gets any.
        with _TOKENIZING:
            found = tokenizer(*given, truncation=True, max_length=most, padding=length != FREE and "max_length")
        return {
            tensor.name: np.array(found.get(tensor.name) or [0] * len(found["input_ids"])) for tensor in spec.tensors
        }

    return Source(
        len(texts),
        tokens,
        lambda at: f"line {numbers[at]}",
        raw=None if embedder and len(names) == 2 else texts.__getitem__,
        preparation=f"the tokenizer of {spec.tokenizer or spec.tokenizer_folder}",
        spec=spec,
        pairs=Pairs(texts, task, partial(tokens, side=1) if embedder else None) if len(names) == 2 else None,
        columns=columns,
        labels=labels,
    )


def _task_of_pairs(names: Sequence[str], texts: list[list[str]], labels: Any, embeds: bool) -> str | None:
    """None where pairs are simply classified, as premises and hypotheses are."""
    is_query = names[0] in ("query", "question", "anchor")
    if labels is None:
        return "retrieval" if embeds else None
    if is_query and (embeds or 2 * len({text[0] for text in texts}) <= len(texts)):
        return "retrieval"
    return "similarity" if embeds or labels.dtype.kind == "f" or len(np.unique(labels)) > 2 else None


def _table(path: Path, request: ReadRequest) -> tuple[list[str], list[int], list[Row]]:
    """The header, the positions of the one or two text columns, and the rows."""
    if path.suffix.lower() == ".txt":
        return ["text"], [0], [(number, [text]) for number, text in lines(path, request.encoding)]
    if len(keys := tuple(map(plain_name, request.options.input_key))) > 2:
        raise InputError("A tokenizer takes one text or a pair. Give --input-key at most twice.")
    choices = [keys] if keys else [*_PAIRED_COLUMNS, *((name,) for name in _TEXT_COLUMNS)]
    is_json, firsts, encoding = path.suffix.lower() == ".jsonl", [names[0] for names in choices], request.encoding
    table = iter(_json_rows(path, encoding) if is_json else verbatim_rows(path, firsts, encoding)[0])
    for _, cells in islice(table, 5):
        header = [plain_name(cell) for cell in cells]
        if found := next((names for names in choices if set(names) <= set(header)), None):
            break
    else:
        raise InputError(f"'{path}' has no header with a text column ({some(keys or _TEXT_COLUMNS)}). See --input-key.")
    columns, body = [header.index(name) for name in found], []
    for number, cells in table:
        if len(cells) > len(header) or max(columns) >= len(cells):
            raise InputError(
                f"Line {number} of '{path}' has {len(cells)} cells, and the header {len(header)}. Mend it."
            )
        if empty := [header[at] for at in columns if not cells[at].strip()]:
            raise InputError(f"Line {number} of '{path}' has no text in '{empty[0]}'. Fill or remove it.")
        if [plain_name(cell) for cell in cells] != header:  # files that were joined repeat it
            body.append((number, cells))
    return header, columns, body


def _json_rows(path: Path, encoding: str | None) -> list[Row]:
    """JSON Lines as a table under a header of every key. A null, a list or an object gives an empty cell."""
    records = []
    for number, line in lines(path, encoding):
        try:
            records.append((number, {**json.loads(line)}))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"Line {number} of '{path}' is not a JSON object. Mend it.") from error
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    check_limit(len(keys), _MOST_KEYS, "different keys", path)

    def cell(value: Any) -> str:
        return "" if value is None or isinstance(value, list | dict) else str(value)

    return [(0, keys), *((number, [cell(record.get(key)) for key in keys]) for number, record in records)]
