"""Where a training run stands, and the file from which a killed one goes on."""

import contextlib
import hashlib
import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modeltool.core.files import keeping_inputs, staged
from modeltool.core.version import VERSION


@dataclass
class State:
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


def key_of(settings: object, arrays: Iterable[np.ndarray]) -> str:
    """A digest of all that a run depends on, so that only the same run resumes it."""
    hasher = hashlib.sha256(repr((VERSION, torch.__version__, settings)).encode())
    for array in arrays:
        hasher.update(array.tobytes())
    return hasher.hexdigest()


def save_state(file: Path, key: str, content: dict[str, Any]) -> None:
    with staged(file) as scratch:
        torch.save({"key": key, **content}, scratch)


def read_state(file: Path | None, key: str) -> dict[str, Any] | None:
    """What this same run saved, if it did."""
    unreadable = (OSError, RuntimeError, EOFError, KeyError, TypeError, pickle.UnpicklingError)
    with contextlib.suppress(*unreadable), keeping_inputs(apart=True):  # it is our own, and will be replaced
        if file is not None and (content := torch.load(file, "cpu", weights_only=True))["key"] == key:
            return content
    return None
