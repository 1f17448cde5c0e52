"""Faults in the numbers of a checkpoint."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from modeltool.core.errors import InputError, some
from modeltool.core.report import NOT_IN_JSON
from modeltool.load.checkpoint.files.reparametrised import is_fake_quantizer
from modeltool.load.checkpoint.packed import Stored, row_chunks, rows_of
from modeltool.load.checkpoint.paging import release
from modeltool.load.checkpoint.read import Checkpoint

COLLAPSED_VARIANCE = 1e-10


@dataclass(frozen=True)
class Finding:
    name: str
    problem: str
    count: int
    fatal: bool = field(default=True, metadata=NOT_IN_JSON)


def examine(checkpoint: Checkpoint) -> tuple[Finding, ...]:
    findings = []
    for name, stored in checkpoint.distinct().items():
        if (
            stored.dtype.is_floating_point and stored.shape.numel() and not is_fake_quantizer(name)
        ):  # an idle observer holds ±∞
            totals: Counter[tuple[str, bool]] = Counter()
            for problem, fatal, count in _problems(name, stored, checkpoint):
                totals[problem, fatal] += int(count)
            findings += [Finding(name, problem, count, fatal) for (problem, fatal), count in totals.items() if count]
            release(stored)
    return tuple(findings)


def _problems(name: str, stored: Stored, checkpoint: Checkpoint) -> Iterator[tuple[str, bool, torch.Tensor]]:
    layer, _, leaf = name.rpartition(".")
    has_channels = leaf == "weight" and (len(stored.shape) > 1 or f"{layer}.running_var" in checkpoint.tensors)
    for rows in row_chunks(stored.shape):
        values = rows_of(stored, rows)
        values = values if values.dtype == torch.float64 else values.float()
        peaks = values.abs().amax(1)
        if not peaks.isfinite().all():
            yield "NaN", True, values.isnan().sum()
            # An additive attention mask holds −∞ on purpose, and an open bound of a clamp holds either infinity.
            if {"min", "max"}.isdisjoint(leaf.split("_")):
                yield "infinity", True, (values.isposinf() if "mask" in leaf else values.isinf()).sum()
        if leaf == "running_var":
            yield "negative variance", True, (values < 0).sum()
            yield "collapsed variance", False, ((values >= 0) & (values < COLLAPSED_VARIANCE)).sum()
        if has_channels:
            yield "dead channel", False, (peaks == 0).sum()


def require_healthy(checkpoint: Checkpoint) -> None:
    fatal = [
        f"{finding.name} ({finding.count} × {finding.problem})" for finding in examine(checkpoint) if finding.fatal
    ]
    if fatal:
        raise InputError(
            f"'{checkpoint.label}' holds invalid numbers: {some(fatal)}. Training probably diverged; "
            "use an earlier checkpoint."
        )
