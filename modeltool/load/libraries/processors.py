"""Describing a transformers image processor, by running it on test images.

Samples go through the processor itself. The description serves flags that change one step, and graphs that take
pixels. It cannot be read from the settings: the same keys mean different things to different processor classes.
"""

import contextlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from modeltool.core.provenance import Source
from modeltool.core.spec import Preprocess

Processor = Callable[[np.ndarray], np.ndarray]  # height × width × channel bytes to channel × height × width floats
_ORIGIN = "the model's image processor"
_PROBES = ((360, 480), (540, 360))
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box"}
_WORST_LEVELS = 1.5  # of 255: resizing rounds to whole levels


def observe(processor: Any, channels: int) -> Preprocess:
    """Describe the processor's effect as a `Preprocess`. If none has that effect, the result says so."""

    def run(pixels: np.ndarray) -> np.ndarray:
        image = Image.fromarray(np.ascontiguousarray(pixels[..., :3] if channels == 3 else pixels[..., 0]))
        return np.asarray(processor(images=image, return_tensors="pt")["pixel_values"][0], np.float64)

    settings = json.loads(processor.to_json_string()) | {"image_processor_type": type(processor).__name__}
    found = colours = size = None
    with contextlib.suppress(Exception):  # it wants more than an image, or gives more than one
        colours = _colours(run, channels)
        shapes = {run(np.zeros((*probe, 3), np.uint8)).shape for probe in _PROBES}
        size = shape[1:] if len(shapes) == 1 and len(shape := shapes.pop()) == 3 else None
        found = colours and _geometry(run, colours)
    found = found or replace(colours or Preprocess(origin=_ORIGIN), resize=size, unsupported=type(processor).__name__)
    interpolation = _FILTERS.get(getattr(processor, "resample", 2), "bilinear")
    found = replace(found, source=Source.STATED, size_source=Source.STATED)
    return replace(found, interpolation=interpolation, processor=json.dumps(settings))


def _colours(run: Processor, channels: int) -> Preprocess | None:
    """Solid images show the scale, the offset and the order of the channels."""
    tint = np.array([200, 100, 50])
    black, white, tinted = (run(np.full((*_PROBES[0], 3), colour, np.uint8)) for colour in (0, 255, tint))
    if black.ndim != 3 or len(black) != channels:
        return None
    low, high, seen = (pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2] for pixels in (black, white, tinted))
    levels = 255 * (seen - low) / (high - low)
    orders = {None: tint[:channels], "bgr": tint[::-1]}
    for color in (name for name, order in orders.items() if np.allclose(levels, order, atol=0.05)):
        mean, std = (
            tuple(float(f"{value:.6g}") + 0 for value in values) for values in (-low / (high - low), 1 / (high - low))
        )
        is_plain = not any(mean) and set(std) == {1}
        return Preprocess(color=color, mean=None if is_plain else mean, std=None if is_plain else std, origin=_ORIGIN)
    return None


def _geometry(run: Processor, colours: Preprocess) -> Preprocess | None:
    views = [[_view(run, colours, probe, axis) for axis in (0, 1)] for probe in _PROBES]
    if not all(view for pair in views for view in pair):
        return None
    (size, resized), (other_size, other_resized) = (tuple(zip(*pair, strict=True)) for pair in views)
    if size != other_size:
        if size != resized or (size, other_size) == _PROBES:
            return colours if size == resized else None
        return replace(colours, resize=(min(size),))  # it keeps the aspect ratio
    if resized == other_resized:
        return replace(colours, resize=resized, crop=None if resized == size else size)
    return replace(colours, resize=(min(resized),), crop=size) if min(resized) == min(other_resized) else None


def _view(run: Processor, colours: Preprocess, probe: tuple[int, int], axis: int) -> Any:
    """Measure the output's length along an axis, and the resized image's, of which it must be the middle.

    A ramp over `n` resized pixels rises by 255 / n a pixel, and has half its height in the middle.
    """
    ramp = (np.indices(probe)[axis] + 0.5) * 255 / probe[axis]
    dither = np.random.default_rng(0).uniform(-0.5, 0.5, probe)  # so that rounding averages out
    output = run((ramp + dither).round().clip(0, 255).astype(np.uint8)[..., None].repeat(3, 2))[0]
    levels = 255 * (output * (colours.std or (1,))[0] + (colours.mean or (0,))[0])
    line = levels.mean(1 - axis)
    places = np.arange(len(line)) - (len(line) - 1) / 2
    slope, middle = np.polyfit(places[2:-2], line[2:-2], 1)
    is_straight = np.abs(np.moveaxis(levels, axis, 1) - middle - slope * places)[:, 2:-2].max() <= _WORST_LEVELS
    return (len(line), round(255 / slope)) if is_straight and abs(middle - 127.5) <= slope + 0.5 else None
