"""Rounding a layer's weights so that its outputs change least. No graph knowledge here.

Weights are groups × outputs × columns, in units of their scale. With the error e = w − q and the covariance H
of the layer's input, the output error is e H eᵀ. For H = L Lᵀ that is ‖e L‖², so rounding the columns from
last to first, each towards  w_k + Σ_{j>k} e_j L_jk / L_kk,  cancels as much of the earlier error as it can.
This is the solution of GPTQ, without inverting H.
"""

from dataclasses import dataclass

import torch

_BLOCK = 128


@dataclass(frozen=True)
class WeightLimits:
    """|q| ≤ `largest`, and |q_k + q_partner(k)| ≤ `pair`. A partner of −1 means none."""

    largest: int
    pair: int | None = None
    partners: torch.Tensor | None = None

    @property
    def lowest(self) -> int:
        """The lowest code. With few bits, it is the extra one that two's complement has below zero."""
        return -self.largest - (self.largest < 63)


def smallest_scale(weights: torch.Tensor, limits: WeightLimits) -> torch.Tensor:
    """For each output, the scale at which its weights just meet the limits."""
    scale = weights.abs().amax(-1, keepdim=True) / limits.largest
    if limits.pair is not None and limits.partners is not None:
        sums = weights + weights[..., limits.partners] * (limits.partners >= 0)
        scale = torch.maximum(scale, sums.abs().amax(-1, keepdim=True) / limits.pair)
    return scale


def clipping_scale(weights: torch.Tensor, importance: torch.Tensor, limits: WeightLimits) -> torch.Tensor:
    """For each output, the scale with the least squared error, each column weighted by its `importance`."""
    full = smallest_scale(weights, limits).clamp(min=1e-30)
    shares = torch.linspace(1, 0.3, 15, device=weights.device)
    units = weights / full
    errors = [
        (round_nearest(units / share, limits).mul_(share).sub_(units).square_() * importance).sum(-1, keepdim=True)
        for share in shares
    ]
    return full * shares[torch.stack(errors).argmin(0)]


def round_nearest(weights: torch.Tensor, limits: WeightLimits) -> torch.Tensor:
    rounded = weights.round().clamp(limits.lowest, limits.largest)
    if limits.pair is not None and limits.partners is not None:
        is_second = (limits.partners >= 0) & (limits.partners < torch.arange(weights.shape[-1], device=weights.device))
        partner = rounded[..., limits.partners] * is_second
        rounded = rounded.clamp(-limits.pair - partner, limits.pair - partner)
    return rounded


class _Columns:
    """The integers so far, column first. The extra last column stays zero: the partner of those with none."""

    def __init__(self, weights: torch.Tensor, limits: WeightLimits) -> None:
        self.weights, self.limits = weights.permute(2, 0, 1).contiguous(), limits
        self.integers = weights.new_zeros(len(self.weights) + 1, *self.weights.shape[1:])
        self.partners = None if limits.pair is None or limits.partners is None else limits.partners.tolist()

    def set(self, column: int, wish: torch.Tensor) -> torch.Tensor:
        rounded = wish.round()
        if self.partners is not None and self.limits.pair is not None:
            partner = self.integers[self.partners[column]]
            rounded.add_(partner).clamp_(-self.limits.pair, self.limits.pair).sub_(partner)
        return torch.clamp(rounded, self.limits.lowest, self.limits.largest, out=self.integers[column])


class _BlockColumns(_Columns):
    """Columns whose scale changes from block to block. No unit suits them all, so `integers` holds real values."""

    def __init__(self, weights: torch.Tensor, scales: torch.Tensor, block_size: int, half: int) -> None:
        super().__init__(weights, WeightLimits(half - 1))
        self.scales, self.block_size, self.half = scales.T.contiguous(), block_size, half

    def set(self, column: int, wish: torch.Tensor) -> torch.Tensor:
        scale = self.scales[column // self.block_size]
        return torch.mul((wish / scale).round_().clamp_(-self.half, self.half - 1), scale, out=self.integers[column])


def round_with_feedback(
    weights: torch.Tensor, covariances: list[torch.Tensor], limits: WeightLimits, descents: int
) -> torch.Tensor:
    """Round so that each column makes up for those before. `covariances` are the diagonal blocks of H."""
    return _round(_Columns(weights, limits), covariances, descents)


def round_blocks_with_feedback(
    weights: torch.Tensor,
    covariances: list[torch.Tensor],
    scales: torch.Tensor,
    block_size: int,
    half: int,
    descents: int,
) -> torch.Tensor:
    """The same for a matrix of real values, with `scales` of outputs × blocks. Gives scale · (−half..half − 1)."""
    return _round(_BlockColumns(weights[None], scales, block_size, half), covariances, descents)[0]


def _round(columns: _Columns, covariances: list[torch.Tensor], descents: int) -> torch.Tensor:
    start, blocks = 0, []
    for covariance in covariances:
        # The columns with the most variance go first, while many others can still absorb their error.
        order = covariance.diagonal(dim1=1, dim2=2).mean(0).argsort(stable=True)
        blocks.append(((order + start).tolist(), covariance[:, order][:, :, order]))
        start += len(order)
        _feed_back(columns, *blocks[-1])
    for _ in range(descents):
        for block in blocks:
            _descend(columns, *block)
    return columns.integers[:-1].permute(1, 2, 0)


def _factor(covariance: torch.Tensor) -> torch.Tensor:
    lower, failed = torch.linalg.cholesky_ex(covariance)
    if failed.any():  # float32 lost a nearly singular matrix; more damping moves towards plain rounding
        lower = torch.linalg.cholesky(covariance + torch.diag_embed(covariance.diagonal(dim1=1, dim2=2)))
    return lower / lower.diagonal(dim1=1, dim2=2)[:, None, :]


def _feed_back(columns: _Columns, order: list[int], covariance: torch.Tensor) -> None:
    lower = _factor(covariance)
    weights = columns.weights[order].transpose(0, 1).contiguous()  # groups × columns × outputs
    wishes = weights.clone()
    for end in range(len(order), 0, -_BLOCK):
        begin = max(0, end - _BLOCK)
        for at in range(end - 1, begin - 1, -1):
            error = weights[:, at] - columns.set(order[at], wishes[:, at])
            wishes[:, begin:at].addcmul_(lower[:, at, begin:at, None], error[:, None])
        errors = weights[:, begin:end] - columns.integers[order[begin:end]].transpose(0, 1)
        wishes[:, :begin] += lower[:, begin:end, :begin].mT @ errors


def _descend(columns: _Columns, order: list[int], covariance: torch.Tensor) -> None:
    """Give each column in turn the integer that is best while the others hold still."""
    pull = covariance / covariance.diagonal(dim1=1, dim2=2)[:, :, None]
    for end in range(len(order), 0, -_BLOCK):
        begin = max(0, end - _BLOCK)
        errors = (columns.weights[order] - columns.integers[order]).transpose(0, 1)
        moves = pull[:, begin:end] @ errors
        for at in range(end - 1, begin - 1, -1):
            before = columns.integers[order[at]].clone()
            step = before - columns.set(order[at], before + moves[:, at - begin])
            moves[:, : at - begin].addcmul_(pull[:, begin:at, at, None], step[:, None])
