"""Rounding a matrix with a scale for each block of columns."""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from modeltool.quantization.numerics.rounding import round_blocks_with_feedback

_SHARES = {4: (1.08, 1.04, 1.0, 0.96, 0.92, 0.88, 0.84), 8: (1.004,)}  # of the scale that just holds a block, to try
_HALF = torch.finfo(torch.float16)
_DESCENTS = {4: 1, 8: 0}
_TURNS = 4  # in which the outputs are rounded; twice as many gain a few percent, in twice the time
_NOISE_POWER = 0.3  # 0.25 in theory; clipping favours a little more


def noise_gains(covariance: torch.Tensor) -> torch.Tensor:
    """The output error that a unit of rounding noise in each column leaves, once later columns have made up for it."""
    order = covariance.diagonal().argsort(stable=True)
    lower, failed = torch.linalg.cholesky_ex(covariance[order][:, order])
    return covariance.diagonal().clone() if failed else lower.diagonal().square()[order.argsort()]


def column_gains(weights: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Gains s for the columns, to be taken off the input again.

    A block's step grows with its columns' sizes σ s, so the error is about Σ (σ s)² · Σ noise / s², which is least
    at s² = √noise / σ. The same gains flatten the input's outliers, which the kernel rounds to 8 bits.
    """
    sizes = (weights / weights.norm(dim=1, keepdim=True).clamp(min=1e-20)).norm(dim=0)
    gains = noise**_NOISE_POWER / sizes.clamp(min=0.01 * sizes.mean().item() + 1e-20).sqrt()
    return gains / gains.log().mean().exp()


def _blocks(values: torch.Tensor, block_size: int) -> torch.Tensor:
    return pad(values, (0, -values.shape[-1] % block_size)).unflatten(-1, (-1, block_size))


def _best_scales(blocks: torch.Tensor, importance: torch.Tensor, bits: int) -> torch.Tensor:
    """For each block, the float16 scale with the least weighted error.

    The codes reach one step further below zero than above, and the scale's sign gives that side to the largest weight.
    """
    half = 2 ** (bits - 1)
    full = blocks.take_along_dim(blocks.abs().argmax(-1, keepdim=True), -1) / -half
    scales = torch.stack([full * share for share in _SHARES[bits]]).clamp(-_HALF.max, _HALF.max).half().float()
    scales[scales == 0] = _HALF.tiny
    errors = [
        (blocks / scale).round_().clamp_(-half, half - 1).mul_(scale).sub_(blocks).square_().mul_(importance).sum(-1)
        for scale in scales
    ]
    return scales.take_along_dim(torch.stack(errors).min(0, keepdim=True).indices[..., None], 0)[0]


def round_blocks(
    weights: torch.Tensor, covariances: list[torch.Tensor], noise: torch.Tensor, bits: int, block_size: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The codes as outputs × blocks × block_size, offset by half their range; their scales; and the weights' errors.

    With no `covariances`, each weight gets its nearest code.
    """
    scales, half = _best_scales(_blocks(weights, block_size), _blocks(noise, block_size), bits), 2 ** (bits - 1)
    rounded = weights
    if covariances:
        rounded = round_blocks_with_feedback(weights, covariances, scales[..., 0], block_size, half, _DESCENTS[bits])
    steps = (_blocks(rounded, block_size) / scales).round_().clamp_(-half, half - 1)
    errors = (steps * scales).flatten(1)[:, : weights.shape[1]] - weights
    return (steps + half).byte(), scales[..., 0], errors


def round_in_turns(
    weights: torch.Tensor,
    covariances: list[torch.Tensor],
    noise: torch.Tensor,
    bits: int,
    block_size: int,
    fisher: Sequence[torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The same as `round_blocks`, and later outputs also make up for earlier ones, as later columns do.

    The loss is tr(Eᵀ F E H), where `fisher` has the diagonal blocks of F. Once the outputs a have the errors E_a, it is
    least if the others, b, aim at their weights less F_bb⁻¹ F_ba E_a. That takes most of the loss out of attention's
    queries and keys, since the scores depend on few directions of a head.
    """
    fisher = [block.to(weights.device) for block in fisher]
    sizes, wishes, turns = [len(block) for block in fisher], weights.clone(), torch.cat([*map(_turns, fisher)])
    errors, parts = torch.zeros_like(weights), []
    for turn in turns.unique():
        now = turns == turn
        codes, scales, errors[now] = round_blocks(wishes[now], covariances, noise, bits, block_size)
        parts.append((codes, scales, errors[now] + wishes[now] - weights[now]))
        for block, own, wish, error in zip(fisher, *(one.split(sizes) for one in (turns, wishes, errors)), strict=True):
            done, left = own == turn, own > turn
            wish[left] -= torch.linalg.solve(block[left][:, left], block[left][:, done]) @ error[done]
    places = turns.argsort(stable=True).argsort()
    codes, scales, errors = (torch.cat(column)[places] for column in zip(*parts, strict=True))
    return codes, scales, errors


def shares_left(fisher: Sequence[torch.Tensor]) -> torch.Tensor:
    """For each output, the share of its rounding's loss that later turns do not make up for."""
    shares = []
    for block in fisher:
        turns, left = _turns(block), block.diagonal().clone()
        for turn in turns.unique():
            now, later = turns == turn, turns > turn
            cross = block[later][:, now]
            left[now] -= (cross * torch.linalg.solve(block[later][:, later], cross)).sum(0)
        shares.append(left / block.diagonal())
    return torch.cat(shares)


def _turns(block: torch.Tensor) -> torch.Tensor:
    """The outputs that count most go first, while others can still make up for them."""
    return block.diagonal().argsort(descending=True, stable=True).argsort() * _TURNS // len(block)
