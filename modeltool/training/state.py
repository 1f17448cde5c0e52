"""Where a training run stands, and the file from which a killed one goes on."""

import contextlib
import hashlib
import itertools
import pickle
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modeltool.core.errors import InputError
from modeltool.core.files import keeping_inputs, staged
from modeltool.core.messages import warn
from modeltool.core.version import VERSION
from modeltool.load.data.dataset import Data
from modeltool.load.data.source import Source


@dataclass
class TrainingState:
    phase: int = 0
    position: float = 0  # within the phase, in planned steps; it runs ahead of `step` where time is short
    step: int = 0
    epoch: int = 0
    batch: int = 0  # the next one of the epoch
    seconds: float = 0
    best_loss: float = np.inf
    best_step: int = 0
    best: list[torch.Tensor] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # since the log's last row
    log: list[dict[str, Any]] = field(default_factory=list)


def key_of(settings: object, arrays: Iterable[np.ndarray], parts: Iterable[Data]) -> str:
    """A digest of all that a run depends on, so that only the same run resumes it."""
    hasher = hashlib.sha256(repr((VERSION, torch.__version__, settings)).encode())
    for content in itertools.chain((array.tobytes() for array in arrays), *map(_contents, parts)):
        hasher.update(content)
    return hasher.hexdigest()


def _contents(data: Data) -> Iterator[bytes]:
    """Every sample and every label. Files are not decoded, so a few samples stand for the preprocessing."""
    yield from (array.tobytes() for array in data.first(4).inputs.values())
    yield from (digest.to_bytes(8) for _, digest in data.fingerprints())
    for head in [data.of_head(name) for name in data.heads] or [data]:
        yield from _labels(head)


def _labels(data: Data) -> Iterator[bytes]:
    source = data.source
    if not isinstance(source, Source):
        yield from (np.asarray(target).tobytes() for batch in data.batches() for target in batch.targets or ())
    elif source.labels is not None:
        yield repr((source.class_names, data.spec.classes)).encode() + source.labels[data.indices].tobytes()
    elif source.target is not None:
        yield from (np.asarray(source.target(number)).tobytes() for number in data.indices.tolist())


def own_state_file(wanted: Path) -> Path:
    """This name, or where somebody else's file has it, the first numbered one that is free or ours."""
    numbered = (wanted.with_suffix(f".{number}{wanted.suffix}") for number in itertools.count(2))
    names = itertools.chain([wanted], numbered)
    return next(name for name in names if not (name.is_file() or name.is_dir()) or read_state(name))


def save_state(file: Path, content: dict[str, Any]) -> None:
    try:
        with staged(file) as scratch:
            torch.save(content, scratch)
    except (InputError, RuntimeError):  # torch reports a full disk as the latter
        warn(f"Cannot save '{file}', so training goes on without. A restart resumes from the last state saved.")


def read_state(file: Path | None) -> dict[str, Any] | None:
    """What some run of training saved there, if one did."""
    with contextlib.suppress(OSError, RuntimeError, ValueError, pickle.UnpicklingError), keeping_inputs(apart=True):
        content = torch.load(file, "cpu", weights_only=True) if file and zipfile.is_zipfile(file) else None
        if isinstance(content, dict) and content.keys() >= {"key", "state", "values", "stepper", "norms"}:
            return content
    return None
