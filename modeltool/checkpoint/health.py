"""Faults in the numbers of a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from modeltool.checkpoint.packed import Stored, row_chunks, rows_of
from modeltool.checkpoint.paging import release
from modeltool.checkpoint.read import Checkpoint
from modeltool.core.errors import InputError, some

COLLAPSED_VARIANCE = 1e-10
_FATAL = ("NaN", "infinity", "negative variance")


@dataclass(frozen=True)
class Finding:
    name: str
    problem: str
    count: int

    @property
    def fatal(self) -> bool:
        return self.problem in _FATAL


def examine(checkpoint: Checkpoint) -> tuple[Finding, ...]:
    findings = []
    for name, stored in checkpoint.distinct().items():
        if stored.dtype.is_floating_point and stored.shape.numel():
            totals: dict[str, int] = {}
            for problem, count in _problems(name, stored, checkpoint):
                totals[problem] = totals.get(problem, 0) + int(count)
            findings += [Finding(name, problem, count) for problem, count in totals.items() if count]
            release(stored)
    return tuple(findings)


def _problems(name: str, stored: Stored, checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
    layer, _, leaf = name.rpartition(".")
    has_channels = leaf == "weight" and (len(stored.shape) > 1 or f"{layer}.running_var" in checkpoint.tensors)
    for rows in row_chunks(stored.shape):
        values = rows_of(stored, rows)
        values = values if values.dtype == torch.float64 else values.float()
        peaks = values.abs().amax(1)
        if not peaks.isfinite().all():
            yield "NaN", values.isnan().sum()
            # An additive attention mask holds −∞ on purpose.
            yield "infinity", (values.isposinf() if "mask" in leaf else values.isinf()).sum()
        if leaf == "running_var":
            yield "negative variance", (values < 0).sum()
            yield "collapsed variance", ((values >= 0) & (values < COLLAPSED_VARIANCE)).sum()
        if has_channels:
            yield "dead channel", (peaks == 0).sum()


def require_healthy(checkpoint: Checkpoint) -> None:
    fatal = [f"{one.name} ({one.count} × {one.problem})" for one in examine(checkpoint) if one.fatal]
    if fatal:
        raise InputError(
            f"'{checkpoint.label}' holds invalid numbers: {some(fatal)}. Training probably diverged; "
            "use an earlier checkpoint."
        )
