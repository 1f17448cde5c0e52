"""What a training run noted beside its weights: the epoch, scores, and the model's name."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from modeltool.checkpoint.locate import as_mapping
from modeltool.checkpoint.unpickle import Placeholder

_SCORE = re.compile(r"(^|_)(acc|accuracy|prec|top|loss|score|metric|map|miou|f1|best)\d*($|_)", re.IGNORECASE)
_ARCHITECTURE_KEYS = ("arch", "architecture", "model", "model_name", "backbone")
_SECTIONS = ("args", "hyper_parameters", "hparams", "config", "cfg", "meta", "metrics")


@dataclass(frozen=True)
class Notes:
    epoch: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    model_names: tuple[str, ...] = ()


def read_notes(root: Any) -> Notes:
    entries = list(_entries(root))
    numbers = {key: number for _, key, value in entries if (number := _number(value)) is not None}
    results = {key for section, key, _ in entries if section in ("", "metrics")}
    epoch = numbers.get("epoch")
    return Notes(
        epoch=int(epoch) if epoch is not None and np.isfinite(epoch) else None,
        scores={key: value for key, value in numbers.items() if key in results and _SCORE.search(key)},
        model_names=tuple(v for _, key, v in entries if key in _ARCHITECTURE_KEYS and isinstance(v, str)),
    )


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
