"""Reading calibration samples, none of which may hold NaN or infinity."""

from collections.abc import Iterator

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.core.messages import progress
from modeltool.load.data.dataset import Data


def finite_inputs(data: Data, title: str | None = None) -> Iterator[Arrays]:
    for batch in progress(data.batches(), title, data.batch_count) if title else data.batches():
        for position, array in enumerate(batch.inputs.values()):
            is_usable = array < np.inf if position else np.isfinite(array)  # a further input may be a mask of −∞
            if not (is_finite := is_usable.reshape(len(array), -1).all(1)).all():
                name = data.name(batch.ids[is_finite.argmin()])
                raise InputError(f"Calibration sample '{name}' holds NaN or infinity. Remove it.")
        yield batch.inputs
