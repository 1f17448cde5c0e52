"""Samples for generative models: text and chats as runs of tokens, and sound with its transcript."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, brief, some
from modeltool.core.files import existing, read_text
from modeltool.core.spec import FREE, InputSpec, TensorSpec
from modeltool.load.data.dataset import Data
from modeltool.load.data.source import Source
from modeltool.load.data.tables import lines
from modeltool.options.groups import DataOptions

PASSAGE_TOKENS = 256
WHISPER_RATE = 16_000
WHISPER_SAMPLES = 30 * WHISPER_RATE
_PIECE = 20_000  # characters that are tokenized at once, so that a large file costs no more than what is used of it
_TEXT_KEYS, _CHAT_KEYS = ("text", "content", "document", "sentence", "prompt"), ("messages", "conversations")


@dataclass(frozen=True)
class Passage:
    tokens: tuple[int, ...] = ()  # for sound: what the original model hears in it, with the special tokens
    sound: np.ndarray | None = field(default=None, compare=False)
    transcript: str | None = None


def passages_of(data: Data) -> list[Passage]:
    """The samples of `open_text`, or clips of sound."""
    passages, transcripts = [], getattr(data.source, "class_names", None)
    for batch in data.in_batches_of(1).batches():
        values = next(iter(batch.inputs.values()))[0]
        if values.dtype.kind == "i":
            passages.append(Passage(tuple(values.tolist())))
        elif not transcripts or batch.targets is None or getattr(data.source, "named_by_folder", False):
            passages.append(Passage(sound=values[:WHISPER_SAMPLES]))
        elif len(values) <= WHISPER_SAMPLES:
            passages.append(Passage(sound=values, transcript=transcripts[batch.targets[0]]))
        else:
            raise InputError(
                f"Whisper hears 30 s at once, and '{data.name(batch.ids[0])}' is longer. Cut it into clips."
            )
    return passages


def open_text(given: Any, tokenizer: Any, length: int, most: int | None, options: DataOptions) -> Data:
    """A seeded choice of different runs of up to `length` tokens, from a file or from a list of texts or chats."""
    label, key = "the list" if isinstance(given, list) else str(given), next(iter(options.input_key), None)
    records = (
        [(f"Item {at}", item) for at, item in enumerate(given)]
        if isinstance(given, list)
        else _records(given, options.encoding)
    )
    shuffle = random.Random(options.seed).shuffle
    pieces = [piece for where, record in records for piece in _pieces(record, where, key)]
    shuffle(pieces)
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    found: dict[tuple[int, ...], None] = {}
    for where, piece in pieces:
        text = piece if isinstance(piece, str) else _templated(piece, tokenizer, where)
        tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        tokens, step = tokens[len(start) :] if tokens[:1] == start else tokens, length - len(start)
        runs = ((*start, *tokens[at : at + step]) for at in range(0, len(tokens), step))
        found.update((run, None) for run in runs if len(run) > 1)
        if most and len(found) >= 4 * most:  # more than is needed, so that the choice spreads over many pieces
            break
    if not found:
        raise InputError(f"'{label}' holds no text.")
    shuffle(passages := list(found))
    size, spec = len(passages[:most]), InputSpec((TensorSpec("input_ids", (1, FREE), "int64"),))
    preparation = f"the model's tokenizer, in passages of {length} tokens"
    source = Source(size, lambda at: {"input_ids": np.array(passages[at], np.int64)}, preparation=preparation)
    return Data(label, source, np.arange(size), spec, options)


def _records(given: Any, encoding: str | None) -> list[tuple[str, Any]]:
    path = existing(given, "The text") if isinstance(given, str | Path) else None
    if path is None or path.is_dir() or path.suffix.lower() not in ("", ".txt", ".md", ".raw", ".jsonl"):
        raise InputError(f"A language model takes plain text (.txt) or JSON Lines (.jsonl), and '{given}' is neither.")
    if path.suffix.lower() != ".jsonl":
        return [(f"'{path}'", read_text(path, encoding=encoding).strip())]
    records = []
    for number, line in lines(path, encoding):
        try:
            records.append((f"Line {number} of '{path}'", json.loads(line)))
        except (ValueError, RecursionError) as error:
            raise InputError(f"Line {number} of '{path}' is not JSON. Mend it.") from error
    return records


def _pieces(record: Any, where: str, key: str | None) -> Iterator[tuple[str, Any]]:
    """A text in pieces, or a chat whole."""
    keys = (key,) if key else (*_CHAT_KEYS, *_TEXT_KEYS)
    if isinstance(record, dict):
        record = next((record[name] for name in keys if record.get(name) is not None), None)
    if isinstance(record, str):
        yield from ((where, record[at : at + _PIECE]) for at in range(0, len(record), _PIECE))
    elif isinstance(record, list) and all(
        isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in record
    ):
        yield where, record
    else:
        raise InputError(
            f"{where} has neither a text nor messages with a role and a content, under {some(keys, 7)}. "
            "Mend it, or name its key with --input-key."
        )


def prompt_tokens(tokenizer: Any, text: str) -> list[int]:
    """As transformers prompts a model: with a user's message in the chat template, or with none, a text to continue."""
    if not tokenizer.chat_template:
        return tokenizer(text, verbose=False)["input_ids"]
    chat = _templated([{"role": "user", "content": text}], tokenizer, "A prompt", awaits_answer=True)
    return tokenizer(chat, add_special_tokens=False, verbose=False)["input_ids"]


def fitting_prompt(tokenizer: Any, text: str, context_length: int) -> tuple[int, ...]:
    """The tokens of a prompt that leaves room for an answer."""
    tokens = tuple(prompt_tokens(tokenizer, text))
    if not 0 < len(tokens) < context_length:
        raise InputError(f"The prompt has {len(tokens):,} tokens, and must have 1 to {context_length - 1:,}.")
    return tokens


def clips_of(sound: np.ndarray) -> list[Passage]:
    """A sound in pieces of the length that Whisper hears."""
    return [Passage(sound=clip) for clip in np.split(sound, range(WHISPER_SAMPLES, len(sound), WHISPER_SAMPLES))]


def _templated(messages: list[dict[str, Any]], tokenizer: Any, where: str, awaits_answer: bool = False) -> str:
    if not tokenizer.chat_template:
        raise InputError(f"{where} is a chat, and the model has no chat template. Give it plain text.")
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=awaits_answer)
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(f"{where} does not fit the model's chat template ({brief(error, 160)}). Mend it.") from error
