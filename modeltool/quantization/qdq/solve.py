"""The integer weights and the corrected bias of one layer."""

from dataclasses import dataclass

import numpy as np
import torch

from modeltool.core.targets import Target
from modeltool.quantization.efforts import Effort
from modeltool.quantization.layers import Layer
from modeltool.quantization.numerics.rounding import (
    WeightLimits,
    clipping_scale,
    round_nearest,
    round_with_feedback,
    smallest_scale,
)
from modeltool.quantization.qdq.statistics import LayerInput

_CLIPS_BELOW = 31  # from 6 bits on, clipping any weight costs more than the finer steps gain
LARGEST_BIAS = 2**30  # leaves the other half of int32 to the sum of products


@dataclass(frozen=True)
class Solution:
    integers: np.ndarray  # int8, in the stored layout
    scale: np.ndarray
    bias: np.ndarray | None
    # uint8 × uint8 kernels are slower but never saturate. Only weights on a checkpoint's grid can need them.
    as_unsigned: bool = False
    bits: int = 8

    def broadcast_scale(self, layer: Layer) -> np.ndarray:
        return layer.by_output(self.scale)


@dataclass(frozen=True)
class Wanted:
    """Weights and a bias to round in place of a layer's own, and the mean input that they were fitted on."""

    weights: torch.Tensor
    bias: np.ndarray | None
    mean: torch.Tensor


def limits_for(layer: Layer, bits: int, target: Target, runs_on_integers: bool, device: torch.device) -> WeightLimits:
    """The integers that the layer's kernel takes. The depthwise kernel adds in 32 bits, so it has no pair limit."""
    largest = 2 ** (bits - 1) - 1
    if layer.is_depthwise or not runs_on_integers:
        return WeightLimits(largest)
    if target.pair_limit is None or 2 * largest < target.pair_limit:
        return WeightLimits(min(largest, target.weight_limit))
    if layer.is_conv and layer.stored.shape[1] % 2 and layer.columns > layer.stored.shape[1] > 1:
        # With an odd number of channels, ONNX Runtime's pairs run on into the next tap, and OpenVINO's start anew.
        return WeightLimits(target.pair_limit // 2)
    return WeightLimits(largest, target.pair_limit, layer.partners().to(device))


def solve(
    layer: Layer,
    seen: LayerInput | None,
    input_scale: float | None,
    limits: WeightLimits,
    effort: Effort,
    device: torch.device,
    wanted: Wanted | None = None,
) -> Solution:
    """Round the weights and correct the bias. `input_scale` is None where the layer computes in float."""
    weights, bias = (wanted.weights, wanted.bias) if wanted else (layer.matrix().to(device), layer.bias())
    can_shift = layer.bias_slot is not None and seen is not None
    blocks = seen.covariance.damped(can_shift) if seen is not None and seen.covariance is not None else []
    if is_coarse := limits.largest < _CLIPS_BELOW:
        variances = [block.diagonal(dim1=1, dim2=2)[:, None] for block in blocks] or [weights.new_ones(1)]
        scale = clipping_scale(weights, torch.cat(variances, -1), limits)
    else:
        scale = smallest_scale(weights, limits)
    if bias is not None and input_scale is not None and layer.node.op_type != "MatMul":
        needed = torch.tensor(np.abs(bias) / (input_scale * LARGEST_BIAS), device=device)
        scale = torch.maximum(scale, needed.expand(scale.numel()).view_as(scale).float())
    scale = torch.where(scale > 1e-20, scale, scale.max().clamp(min=1e-20) * 2**-10)
    if blocks:
        integers = round_with_feedback(weights / scale, blocks, limits, effort.descents + is_coarse)
    else:
        integers = round_nearest(weights / scale, limits)
    if seen is not None and can_shift:  # the weights' error times the mean input is a constant
        error = ((weights - integers * scale).double() @ (wanted or seen).mean[:, :, None]).flatten().cpu().numpy()
        bias = error if bias is None else bias + error
    return Solution(layer.as_stored(integers.to("cpu", torch.int8).numpy()), scale.flatten().cpu().numpy(), bias)


def on_stored_grid(layer: Layer, integers: torch.Tensor, input_scale: float, limits: WeightLimits) -> Solution | None:
    """The layer's weights as `integers` times one scale an output, if that is what they are."""
    weights, bias = layer.matrix(), layer.bias()
    if integers.numel() != weights.numel():
        return None
    integers = integers.reshape(weights.shape)
    scale = (weights * integers).sum(-1, keepdim=True) / integers.square().sum(-1, keepdim=True).clamp(min=1)
    integers = integers * scale.sign()
    scale = torch.where(scale == 0, scale.abs().max().clamp(min=1e-20), scale.abs())
    fits = ((weights / scale - integers).abs() <= 0.01 + integers.abs() / 128).all() and integers.abs().max() <= 127
    overflows = bias is not None and (np.abs(bias) > LARGEST_BIAS * input_scale * scale.flatten().numpy()).any()
    if not fits or overflows:
        return None
    saturates = limits.pair is not None and bool((smallest_scale(integers, limits) > 1).any())
    return Solution(layer.as_stored(integers.to(torch.int8).numpy()), scale.flatten().numpy(), bias, saturates)
