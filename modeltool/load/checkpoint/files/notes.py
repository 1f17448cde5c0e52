"""What a training run noted beside its weights: the epoch, scores, and the model's name."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from modeltool.core.limits import MAX_NESTING
from modeltool.load.checkpoint.files.locate import as_mapping
from modeltool.load.checkpoint.files.unpickle import Placeholder

_SCORE = re.compile(r"(^|_)(acc|accuracy|prec|top|loss|score|metric|map|miou|f1|best)\d*($|_)", re.IGNORECASE)
_ARCHITECTURE_KEYS = ("arch", "architecture", "model", "model_name", "backbone")
_RECORD = re.compile(r"(Namespace|AttributeDict|EasyDict)$")
_SECTIONS = ("args", "hyper_parameters", "hparams", "config", "cfg", "meta", "metrics", "train_args")


@dataclass(frozen=True)
class Notes:
    epoch: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    model_names: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # of the run, such as its image size
    arguments: dict[str, Any] = field(default_factory=dict)  # of the model's class, as Lightning saves them
    arguments_name: str | None = None  # the one parameter that took them all, if there was one


def read_notes(root: Any) -> Notes:
    entries = list(_entries(root))
    numbers = {key: number for _, key, value in entries if (number := _number(value)) is not None}
    results = {key for section, key, _ in entries if section in ("", "metrics")}
    epoch = numbers.get("epoch")
    return Notes(
        epoch=int(epoch) if epoch is not None and np.isfinite(epoch) else None,
        scores={key: value for key, value in numbers.items() if key in results and _SCORE.search(key)},
        model_names=tuple(v for _, key, v in entries if key in _ARCHITECTURE_KEYS and isinstance(v, str)),
        settings={
            key: value for _, key, value in entries if isinstance(value, int | float | str | list | tuple | dict | None)
        },
        arguments=_plain_entries({key: value for section, key, value in entries if section == "hyper_parameters"}),
        arguments_name=next((v for _, key, v in entries if key == "hparams_name" and isinstance(v, str)), None),
    )


def _plain_entries(entries: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    """Keep the entries that are data. An object of an unknown class counts only if it is a dict or a Namespace."""
    kept = {}
    for key, value in entries.items() if depth < MAX_NESTING else ():
        if isinstance(value, Mapping) or (isinstance(value, Placeholder) and _RECORD.search(value.origin)):
            kept[key] = _plain_entries(as_mapping(value) or {}, depth + 1)
        elif isinstance(value, Placeholder):
            kept |= {} if (number := _number(value)) is None else {key: int(number) if number.is_integer() else number}
        elif not isinstance(value, list | tuple) or not any(isinstance(item, Placeholder) for item in value):
            kept[key] = value
    return kept


def _entries(root: Any) -> Iterator[tuple[str, str, Any]]:
    top = as_mapping(root) or {}
    sections = {"": top, "header": getattr(root, "_metadata", {}).get("", {})}
    for name in _SECTIONS:
        value = top.get(name)
        sections[name] = as_mapping(value) or getattr(value, "__dict__", {})
    for section, entries in sections.items():
        yield from ((section, key, value) for key, value in entries.items() if isinstance(key, str))


def _number(value: Any) -> float | None:
    if isinstance(value, torch.Tensor):
        return float(value.detach()) if value.numel() == 1 and value.is_floating_point() else None
    if isinstance(value, Placeholder) and value.origin.endswith("multiarray.scalar"):
        try:  # numpy pickles a scalar as scalar(dtype(code, ...), raw bytes)
            dtype, raw = value.arguments
            code = dtype.arguments[0]
            return float(np.frombuffer(raw, code)[0]) if re.fullmatch(r"[fiu]\d", code) else None
        except (TypeError, ValueError, AttributeError, IndexError):
            return None
    value = value.item() if isinstance(value, np.number) else value
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None
