"""What a training run noted beside its weights: the epoch, scores, and its settings."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from modeltool.core.limits import MAX_NESTING
from modeltool.core.manifest import MANIFEST_KEY
from modeltool.load.checkpoint.files.locate import as_mapping
from modeltool.load.checkpoint.files.plain import array_of, plain_record
from modeltool.load.checkpoint.files.unpickle import Placeholder
from modeltool.load.stated import Statements, entries_of

_SCORE = re.compile(r"(^|_)(acc|accuracy|prec|top|loss|score|metric|map|miou|f1|best)\d*($|_)", re.IGNORECASE)
_RECORD = re.compile(r"(Namespace|AttributeDict|EasyDict)$")
_SECTIONS = ("args", "hyper_parameters", "hparams", "config", "cfg", "meta", "metrics", "train_args")


@dataclass(frozen=True)
class Notes:
    epoch: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    stated: Statements = field(default_factory=Statements)  # of the architecture, the inputs and the classes
    settings: dict[str, Any] = field(default_factory=dict)  # of the run, such as its image size
    arguments: dict[str, Any] = field(default_factory=dict)  # of the model's class, as Lightning saves them
    arguments_name: str | None = None  # the one parameter that took them all, if there was one


def read_notes(root: Any, holds_the_weights: bool, config: Mapping[str, Any], label: str) -> Notes:
    """Where the `root` itself `holds_the_weights`, its tensors are the model's. `config` is a config.json beside it."""
    top = as_mapping(root) or {}
    beside = {key: item for key, item in top.items() if not (holds_the_weights and isinstance(item, torch.Tensor))}
    header = getattr(root, "_metadata", {})
    header = {key: text for key, text in header.get("", {}).items() if key != MANIFEST_KEY}
    records = (plain_record(beside), plain_record({"metadata": header}), {"config": config}, _loss_in(top))
    entries = list(_entries(root))
    numbers = {key: number for _, key, value in entries if (number := _number(value)) is not None}
    results = {key for section, key, _ in entries if section in ("", "metrics")}
    epoch = numbers.get("epoch")
    return Notes(
        epoch=int(epoch) if epoch is not None and np.isfinite(epoch) else None,
        scores={key: value for key, value in numbers.items() if key in results and _SCORE.search(key)},
        stated=Statements([entry for record in records for entry in entries_of(record)], label),
        settings={
            key: value for _, key, value in entries if isinstance(value, int | float | str | list | tuple | dict | None)
        },
        arguments=_plain_entries({key: value for section, key, value in entries if section == "hyper_parameters"}),
        arguments_name=next((v for _, key, v in entries if key == "hparams_name" and isinstance(v, str)), None),
    )


def _loss_in(top: Mapping[Any, Any]) -> dict[str, str]:
    """Lightning saves the loss's buffers among the weights, and only BCE has one of this name."""
    names = (*top, *(as_mapping(top.get("state_dict")) or ()))
    return {"loss": "BCE"} if any(str(name).rpartition(".")[2] == "pos_weight" for name in names) else {}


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
    if (array := array_of(value)) is not None:
        value = array.item() if array.ndim == 0 else None
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None
