"""Dividing calibration data, so that nothing is measured on the samples that it was fitted or chosen on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.core.messages import progress, warn
from modeltool.load.data.dataset import Data

_FEWEST_TO_SPLIT = 4
_BYTES_HELD, _FEWEST_HELD = 80 * 10**6, 6  # the verdict keeps its samples, and both models' outputs
_BYTES_A_BATCH = 20 * 10**6  # of inputs; the tensors inside a model are many times as large
_ENOUGH = 16  # fewer samples give a fidelity that is off by several dB


@dataclass(frozen=True)
class Samples:
    fit: Data
    search: Data | None
    held: Data  # for the verdict; the same object as `fit` where there are too few

    @property
    def held_back(self) -> int:
        return 0 if self.held is self.fit else self.held.size


def divide(calib: Data, searches: bool) -> Samples:
    calib = replace(calib, largest_batch=max(1, _BYTES_A_BATCH // (size := calib.sample_bytes())))
    most = min(64 if searches else 32, max(_FEWEST_HELD, _BYTES_HELD // size))
    fit, held = set_aside(calib, 0.12 if searches else 0.08, most)
    if held is fit:
        warn("There are too few calibration samples to hold any back, so the fidelity is measured on the fitted ones.")
    fit, search = set_aside(fit, 0.18, 64) if searches else (fit, None)
    return Samples(fit, search, held)


def set_aside(data: Data, share: float, most: int) -> tuple[Data, Data]:
    """The rest, and a share of the samples. Both are `data` itself if it is too small to divide."""
    size = data.size
    if size < _FEWEST_TO_SPLIT:
        return data, data
    count = int(np.clip(size * share, min(_ENOUGH, max(1, size // 3)), most))
    return data.split(count)


def finite_inputs(data: Data, title: str | None = None) -> Iterator[Arrays]:
    for batch in progress(data.batches(), title, data.batch_count) if title else data.batches():
        for position, array in enumerate(batch.inputs.values()):
            is_usable = array < np.inf if position else np.isfinite(array)  # a further input may be a mask of −∞
            if not (is_finite := is_usable.reshape(len(array), -1).all(1)).all():
                name = data.name(batch.ids[is_finite.argmin()])
                raise InputError(f"Calibration sample '{name}' holds NaN or infinity. Remove it.")
        yield batch.inputs
