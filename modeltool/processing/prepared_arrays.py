"""What arrays of floats, which go to the model as they are, show of the normalisation that made them."""

from dataclasses import replace

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.provenance import Source
from modeltool.core.spec import Preprocess
from modeltool.load.data.dataset import Data
from modeltool.load.data.settings import image_shape, is_channels_last

Numbers = tuple[float, ...]
USUAL: tuple[tuple[Numbers, Numbers], ...] = (  # mean and standard deviation, of pixels in 0..1
    ((0.0,), (1.0,)),
    ((0.5,), (0.5,)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
)
_SAMPLES = 32
_OVERSHOOT = 0.15  # of the pixels' range: a bicubic filter on floats goes beyond black and white
_LEAST_SPAN = 0.6  # of that range, which a few dozen pictures cover
_FEWEST_LEVELS = 16


def shown_by_arrays(data: Data, settings: Preprocess) -> Preprocess:
    """The settings, with the normalisation that the arrays show, or else as a guess if they speak against it."""
    if (values := _channels_last(data)) is None:
        return settings
    if settings.source.is_known:
        options = data.options
        if any(flag is not None for flag in (options.mean, options.std, options.pixel_max)):
            require_fitting_arrays(data, settings)
        return settings
    for mean, std in USUAL:
        if len(mean) in (1, values.shape[1]) and _are_bytes(values * std + mean):
            return _shown(settings, mean, std)
    if 0 <= values.min() < 0.05 and 0.95 < values.max() <= 1:
        return _shown(settings, *USUAL[0])
    pixels = _as_pixels(values, settings)
    if _are_pixels(pixels) and np.ptp(pixels) > _LEAST_SPAN:
        return settings
    return replace(settings, source=Source.GUESSED)


def require_fitting_arrays(data: Data, settings: Preprocess) -> None:
    """Stop if no picture gives these arrays under the settings."""
    values = _channels_last(data)
    if values is not None and not _are_pixels(_as_pixels(values, settings)):
        raise InputError(
            f"'{data.label}' holds floats from {values.min():.3g} to {values.max():.3g}, and no picture gives those "
            f"under this preprocessing: {settings}. Pass the --mean and --std that made them, or pictures as the data."
        )


def _channels_last(data: Data) -> np.ndarray | None:
    """Some of the data's values as pixels × channels, if it holds prepared pictures."""
    tensors = data.spec.tensors
    if len(tensors) != 1 or image_shape(tensors[0]) is None or data.is_preprocessed():
        return None
    (array,) = data.first(_SAMPLES).inputs.values()
    if array.dtype.kind != "f" or array.ndim != 4 or not np.isfinite(array).all():
        return None
    array = array if is_channels_last(tensors[0]) else np.moveaxis(array, 1, -1)
    return array.reshape(-1, array.shape[-1]) if array.shape[-1] in (1, 3) else None


def _as_pixels(values: np.ndarray, settings: Preprocess) -> np.ndarray:
    """Undo the normalisation. Settings for three channels do not apply to one."""
    mean, std = (np.resize(numbers, values.shape[1]) for numbers in (settings.mean or (0,), settings.std or (1,)))
    return (values * std + mean) / settings.pixel_max


def _are_pixels(pixels: np.ndarray) -> bool:
    return bool(pixels.min() >= -_OVERSHOOT and pixels.max() <= 1 + _OVERSHOOT)


def _are_bytes(pixels: np.ndarray) -> bool:
    """Whether these are whole levels of 255, and so many different ones that this is no accident."""
    levels = 255 * pixels
    whole = levels.round()
    is_whole = np.abs(levels - whole).max() < 0.01 and whole.min() >= 0 and whole.max() <= 255
    return bool(is_whole and len(np.unique(whole)) >= _FEWEST_LEVELS and np.diff(np.unique(whole)).min() == 1)


def _shown(settings: Preprocess, mean: Numbers, std: Numbers) -> Preprocess:
    is_plain = (mean, std) == USUAL[0]
    return replace(
        settings,
        pixel_max=1.0,
        mean=None if is_plain else mean,
        std=None if is_plain else std,
        origin="the values of the arrays",
        source=Source.SHOWN,
    )
