"""`modeltool data-stats`."""

from collections import Counter
from dataclasses import dataclass
from typing import Unpack

import numpy as np

from modeltool.core.messages import progress, warn
from modeltool.core.report import Report, with_warnings
from modeltool.core.spec import InputSpec, shape_text
from modeltool.load.data.classes import two_spellings
from modeltool.load.data.open import open_data
from modeltool.load.data.settings import resolve_inputs
from modeltool.options.declare import check_names, pick
from modeltool.options.groups import DataOptions
from modeltool.options.keywords import DataKeywords
from modeltool.options.sources import DataSource


@dataclass(frozen=True, kw_only=True)
class DataStatsReport(Report):
    """The statistics of a data set, as the model would see it."""

    data: str
    samples: int
    skipped: tuple[str, ...]
    preprocessing: str
    shapes: dict[str, int]
    mean: tuple[float, ...]  # for each channel or feature of the first input
    std: tuple[float, ...]
    class_counts: dict[str, int]


@with_warnings
def data_stats(data: DataSource, **options: Unpack[DataKeywords]) -> DataStatsReport:
    """Measure the mean and std to normalise with, pooled over all pixels, and count each class's samples."""
    check_names(options, DataOptions)
    chosen = pick(DataOptions, options)
    opened = open_data(data, resolve_inputs(InputSpec(), (), chosen), chosen)
    opened = opened if chosen.batch_size or chosen.resize else opened.in_batches_of(8)
    names = getattr(opened.source, "class_names", None) or opened.source.index_names or ()
    if twins := two_spellings(names):
        warn(f"'{opened.label}' has the labels '{twins[0]}' and '{twins[1]}'. If they are one class, spell them alike.")
    shapes, classes = Counter[str](), Counter[int]()
    count, centre, total, squares = 0, None, np.zeros(1), np.zeros(1)
    for batch in progress(opened.batches(), "Reading", opened.batch_count):
        array = next(iter(batch.inputs.values()))
        shapes[shape_text(array.shape[1:])] += len(array)
        array = array[:, None] if array.ndim == 1 else array
        axis = 3 if array.ndim == 4 and array.shape[3] <= 4 < array.shape[1] else 1
        rows = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1).astype(np.float64)
        centre = rows.mean(1) if centre is None else centre  # sums around it do not cancel
        rows -= centre[:, None]
        count, total, squares = count + rows.shape[1], total + rows.sum(1), squares + np.square(rows).sum(1)
        if getattr(opened.source, "coco", None) is None:
            classes.update(index for target in batch.targets or () for index in _classes(np.asarray(target)))
    assert centre is not None
    return DataStatsReport(
        data=opened.label,
        samples=shapes.total(),
        skipped=tuple(sorted(opened.skipped)),
        preprocessing=opened.preprocessing(),
        shapes=dict(shapes.most_common(10)),
        mean=tuple((centre + total / count).tolist()),
        std=tuple(np.sqrt((squares / count - (total / count) ** 2).clip(min=0)).tolist()),
        class_counts={names[at] if 0 <= at < len(names) else str(at): classes[at] for at in sorted(classes)},
    )


def _classes(target: np.ndarray) -> list[int]:
    """The classes that a label, a one-hot or multi-label row, or a mask mentions."""
    if target.ndim == 1 and target.dtype.kind in "biuf":
        return np.flatnonzero(target).tolist() if np.isin(target, (0, 1)).all() else []
    return np.unique(target).astype(int).tolist() if target.dtype.kind in "biu" else []
