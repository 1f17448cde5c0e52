"""From one raw sample to the arrays that the model takes."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, some
from modeltool.core.spec import FREE, InputSpec, Preprocess, TensorSpec, input_name
from modeltool.core.usercode import user_code
from modeltool.load.data import images, processors
from modeltool.load.data.arrays import to_numpy
from modeltool.load.data.images import Framing
from modeltool.load.data.settings import image_shape, is_channels_last

_CHANNEL_COUNTS = (1, 3, 4)


def prepare(
    raw: dict[str, Any], spec: InputSpec, function: Callable[..., Any] | None
) -> tuple[dict[str, np.ndarray], Framing | None]:
    """Turn a raw sample into the model's inputs. The framing is None where no image was preprocessed."""
    if function is not None:
        raw = _apply(function, raw)
    tensors: list[TensorSpec | None] = (
        [*spec.tensors] or [*(spec.guessed if len(raw) == 1 else ())] or [None] * len(raw)
    )
    if spec.takes_tokens and spec.tensors[-1].name == "token_type_ids" and len(raw) == len(tensors) - 1:
        raw = raw | {"token_type_ids": np.zeros_like(next(iter(raw.values())))}  # every token is of the first text
    if len(tensors) != len(raw):
        raise InputError(
            f"The model takes {some(spec.tensors)}, and the data gives {some(raw)}. Check --input-key and "
            "--input-shape."
        )
    by_name = spec.tensors and all(tensor.name in raw for tensor in spec.tensors)
    values = [raw[tensor.name] for tensor in spec.tensors] if by_name else list(raw.values())
    prepared, framing = {}, None
    for position, (tensor, value) in enumerate(zip(tensors, values, strict=True)):
        key = list(raw)[position]
        name = tensor.name if tensor else key if len(raw) > 1 and not key.startswith("arr_") else None
        if function is None and is_image(value, tensor):
            array, framing = _image(value, tensor, spec.preprocess or Preprocess())
        else:
            array = _as_it_is(value, tensor)
        prepared[name or input_name(position, len(raw))] = array
    return prepared, framing


def _apply(function: Callable[..., Any], raw: dict[str, Any]) -> dict[str, Any]:
    def decoded(file: bytes) -> Any:
        return image if images.is_deep(image := images.decode(file)) else image.convert("RGB")

    given = [decoded(item) if isinstance(item, bytes) else item.copy() for item in raw.values()]
    with user_code("The --preprocess function"):
        result = function(*given)
        if isinstance(result, dict):
            return {key: to_numpy(value) for key, value in result.items()}
        results = result if isinstance(result, tuple) else (result,)
        return {f"arr_{position}": to_numpy(value) for position, value in enumerate(results)}


def is_image(value: Any, tensor: TensorSpec | None) -> bool:
    if isinstance(value, bytes):
        return True
    shape = image_shape(tensor)
    if value.dtype == np.uint8 and value.ndim in (2, 3):
        return tensor is None or shape is not None or (tensor.dtype == "float32" and len(tensor.shape) == 3)
    takes_pixels = shape is not None and tensor is not None and tensor.dtype in ("float32", "float16", "uint8")
    return takes_pixels and value.dtype.kind in "iu" and value.min() >= 0 and value.max() <= 255


def _image(value: Any, tensor: TensorSpec | None, settings: Preprocess) -> tuple[np.ndarray, Framing | None]:
    shape = image_shape(tensor)
    channels = shape[0] if shape and shape[0] != FREE else None
    if settings.processor:
        return _processed(value, tensor, settings, channels or 3)
    if isinstance(value, bytes):
        pixels, framing = images.fit(images.decode(value), settings, channels)
    else:
        value = _channels_last(value.astype(np.uint8, copy=False), tensor)
        if value.shape[2] in _CHANNEL_COUNTS:
            pixels, framing = images.fit(images.from_pixels(value), settings, channels or value.shape[2])
        else:  # more bands than any image mode has
            bands = [images.fit(images.from_pixels(value[..., [at]]), settings, 1) for at in range(value.shape[2])]
            pixels, framing = np.concatenate([band for band, _ in bands], axis=2), bands[0][1]
    planes = pixels.transpose(2, 0, 1)
    if tensor is None or tensor.dtype != "uint8":
        planes = images.normalise(planes, settings)
    else:
        planes = planes.round().clip(0, 255).astype(np.uint8)
    if tensor is not None and is_channels_last(tensor):
        return planes.transpose(1, 2, 0), framing
    return _as_it_is(planes, tensor), framing


def _processed(
    value: Any, tensor: TensorSpec | None, settings: Preprocess, channels: int
) -> tuple[np.ndarray, Framing | None]:
    """Call the model's own image processor."""
    image = (
        images.decode(value)
        if isinstance(value, bytes)
        else images.from_pixels(_channels_last(value.astype(np.uint8), tensor))
    )
    image = images.from_pixels(images.fit(image, Preprocess(), channels)[0].round().astype(np.uint8))
    planes = np.asarray(processors.image_processor(settings.processor)(images=image)["pixel_values"][0], np.float32)
    original, size = (image.height, image.width), planes.shape[-2:]
    framing = Framing(original, size, (size[0] / original[0], size[1] / original[1]))
    if tensor is not None and tensor.dtype == "uint8":  # the model normalises, so that step is undone
        scaled = planes.transpose(1, 2, 0) * (settings.std or 1) + (settings.mean or 0)
        planes = (255 * scaled).round().clip(0, 255).astype(np.uint8)
    framing = images.fit(image, settings, 1)[1] if settings.crop else framing
    return _as_it_is(planes, tensor), None if settings.unsupported else framing


def _channels_last(pixels: np.ndarray, tensor: TensorSpec | None) -> np.ndarray:
    if pixels.ndim == 1:
        pixels = _as_it_is(pixels, tensor).astype(np.uint8)
    if pixels.ndim == 2:
        return pixels[..., None]
    if pixels.ndim != 3:
        raise InputError(f"A sample has the shape {pixels.shape}, and the model takes {tensor}. Check the data.")
    channels = (image_shape(tensor) or (FREE,))[0]
    if pixels.shape[0] == channels != pixels.shape[2]:
        return pixels.transpose(1, 2, 0)
    is_last = pixels.shape[2] == channels or pixels.shape[2] in _CHANNEL_COUNTS
    return pixels if is_last else pixels.transpose(1, 2, 0)


def _as_it_is(array: np.ndarray, tensor: TensorSpec | None) -> np.ndarray:
    """Fit an array's layout and dtype to the input, where its shape leaves no doubt. Values never change."""
    if tensor is None:
        return array.astype(np.float32) if array.dtype.kind == "f" or array.dtype == np.int16 else array
    if np.dtype(tensor.dtype).kind != "f" and array.dtype.kind == "f" and (array != array.round()).any():
        raise InputError(f"The model takes {tensor}, and the data holds fractions. Give it raw integer data.")
    wanted, shape = tensor.sample_shape, image_shape(tensor)
    if shape and array.ndim == 2:
        array = array[..., None] if is_channels_last(tensor) else array[None]
    elif shape and array.ndim == 3 and shape[0] != FREE:
        axis, other = (2, 0) if is_channels_last(tensor) else (0, 2)
        if array.shape[axis] != shape[0] == array.shape[other]:
            array = np.moveaxis(array, other, axis)
    elif array.ndim != len(wanted) and FREE not in wanted and array.size == prod(wanted):
        array = array.reshape(wanted)
    elif shape and array.ndim == 1:
        raise InputError(f"Rows of {array.size} values do not fit {tensor}. Check the data and --input-shape.")
    return array.astype(tensor.dtype, copy=False)
