"""What the HTML report shows beyond the figures: the weights' distributions, and the samples that flipped."""

import io
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from modeltool.data.dataset import Data
from modeltool.measure.paired import Flip
from modeltool.onnxfile.model import OnnxModel
from modeltool.quantization.layers import layers_of
from modeltool.reports.run_report import Distribution

_BINS, _MOST_LAYERS, _MOST_VALUES = 41, 200, 2**16
_THUMBNAILS, _SIDE = 48, 96


def distributions(model: OnnxModel) -> tuple[Distribution, ...]:
    found = []
    for layer in layers_of(model.graph)[:_MOST_LAYERS]:
        values = layer.stored.ravel()
        peak = max(float(values.max()), -float(values.min())) or 1.0
        counts = np.histogram(values[:: 1 + 2 * (values.size // _MOST_VALUES)], _BINS, (-peak, peak))[0]
        found.append(Distribution(layer.name, peak, tuple(counts.tolist())))
    return tuple(found)


def thumbnails(data: Data, flips: Sequence[Flip]) -> dict[int, bytes]:
    """PNG files of the inputs as the model got them, stretched back to the range of pixels."""
    if data.indices is None or not flips:
        return {}
    found = {}
    for batch in replace(data, indices=np.array([flip.number for flip in flips[:_THUMBNAILS]])).batches():
        for number, array in zip(batch.ids.tolist(), next(iter(batch.inputs.values())), strict=True):
            pixels = np.moveaxis(array, 0, -1) if array.ndim == 3 and len(array) in (1, 3) else array
            if pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
                return {}
            pixels = np.nan_to_num(pixels.astype(np.float32))
            pixels = 255 * (pixels - pixels.min((0, 1))) / np.ptp(pixels, (0, 1)).clip(min=1e-9)
            image, file = (
                Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8)),
                io.BytesIO(),
            )
            image.thumbnail((_SIDE, _SIDE))
            image.save(file, "PNG")
            found[number] = file.getvalue()
    return found
