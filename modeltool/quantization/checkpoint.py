"""Integer checkpoints: quantizing weights with no data and no architecture, and the way back."""

from collections.abc import Collection
from dataclasses import replace
from math import prod

import torch

from modeltool.core.manifest import PackedLayout
from modeltool.core.messages import progress
from modeltool.load.checkpoint.packed import CHUNK_ELEMENTS, Packed, Stored, dense, pack, row_chunks, rows_of
from modeltool.load.checkpoint.paging import release
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.options.filters import TensorInfo
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.numerics.grids import Grid, searched

DEFAULT_GROUP_SIZE = 64


def is_weight(info: TensorInfo) -> bool:
    """Vectors (biases, norm scales, BN statistics) and buffers are tiny or delicate, and stay as they are."""
    is_float = info.dtype in ("float32", "float64", "float16", "bfloat16")
    is_gain = info.name.endswith(("weight_g", "weight.original0")) or "mask" in info.name.rpartition(".")[2]
    return is_float and len(info.shape) > 1 and prod(info.shape) > 0 and not (info.is_buffer or is_gain)


def quantize_tensors(
    checkpoint: Checkpoint, names: Collection[str], options: QuantizeOptions, device: torch.device
) -> Checkpoint:
    first = checkpoint.first_names()
    chosen = list(dict.fromkeys(first[name] for name in names))
    packed = {
        name: quantize_tensor(checkpoint.tensors[name], options, device) for name in progress(chosen, "Quantizing")
    }
    return replace(checkpoint, tensors={name: packed.get(first[name], old) for name, old in checkpoint.tensors.items()})


def dequantize_tensors(checkpoint: Checkpoint) -> Checkpoint:
    floats: dict[str, Stored] = {name: dense(stored) for name, stored in checkpoint.distinct().items()}
    return replace(checkpoint, tensors={name: floats[first] for name, first in checkpoint.first_names().items()})


def granularity(options: QuantizeOptions) -> str:
    return options.granularity or ("group" if options.group_size else "channel")


def quantize_tensor(stored: Stored, options: QuantizeOptions, device: torch.device) -> Packed:
    columns, bits, symmetric = prod(stored.shape[1:]), options.weight_bits, not options.asymmetric
    kind = granularity(options)
    group = min(columns, options.group_size or DEFAULT_GROUP_SIZE) if kind == "group" else columns
    whole = _whole_grid(stored, bits, symmetric, device) if kind == "tensor" else None
    codes = torch.empty(stored.shape[0], -(-columns * bits // 8), dtype=torch.uint8)
    scales, zero_points = [], []
    for rows in row_chunks(stored.shape):
        matrix = rows_of(stored, rows).to(device, torch.float32)
        # Zero is on every grid, so filling the last group with zeros does not sway its scale.
        groups = torch.nn.functional.pad(matrix, (0, -columns % group)).reshape(-1, group)
        grid = whole or searched(groups, *groups.aminmax(dim=1, keepdim=True), bits, symmetric)
        codes[rows] = pack(grid.codes(groups).view(len(matrix), -1)[:, :columns].to("cpu", torch.uint8), bits)
        scales.append(grid.scale.view(1 if whole else len(matrix), -1).cpu())
        zero_points.append(grid.zero_point.view_as(scales[-1]).to("cpu", torch.uint8))
    release(stored)
    parts = 1 if whole else len(scales)
    layout = PackedLayout(bits, tuple(stored.shape), str(stored.dtype).removeprefix("torch."), group)
    return Packed(layout, codes, torch.cat(scales[:parts]), None if symmetric else torch.cat(zero_points[:parts]))


def _whole_grid(stored: Stored, bits: int, symmetric: bool, device: torch.device) -> Grid:
    step = 1 + stored.shape.numel() // CHUNK_ELEMENTS
    samples, extremes = [], list[torch.Tensor]()
    for rows in row_chunks(stored.shape):
        values = rows_of(stored, rows).flatten().float()
        samples.append(values[::step].clone())
        extremes += values.aminmax()
    low, high = (value.view(1, 1).to(device) for value in torch.stack(extremes).aminmax())
    return searched(torch.cat(samples)[None].to(device), low, high, bits, symmetric)
