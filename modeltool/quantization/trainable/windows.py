"""The ONNX operators that work on neighbouring pixels, in torch: convolutions, pools, Pad and Resize."""

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from modeltool.load.onnxfile.graph import attribute
from modeltool.quantization.layers import window_pads


def _padded(x: Tensor, pads: list[int], mode: str = "constant", value: float = 0) -> Tensor:
    """`pads` is in ONNX's order, for the last axes."""
    rank = len(pads) // 2
    while rank and not pads[0] and not pads[rank]:  # torch mirrors only the last axes
        pads, rank = pads[1:rank] + pads[rank + 1 :], rank - 1
    last_axis_first = [pads[at + side] for at in range(rank)[::-1] for side in (0, rank)]
    return functional.pad(x, last_axis_first, mode, value if mode == "constant" else None) if rank else x


def _steps(node: ir.Node, name: str, x: Tensor, usual: int = 1) -> list[int]:
    return list(attribute(node, name, [usual] * (x.ndim - 2)))


def convolution(node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rank, pads = x.ndim - 2, window_pads(node, weight.shape[2:], x.shape[2:])
    x, even = (x, pads[:rank]) if pads[:rank] == pads[rank:] else (_padded(x, pads), [0] * rank)
    x = x.contiguous(memory_format=torch.channels_last) if rank == 2 else x
    settings = _steps(node, "strides", x), even, _steps(node, "dilations", x), attribute(node, "group", 1)
    return getattr(functional, f"conv{rank}d")(x, weight, bias, *settings)


def transposed_convolution(node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    settings = _steps(node, "strides", x), 0, _steps(node, "output_padding", x, 0), attribute(node, "group", 1)
    whole = getattr(functional, f"conv_transpose{x.ndim - 2}d")(
        x, weight, bias, *settings, _steps(node, "dilations", x)
    )
    return _padded(whole, [-size for size in attribute(node, "pads", ())])


def max_pool(node: ir.Node, x: Tensor) -> Tensor:
    kernel = list(attribute(node, "kernel_shape"))
    x = _padded(x, window_pads(node, kernel, x.shape[2:]), value=-torch.inf)
    settings = _steps(node, "strides", x), 0, _steps(node, "dilations", x), bool(attribute(node, "ceil_mode", 0))
    return getattr(functional, f"max_pool{x.ndim - 2}d")(x, kernel, *settings)


def average_pool(node: ir.Node, x: Tensor) -> Tensor:
    kernel = list(attribute(node, "kernel_shape"))
    pads, pool = window_pads(node, kernel, x.shape[2:]), getattr(functional, f"avg_pool{x.ndim - 2}d")

    def pooled(values: Tensor) -> Tensor:
        return pool(_padded(values, pads), kernel, _steps(node, "strides", x), 0, bool(attribute(node, "ceil_mode", 0)))

    counts_padding = attribute(node, "count_include_pad", 0) or not any(pads)
    return pooled(x) if counts_padding else pooled(x) / pooled(torch.ones_like(x[:1, :1]))


def pad(node: ir.Node, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None) -> Tensor:
    sizes, chosen = [0] * (2 * x.ndim), range(x.ndim) if axes is None else axes.tolist()
    for axis, before, after in zip(chosen, *pads.view(2, -1).tolist(), strict=True):
        sizes[axis % x.ndim], sizes[axis % x.ndim + x.ndim] = before, after
    mode = {"edge": "replicate", "wrap": "circular"}.get(given := attribute(node, "mode", "constant"), given)
    return _padded(x, sizes, mode, 0 if value is None else value.item())


_NEAREST = {
    "floor": torch.floor,
    "ceil": torch.ceil,
    "round_prefer_floor": lambda places: (places - 0.5).ceil(),
    "round_prefer_ceil": lambda places: (places + 0.5).floor(),
}


def resize(
    node: ir.Node, x: Tensor, _region: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    """Nearest or linear, one axis after the other."""
    mapping = attribute(node, "coordinate_transformation_mode", "half_pixel")
    for at, axis in enumerate(attribute(node, "axes", range(x.ndim))):
        old = x.shape[axis]
        scale = int(sizes[at]) / old if sizes is not None else float(scales[at])  # type: ignore[index]
        if (new := int(sizes[at]) if sizes is not None else int(old * scale)) == old:
            continue
        places = torch.arange(new, device=x.device, dtype=torch.float32)
        if mapping == "align_corners":
            places = places * (old - 1) / max(1, new - 1)
        else:
            places = places / scale if mapping == "asymmetric" else (places + 0.5) / scale - 0.5
        places = places.clamp(0, old - 1)
        if attribute(node, "mode", "nearest") == "nearest":
            x = x.index_select(axis, _NEAREST[attribute(node, "nearest_mode", "round_prefer_floor")](places).long())
        else:
            low, high = (x.index_select(axis, index.long()) for index in (places.floor(), places.ceil()))
            x = low + (high - low) * places.frac().view(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return x
