"""Choosing the weights that pruning keeps, by their magnitude."""

from collections.abc import Sequence

import torch

from modeltool.core.errors import InputError, some
from modeltool.core.messages import warn
from modeltool.load.checkpoint.student import Trained
from modeltool.options.regime import FinetuneOptions


def masks_for(tensors: Sequence[Trained], options: FinetuneOptions) -> dict[Trained, torch.Tensor]:
    """For each pruned weight, which of its elements stay."""
    if not options.prunes:
        return {}
    sizes = {tensor: (tensor.parameter.detach() * tensor.unit).abs() for tensor in tensors if tensor.is_prunable}
    if options.sparsity_pattern == "unstructured":
        masks = {tensor: _largest(size, 1 - (options.sparsity or 0)) for tensor, size in sizes.items()}
    elif options.sparsity not in (None, 0.5):
        raise InputError(f"The pattern 2:4 is a sparsity of 0.5, not {options.sparsity}. Leave --sparsity out.")
    else:
        masks = {tensor: _two_of_four(size) for tensor, size in sizes.items() if size.shape[1] % 4 == 0}
    if not masks:
        raise InputError("The model has no convolution or Linear layer that can be pruned so. Check the filters.")
    if dense := [tensor.info.layer for tensor in sizes if tensor not in masks]:
        warn(f"These layers stay dense, since their inputs do not come in fours: {some(dense)}.")
    warn("Pruning saves no time on a CPU: the runtimes multiply zeros like any other weight.")
    return masks


def _largest(sizes: torch.Tensor, share: float) -> torch.Tensor:
    order = sizes.flatten().argsort(descending=True, stable=True)
    return (order.argsort() < round(share * len(order))).view(sizes.shape)


def _two_of_four(sizes: torch.Tensor) -> torch.Tensor:
    fours = sizes.unflatten(1, (-1, 4))
    return (fours.argsort(dim=2, descending=True, stable=True).argsort(dim=2) < 2).flatten(1, 2)


@torch.no_grad()
def apply_masks(masks: dict[Trained, torch.Tensor]) -> None:
    for tensor, mask in masks.items():
        tensor.parameter.mul_(mask)
