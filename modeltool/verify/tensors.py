"""Statistics of stored tensors, computed in chunks so that a huge tensor needs little extra memory."""

import math
from dataclasses import dataclass

import torch

from modeltool.load.checkpoint.packed import Stored, row_chunks, rows_of
from modeltool.load.checkpoint.paging import release
from modeltool.verify.difference import decibels


@dataclass(frozen=True)
class TensorStatistics:
    min: float
    max: float
    mean: float
    std: float
    l1: float
    l2: float
    # Percent that is all zero. A filter is one index of the first axis, a channel one of the second.
    sparsity: float
    kernel_sparsity: float | None
    filter_sparsity: float | None
    channel_sparsity: float | None
    channel_norms: list[float] | None  # L2, along the first axis


@dataclass(frozen=True)
class Change:
    max_error: float
    relative_error: float  # ‖difference‖ / ‖reference‖
    fidelity_db: float


def _real(values: torch.Tensor) -> torch.Tensor:
    return (values.abs() if values.is_complex() else values).double()


def statistics(stored: Stored, channel_norms: bool = False) -> TensorStatistics:
    shape, count = stored.shape, stored.shape.numel()
    if not count:
        return TensorStatistics(math.nan, math.nan, math.nan, math.nan, 0, 0, 0, None, None, None, None)
    parts, norms = [], []
    zeros = zero_kernels = 0
    live_channels = torch.zeros(shape[1] if len(shape) > 1 else 1, dtype=torch.bool)
    for rows in row_chunks(shape):
        values = _real(rows_of(stored, rows))
        var, mean = torch.var_mean(values, correction=0)
        parts.append([values.numel(), *map(float, (mean, var, *values.aminmax(), values.abs().sum()))])
        norms.append(values.norm(dim=1))
        live = (values != 0).reshape(len(values), len(live_channels), -1)
        kernels = live.any(2)
        zeros += live.numel() - int(live.count_nonzero())
        zero_kernels += kernels.numel() - int(kernels.count_nonzero())
        live_channels |= kernels.any(0)
    release(stored)
    sizes, means, variances, lows, highs, sums = torch.tensor(parts, dtype=torch.float64).T
    mean = (sizes * means).sum() / count
    by_row, is_matrix = torch.cat(norms), len(shape) > 1
    return TensorStatistics(
        min=float(lows.min()),
        max=float(highs.max()),
        mean=float(mean),
        std=float(((sizes * (variances + (means - mean) ** 2)).sum() / max(1, count - 1)).sqrt()),
        l1=float(sums.sum()),
        l2=float(by_row.norm()),
        sparsity=100 * zeros / count,
        kernel_sparsity=100 * zero_kernels / (shape[0] * shape[1]) if len(shape) > 2 else None,
        filter_sparsity=100 * float((by_row == 0).double().mean()) if is_matrix else None,
        channel_sparsity=100 * float((~live_channels).double().mean()) if is_matrix else None,
        channel_norms=by_row.tolist() if channel_norms and is_matrix else None,
    )


def change(reference: Stored, other: Stored) -> Change:
    largest = signal = noise = 0.0
    for rows in row_chunks(reference.shape) if reference.shape.numel() else ():
        values = _real(rows_of(reference, rows))
        error = values - _real(rows_of(other, rows))
        largest = max(float(error.abs().max()), largest)
        signal, noise = signal + float(values.norm()) ** 2, noise + float(error.norm()) ** 2
    release(reference)
    release(other)
    relative = math.sqrt(noise / signal) if signal else math.inf if noise else 0.0
    return Change(largest, relative, decibels(signal, noise) if math.isfinite(signal + noise) else math.nan)
