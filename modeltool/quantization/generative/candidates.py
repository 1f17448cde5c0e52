"""Every matrix of a generative model in 4 and in 8 bits, and what the extra bits gain."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from modeltool.backends.genai.nbits import BLOCK_SIZE, NBits, packed
from modeltool.backends.torch.generator import TorchGenerator
from modeltool.core.devices import float32_precision
from modeltool.load.data.passages import Passage
from modeltool.quantization.generative.statistics import Curvature, curvatures, input_covariances
from modeltool.quantization.numerics.blockwise import (
    column_gains,
    noise_gains,
    round_blocks,
    round_in_turns,
    shares_left,
)

_WEIGHED_PASSAGES = 16
_WEIGHTS_AT_ONCE = 2**24  # rounding holds about ten copies of them


@dataclass(frozen=True)
class Candidates:
    """The rounded matrices wait on disk, in `folder`."""

    folder: Path
    sizes: dict[str, int]  # the weights of each layer
    losses: dict[str, float]  # the KL that each adds at the fewest bits
    head: str
    curvatures: dict[str, Curvature]
    refitted: dict[str, Path] = field(default_factory=dict)  # the layers that wait in another folder

    def load(self, layer: str, rows: slice, bits: int) -> NBits:
        file = self.refitted.get(layer, self.folder) / f"{layer}.{bits}"
        codes, scales, gains = torch.load(file, weights_only=True)
        return NBits(f"{layer}[{rows.start}:{rows.stop}]", bits, codes[rows], scales[rows], gains)


@torch.no_grad()
def round_model(
    original: TorchGenerator, passages: Sequence[Passage], widths: Sequence[int], folder: Path
) -> Candidates:
    """Round each layer to each of the `widths`. It sees the float model's inputs, so the results mix freely."""
    names = {layer: name for name, layer in original.layers.items()}
    losses: dict[Any, float] = {}
    with float32_precision():
        curvature = curvatures(original, passages[:_WEIGHED_PASSAGES])
        for layers, covariance in input_covariances(original, passages, curvature):
            weights = [layer.weight for layer in layers]
            files = [folder / names[layer] for layer in layers]
            fisher = [block for layer in layers for block in curvature[layer].blocks]
            by_row, by_column = round_together(weights, covariance.damped(centred=False), fisher, widths, files)
            for layer, variance in zip(layers, by_row, strict=True):
                losses[layer] = float(variance @ (shares_left(curvature[layer].blocks) * curvature[layer].later))
        # The head came last. A tied embedding reads the head's integers, so those answer for its error too.
        table = original.head if original.embedding.weight is original.head.weight else original.embedding
        if table is original.embedding:
            _, by_column = round_together([table.weight], [], [], widths, [folder / names[table]])
        losses[table] = losses.get(table, 0) + float(by_column @ curvature[original.embedding].later)
    sizes = {names[layer]: layer.weight.numel() for layer in losses}
    return Candidates(
        folder,
        sizes,
        {names[layer]: loss for layer, loss in losses.items()},
        names[original.head],
        {names[layer]: found for layer, found in curvature.items()},
    )


def round_together(
    matrices: list[torch.Tensor],
    covariances: list[torch.Tensor],
    fisher: list[torch.Tensor],
    widths: Sequence[int],
    files: list[Path],
) -> tuple[Sequence[torch.Tensor], torch.Tensor]:
    """Round and save matrices that read one input. `fisher` has the diagonal blocks for all their outputs.

    For the fewest bits, gives the variance of the error of each matrix's outputs, and that of each column's weights.
    """
    weights = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
    rows, chunks = [len(matrix) for matrix in matrices], -(-weights.numel() // _WEIGHTS_AT_ONCE)
    noise = gains = torch.ones_like(weights[0])
    if covariances:
        noise = torch.cat([noise_gains(block[0]) for block in covariances])
        gains = column_gains(weights[::chunks], noise)
        for block, part in zip(covariances, gains.split([block.shape[-1] for block in covariances]), strict=False):
            block.div_(part).div_(part[:, None])
    noise = noise / gains**2
    for bits in sorted(widths, reverse=True):
        parts, by_row, by_column = [], [], torch.zeros_like(gains)
        for chunk, blocks in _in_chunks(weights, fisher if bits < 8 else [], chunks):
            given = chunk * gains, covariances, noise, bits, BLOCK_SIZE
            codes, scales, errors = round_in_turns(*given, blocks) if blocks else round_blocks(*given)
            parts.append((packed(codes, bits), scales.half()))
            by_row.append(scales.square().repeat_interleave(BLOCK_SIZE, 1)[:, : len(noise)] @ noise / 12)
            by_column += (errors / gains).square().sum(0) / len(weights)
        columns = (torch.cat(column).cpu().split(rows) for column in zip(*parts, strict=True))
        for file, *tensors in zip(files, *columns, strict=True):
            torch.save([*(tensor.clone() for tensor in tensors), 1 / gains.cpu()], f"{file}.{bits}")
    return torch.cat(by_row).cpu().split(rows), by_column.cpu()


def _in_chunks(
    weights: torch.Tensor, fisher: list[torch.Tensor], count: int
) -> list[tuple[torch.Tensor, list[torch.Tensor]]]:
    """About so many parts of the outputs, each with its own blocks of the Fisher matrix."""
    if not fisher:
        return [(chunk, []) for chunk in weights.chunk(count)]
    step = -(-len(fisher) // count)
    parts = [fisher[at : at + step] for at in range(0, len(fisher), step)]
    return list(zip(weights.split([sum(map(len, part)) for part in parts]), parts, strict=True))
