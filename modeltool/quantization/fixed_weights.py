"""Telling weights that a formula wrote from weights that were learned.

A learned layer tolerates rounding, since its errors are independent and average out. A Fourier basis relies on exact
cancellation, and a distribution's expectation on its small probabilities. Training leaves noise on every weight, so
weights without any noise were not trained.
"""

import numpy as np

from modeltool.quantization.layers import Layer

_ROWS = 64
_SHORTEST_BUMP, _SHORTEST_WAVE = 6, 16
_QUIET = 1e-3  # of the peak: 60 dB down


def fixed_layers(layers: list[Layer]) -> list[str]:
    """The names of those with fixed weights. None if that is all of them, since something must be quantized."""
    found = [layer.name for layer in layers if _is_fixed(layer)]
    return found if len(found) < len(layers) else []


def _is_fixed(layer: Layer) -> bool:
    weight = np.moveaxis(layer.stored, layer.output_axis, 0)
    if layer.is_depthwise and weight.min() >= 0:  # a blur, which is as safe on integers as a pool
        return False
    taps = max(weight.shape[2:], default=1)
    is_along_taps = taps >= _SHORTEST_WAVE and taps == weight[0, 0].size
    rows = weight.reshape(-1, taps) if is_along_taps else weight.reshape(len(weight), -1)
    rows = rows[:: 1 + len(rows) // _ROWS | 1]
    rows = rows[np.abs(rows).max(1) > _QUIET * np.abs(rows).max()]
    return len(rows) > 0 and (_are_bumps(rows) or _are_waves(rows) or _is_kernel(layer))


def _are_bumps(rows: np.ndarray) -> bool:
    """Whether each row rises to one peak and falls again, as a ramp, a box and a mel filter do."""
    slopes = np.diff(rows)
    has_fallen = np.logical_or.accumulate(slopes < 0, 1)
    has_width = np.count_nonzero(rows, 1).max() > 1  # a row that picks one input is exact on integers
    return rows.shape[1] >= _SHORTEST_BUMP and has_width and rows.min() >= 0 and not (has_fallen & (slopes > 0)).any()


def _are_waves(rows: np.ndarray) -> bool:
    """Whether nearly every row is silent at a quarter of all frequencies, as a sinusoid and a sinc filter are."""
    if rows.shape[1] < _SHORTEST_WAVE:
        return False
    spectra = np.abs(np.fft.rfft(rows * np.blackman(rows.shape[1])))
    return bool((np.quantile(spectra, 0.25, axis=1) < _QUIET * spectra.max(1)).mean() > 0.8)


def _is_kernel(layer: Layer) -> bool:
    """Whether all 2-D filters are multiples of one with mirror symmetry, as in bilinear or bicubic resampling."""
    if layer.stored.ndim != 4 or min(layer.stored.shape[2:]) < 3:
        return False
    filters = layer.stored.reshape(-1, *layer.stored.shape[2:])[: _ROWS**2]
    first = filters[np.abs(filters).sum((1, 2)).argmax()]
    is_mirrored = np.allclose(first, first[::-1, ::-1]) and np.count_nonzero(first) > 1
    multiples = (filters * first).sum((1, 2), keepdims=True) / np.square(first).sum().clip(min=1e-30) * first
    return bool(is_mirrored and np.ptp(first) > 0 and np.abs(filters - multiples).max() < _QUIET * np.abs(first).max())
