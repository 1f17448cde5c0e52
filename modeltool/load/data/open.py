"""Opening the data to score and the data to calibrate on."""

import functools
import os
from dataclasses import replace
from typing import Any

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.messages import warn
from modeltool.core.spec import InputSpec, Preprocess
from modeltool.core.usercode import import_callable, names_module, names_python_file, user_code
from modeltool.load.data.arrays import as_arrays, from_arrays
from modeltool.load.data.audio import decoded, holds_sound
from modeltool.load.data.dataset import Data
from modeltool.load.data.labels import Outputs, output_names, with_labels
from modeltool.load.data.loaders import Loader, from_object
from modeltool.load.data.readers.find import read_source
from modeltool.load.data.source import ReadRequest, Source
from modeltool.options.groups import DataOptions


def open_data(given: Any, spec: InputSpec, options: DataOptions, outputs: Outputs | None = None) -> Data:
    """Open the samples to score, with labels for the model's `outputs`. Those that --holdout takes are left out."""
    return _open(given, spec, options, outputs, "data", held_out=False)


def open_calibration(
    calib: Any, data: Any, spec: InputSpec, options: DataOptions, outputs: Outputs | None = None
) -> Data | None:
    if calib is not None:
        if options.holdout:
            raise InputError("--holdout cuts the calibration set from --data. Pass it or --calib, not both.")
        return _open(calib, spec, options, outputs, "calib", held_out=False)
    if options.holdout and data is None:
        raise InputError("--holdout cuts the calibration set from --data, which is missing.")
    if data is not None and (options.holdout or options.calib_split):
        return _open(data, spec, options, outputs, "data" if options.holdout else "calib", bool(options.holdout))
    return None


def _open(
    given: Any, spec: InputSpec, options: DataOptions, outputs: Outputs | None, role: str, held_out: bool
) -> Data:
    split = options.split if role == "data" else options.calib_split
    request = ReadRequest(spec, options, role, split, functools.cache(lambda: output_names(outputs, spec)))
    label = os.fspath(given) if isinstance(given, str | os.PathLike) else f"the {type(given).__name__}"
    limit = options.limit if role == "data" and not held_out else options.calib_limit or options.limit
    try:
        source = _source(given, label, request, None if options.holdout else limit)
    except OSError as error:
        raise InputError(f"Cannot read '{error.filename or label}': {error.strerror or error}.") from error
    if source.size == 0:
        raise InputError(f"'{label}' holds no samples. Check the path, and that images have their usual suffix.")
    if isinstance(source, Source):
        spec = source.spec or spec
        source = decoded(source, spec, options.preprocess is not None) if holds_sound(source) else source
    function = None if options.preprocess is None else import_callable(options.preprocess, "--preprocess")
    data = with_labels(Data(label, source, np.arange(source.size), spec, options, function), request, outputs)
    if options.holdout and role == "data":
        if options.holdout >= data.size:
            raise InputError(f"--holdout {options.holdout} leaves nothing to score: the data has {data.size} samples.")
        data = data.split(options.holdout)[held_out]
    return data.at_most(limit or data.size)


def _source(given: Any, label: str, request: ReadRequest, limit: int | None) -> Source | Loader:
    if isinstance(given, Source):
        return given
    if isinstance(given, str | os.PathLike):
        if not (names_python_file(label) or (names_module(label) and not os.path.exists(label))):
            return read_source(label, request)
        factory = import_callable(label, "the data")
        with user_code(f"'{label}'"):
            given = factory(split=request.split) if request.split else factory()
        request = replace(request, split=None)
    if (arrays := as_arrays(given) if not hasattr(given, "column_names") else None) is not None:
        return from_arrays(arrays, request, label)
    return from_object(given, request, limit)


def check_preprocessing(data: Data) -> None:
    settings, options = data.spec.preprocess or Preprocess(), data.options
    if not data.is_preprocessed():
        if options.mean and min(options.mean) > 0 and next(iter(data.first(32).inputs.values())).min() >= 0:
            raise InputError(
                f"'{data.label}' holds floats, which go to the model as they are, and they are not normalised as "
                "--mean says. Save them normalised, or as uint8 pixels."
            )
        if any(value is not None for value in (options.mean, options.std, options.resize, options.crop)):
            warn(f"'{data.label}' holds floats, which go to the model as they are: no preprocessing applies.")
    elif settings.unsupported and not settings.processor and options.mean is None:
        raise InputError(
            f"The model's {settings.unsupported} does something that resizing, cropping and normalising cannot "
            "reproduce. Leave out the flags that change it, or call it yourself: --preprocess file.py:name"
        )
    elif settings.function and data.function is None:
        raise InputError(
            f"This model's inputs are prepared by your function, and a model file never chooses code to run. "
            f"Name it again, with its path: --preprocess {settings.function}"
        )


def without_overlap(calibration: Data, scored: Data) -> tuple[Data, Data]:
    """Give each sample that is in both sets to one: to scoring if that leaves enough to calibrate on."""
    marks = [dict(data.fingerprints()) for data in (calibration, scored)]
    shared = sorted(set(marks[0].values()) & set(marks[1].values()))  # digests, so this order is a random one
    if not shared:
        return calibration, scored
    has_enough = [2 * np.isin(list(found.values()), shared).sum() <= len(found) for found in marks]
    calibrating = 0 if has_enough[0] else len(shared) if has_enough[1] else len(shared) // 2
    kept = []
    for data, found, lost in zip(
        (calibration, scored), marks, (shared[calibrating:], shared[:calibrating]), strict=True
    ):
        numbers = np.array(list(found))[np.isin(list(found.values()), lost)]
        kept.append(replace(data, indices=np.setdiff1d(data.indices, numbers)))
    if not (kept[0].size and kept[1].size):
        raise InputError(f"'{scored.label}' has no sample that is not also calibrated on. Pass another --calib.")
    warn(
        f"{len(shared)} sample(s) are in both the calibration and the scored data. So that none is used twice, "
        f"{kept[0].size} of {calibration.size} calibrate, and {kept[1].size} of {scored.size} are scored."
    )
    return kept[0], kept[1]
