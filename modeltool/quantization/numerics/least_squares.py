"""Fitting a layer to given outputs by least squares, with a ridge toward the weights that it has.

With the inputs X and what the outputs still lack, R = Y − X Wᵀ, the change D of the weights that minimises
‖R − X Dᵀ‖² + Σ ridge · D² solves (XᵀX + diag(ridge)) Dᵀ = XᵀR.
"""

import torch
from torch import Tensor


def weight_change(gram: Tensor, cross: Tensor, ridge: Tensor) -> Tensor:
    """D, from XᵀX, XᵀR and a ridge for each column."""
    return torch.linalg.solve(gram + torch.diag_embed(ridge.expand(gram.shape[:-1])), cross).mT


def fitted(
    weights: Tensor, patches: Tensor, targets: Tensor, has_bias: bool, ridge: float
) -> tuple[Tensor, Tensor | None]:
    """The new weights, as groups × outputs × columns, and the new bias. The `ridge` is a share of the mean variance.

    `patches` is groups × rows × columns, and is overwritten. `targets` is rows × outputs.
    """
    targets = targets.unflatten(1, (len(weights), -1)).transpose(0, 1)
    mean_patch, mean_target = patches.mean(1, keepdim=True), targets.mean(1, keepdim=True)
    if has_bias:
        patches, targets = patches.sub_(mean_patch), targets - mean_target
    gram = patches.mT @ patches
    variance = gram.diagonal(dim1=1, dim2=2).mean(1, keepdim=True).clamp(min=1e-20)
    weights = weights + weight_change(gram, patches.mT @ (targets - patches @ weights.mT), ridge * variance)
    return weights, (mean_target - mean_patch @ weights.mT).flatten() if has_bias else None
