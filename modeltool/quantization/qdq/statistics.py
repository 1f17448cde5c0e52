"""One streamed pass over the calibration data. No activations are kept."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch

from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.load.onnxfile.graph import LAYER_TYPES, is_op, key
from modeltool.load.onnxfile.patterns import relevant_range
from modeltool.quantization.efforts import Effort
from modeltool.quantization.numerics.covariance import Covariance
from modeltool.quantization.numerics.ranges import Histogram
from modeltool.quantization.qdq.placement import Placement

_VALUES_A_SAMPLE = 2**15  # of each tensor, for its histogram
_BYTES_A_RUN = 2**27
# A layer with fewer columns than this gets by on a share of the patches.
_WIDE, _LEAST_SHARE = 240, 0.1


@dataclass
class LayerInput:
    covariance: Covariance | None
    total: torch.Tensor | float = 0
    count: int = 0

    @property
    def mean(self) -> torch.Tensor:
        return torch.as_tensor(self.total / self.count)


@dataclass
class CalibrationStatistics:
    """What calibration saw, by the names of tensors and the keys of layers."""

    histograms: dict[str, Histogram] = field(default_factory=dict)
    inputs: dict[str, LayerInput] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # in the first run


def _counted(placement: Placement) -> list[ir.Value]:
    return list(dict.fromkeys([*placement.grids.values(), *(layer.input for layer in placement.dynamic)]))


def needed_tensors(graph: ir.Graph, placement: Placement) -> list[str]:
    owners = _counted(placement)
    operands = [value for node in graph if is_op(node, *LAYER_TYPES) for value in node.inputs[:2]]
    values = [*owners, *(relevant_range(owner)[0] for owner in owners), *operands]
    return list(dict.fromkeys(value.name for value in values if value and value.name and value.const_value is None))


def gather(
    runs: Iterable[tuple[int, Arrays]],
    samples: int,
    placement: Placement,
    effort: Effort,
    device: torch.device,
    seed: int,
) -> CalibrationStatistics:
    histograms = {owner: Histogram() for owner in _counted(placement)}
    statistics = CalibrationStatistics({owner.name or "": histogram for owner, histogram in histograms.items()})
    layers = [layer for layer in placement.layers if layer.has_patches]
    for layer in layers:
        covariance = Covariance(layer.columns, effort.block) if effort.patches else None
        statistics.inputs[key(layer.node)] = LayerInput(covariance)
    random = np.random.default_rng(seed)
    for count, arrays in runs:
        statistics.shapes = statistics.shapes or {name: array.shape for name, array in arrays.items()}
        tensors = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        for value, histogram in histograms.items():
            _count_values(value, tensors, histogram, count * _VALUES_A_SAMPLE, random)
        for layer in layers:
            found, values = statistics.inputs[key(layer.node)], tensors[layer.input.name or ""]
            total, patches = layer.patch_sum(values)
            found.total, found.count = found.total + total, found.count + patches
            if found.covariance is not None:
                share = min(1, max(_LEAST_SHARE, total.shape[-1] / _WIDE))
                wanted = int(effort.patches * share)
                found.covariance.add(layer.sample_patches(values, -(-wanted * count // samples), random))
    return statistics


def in_small_runs(run: Callable[[Arrays], Arrays], batches: Iterable[Arrays]) -> Iterator[tuple[int, Arrays]]:
    """Run the batches in pieces whose outputs fit a memory budget. Yields each piece's size and outputs."""
    size = 1
    for batch in batches:
        start, total = 0, len(next(iter(batch.values())))
        while start < total:
            count = min(size, total - start)
            arrays = run({name: array[start : start + count] for name, array in batch.items()})
            size = max(1, _BYTES_A_RUN * count // max(1, sum(array.nbytes for array in arrays.values())))
            start += count
            yield count, arrays
            del arrays


def _count_values(
    value: ir.Value, tensors: Mapping[str, torch.Tensor], histogram: Histogram, most: int, random: np.random.Generator
) -> None:
    values = tensors[value.name or ""]
    if not values.numel():
        return
    low, high = map(float, values.aminmax())
    if not np.isfinite(high - low):
        raise InputError(f"On the calibration data, the tensor '{value.name}' holds NaN or infinity. Check the data.")
    # A stride that shares no factor with the size cannot fall in step with the tensor's rows or channels.
    step = next(n for n in range(-(-values.numel() // most), 2**31) if n == 1 or np.gcd(n, values.numel()) == 1)
    picked = slice(int(random.integers(step)), None, step)
    added, floor, ceiling = relevant_range(value)
    if isinstance(floor, np.ndarray):  # one for each channel
        values = torch.maximum(values, values.new_tensor(floor).view(-1, *[1] * (values.ndim - 2)))
        low, floor = float(values.min()), -np.inf
    sample = values.flatten()[picked]
    if added is None:
        exposed = (sample != 0) & (sample > floor) & (sample < ceiling)
        sample, low, high = sample.clamp(floor, ceiling), max(low, floor), min(high, ceiling)
    elif (other := tensors.get(added.name or "")) is not None and other.shape == values.shape:
        # Before Add and ReLU, all values below minus the other summand give the same zero.
        lowest = -other.flatten()[picked]
        exposed, sample = (sample > lowest) & (sample != 0), torch.maximum(sample, lowest.clamp(max=0))
    else:
        exposed = sample != 0
    histogram.widen(low, high)
    histogram.add(sample, int(exposed.count_nonzero()))
