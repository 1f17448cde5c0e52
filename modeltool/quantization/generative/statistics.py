"""What rounding needs to know of a model's Linear layers: their inputs, and how much their outputs count."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from modeltool.backends.torch.generator import TorchGenerator
from modeltool.core.messages import progress
from modeltool.load.data.passages import Passage
from modeltool.quantization.generative.stream import ReachedError, Stream
from modeltool.quantization.numerics.covariance import Covariance

WIDEST = 4096  # columns in a block of a covariance
_OUTPUTS_A_BLOCK = 192  # of a Fisher matrix; most of it lies within an attention head
_OWN_DAMPING, _SHARED_DAMPING = 0.3, 0.06  # of each output's own entry, and of the mean one


@dataclass(frozen=True)
class Curvature:
    """The diagonal of the Fisher matrix of a layer's output: noise of variance v there costs a KL of ½ Σ v · curvature.

    The first token stands apart: every other one attends to it, so its values may count hundreds of times more.
    """

    first: torch.Tensor
    later: torch.Tensor
    blocks: list[torch.Tensor]  # along the diagonal of the whole matrix, up to a factor


def curvatures(original: TorchGenerator, passages: Sequence[Passage]) -> dict[nn.Module, Curvature]:
    """From the gradients of tokens that are drawn from the model's own predictions."""
    first: dict[nn.Module, Any] = defaultdict(float)
    later: dict[nn.Module, Any] = defaultdict(float)
    blocks: dict[nn.Module, dict[int, Any]] = defaultdict(lambda: defaultdict(float))
    zero, seeded = torch.zeros((), device=original.device, requires_grad=True), torch.Generator().manual_seed(0)

    def count(layer: nn.Module, gradient: torch.Tensor) -> None:
        rows = gradient.flatten(0, -2)
        squares, sizes = rows.square(), rows.norm(dim=1, keepdim=True)
        first[layer] += squares[0].cpu() / len(passages)
        later[layer] += squares[1:].mean(0).cpu() / len(passages)
        tempered = rows / (sizes / (sizes.mean() + 1e-30)).clamp(min=1).sqrt()  # or a few tokens would fill the blocks
        for at, part in enumerate(tempered.split(_OUTPUTS_A_BLOCK, 1)):
            blocks[layer][at] += (part.T @ part).cpu()

    def watch(layer: nn.Module, _: object, output: torch.Tensor) -> torch.Tensor:
        output = output + zero  # the weights take no gradient, so this starts one
        output.register_hook(partial(count, layer))
        return output

    with ExitStack() as hooks, torch.enable_grad():
        for layer in original.layers.values():
            hooks.enter_context(layer.register_forward_hook(watch))
        for block in original.blocks:  # so that only one block's activations are held
            hooks.enter_context(patch.object(block, "forward", partial(checkpoint, block.forward, use_reentrant=False)))
        for passage in progress(passages, "Weighing layers"):
            logits = original.forward(original.inputs(passage))
            drawn = torch.multinomial(logits.detach().softmax(-1).cpu(), 1, generator=seeded)[:, 0]
            nn.functional.cross_entropy(logits, drawn.to(logits.device), reduction="sum").backward()
    return {layer: Curvature(first[layer], later[layer], [*map(_damped, blocks[layer].values())]) for layer in first}


def _damped(block: torch.Tensor) -> torch.Tensor:
    block = block / (block.diagonal().mean() + 1e-30)
    return block + torch.diag(_OWN_DAMPING * block.diagonal() + _SHARED_DAMPING)


def input_covariances(
    original: TorchGenerator, passages: Sequence[Passage], curvature: dict[nn.Module, Curvature]
) -> Iterator[tuple[list[nn.Linear], Covariance]]:
    """For each block in turn, and then the head: the layers that read one input, and that input's covariance."""
    stream = Stream(original, passages)
    groups: dict[nn.Module, tuple[list[nn.Linear], Covariance]] = {}
    seen: list[tuple[torch.Tensor, list[nn.Linear]]] = []

    def note(layer: nn.Linear, arguments: tuple[torch.Tensor]) -> None:
        if not any(tensor is arguments[0] for tensor, _ in seen):
            seen.append((arguments[0], []))
        next(layers for tensor, layers in seen if tensor is arguments[0]).append(layer)
        if layer is original.head:
            raise ReachedError

    for block in progress([*original.blocks, original.head], "Rounding"):
        with ExitStack() as hooks:
            for layer in (module for module in block.modules() if isinstance(module, nn.Linear)):
                hooks.enter_context(layer.register_forward_pre_hook(note))
            for _passage in stream.advance(block):
                for tensor, layers in seen:
                    _, covariance = groups.setdefault(layers[0], (layers, Covariance(tensor.shape[-1], WIDEST)))
                    covariance.add(weighted_rows(tensor, first_token_weight([curvature[layer] for layer in layers])))
                seen.clear()
        while groups:
            yield groups.popitem()[1]


def weighted_rows(tensor: torch.Tensor, first: float) -> torch.Tensor:
    """A copy as 1 × tokens × channels, in whose products the first token counts `first` times."""
    rows = tensor.reshape(1, -1, tensor.shape[-1]).clone()
    rows[0, 0] *= first**0.5
    return rows


def first_token_weight(found: list[Curvature]) -> float:
    first, later = sum(float(part.first.sum()) for part in found), sum(float(part.later.sum()) for part in found)
    return min(max(first / (later + 1e-30), 1), 1000)
