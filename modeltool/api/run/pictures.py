"""What the HTML report shows beyond the figures: the weights' distributions, and the samples that flipped."""

import io
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from modeltool.api.run.changes import as_image
from modeltool.core.model import Model
from modeltool.load.data.dataset import Data
from modeltool.reports.run_report import Distribution
from modeltool.stages.examine.inspection import layer_weights
from modeltool.verify.paired import Flip

_BINS, _MOST_LAYERS, _MOST_VALUES = 41, 200, 2**16
_THUMBNAILS, _SIDE = 48, 96


def distributions(model: Model) -> tuple[Distribution, ...]:
    found = []
    for name, weights in itertools.islice(layer_weights(model), _MOST_LAYERS):
        values = weights.ravel()
        peak = max(float(values.max()), -float(values.min())) or 1.0
        counts = np.histogram(values[:: 1 + 2 * (values.size // _MOST_VALUES)], _BINS, (-peak, peak))[0]
        found.append(Distribution(name, peak, tuple(counts.tolist())))
    return tuple(found)


def thumbnails(data: Data, flips: Sequence[Flip]) -> dict[int, bytes]:
    """PNG files of the inputs as the model got them, stretched back to the range of pixels."""
    if data.indices is None or not flips:
        return {}
    found = {}
    for batch in replace(data, indices=np.array([flip.number for flip in flips[:_THUMBNAILS]])).batches():
        for number, array in zip(batch.ids.tolist(), next(iter(batch.inputs.values())), strict=True):
            if (image := as_image(array, array, _SIDE)) is None:
                return {}
            file = io.BytesIO()
            image.save(file, "PNG")
            found[number] = file.getvalue()
    return found
