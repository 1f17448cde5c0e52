"""Decoding images, and the geometry and normalisation of `Preprocess`."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, ImageOps

from modeltool.core.spec import Preprocess
from modeltool.load.data import image_steps


@dataclass(frozen=True)
class Framing:
    """Where the original image lies in the model's input: input = original · scale + offset, as (y, x)."""

    original: tuple[int, int]
    size: tuple[int, int]
    scale: tuple[float, float] = (1.0, 1.0)
    offset: tuple[int, int] = (0, 0)

    def to_input(self, points: ArrayLike) -> np.ndarray:
        """Map points, whose last axis is x and y, from the original's pixels to the input's."""
        return np.multiply(points, self.scale[::-1]) + self.offset[::-1]

    def to_picture(self, points: ArrayLike) -> np.ndarray:
        return np.subtract(points, self.offset[::-1]) / self.scale[::-1]


def decode(encoded: bytes) -> Image.Image:
    image: Image.Image = Image.open(io.BytesIO(encoded))
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or (image.mode == "I" and (np.asarray(image) >> 16).any()):
        raise ValueError("its pixels have an unknown range; save the data as a float array")
    return image.convert("RGBA") if image.mode == "P" else image


def decode_mask(encoded: bytes) -> np.ndarray:
    mask = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))))
    if mask.ndim == 3 and (mask[..., :3] != mask[..., :1]).any():
        raise ValueError("its mask is in colour; save class numbers as a greyscale or palette PNG")
    return (mask[..., 0] if mask.ndim == 3 else mask).astype(np.int64)


def decode_picture(encoded: bytes) -> np.ndarray:
    return fit(decode(encoded), Preprocess(), 3)[0]


def is_deep(image: Image.Image) -> bool:
    """Whether the image is grey with 16 bits, which Pillow's conversions would clip at 255."""
    return image.mode.startswith("I")


def upright_size(path: Path) -> tuple[int, int]:
    """The height and width that `decode` would give, from the file's header alone. Pillow turns a TIFF's itself."""
    with Image.open(path) as image:
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return image.size if is_turned and image.format != "TIFF" else (image.height, image.width)


def from_pixels(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def fit(image: Image.Image, settings: Preprocess, channels: int | None) -> tuple[np.ndarray, Framing]:
    """Resize and crop to height × width × channels pixels."""
    if is_deep(image):  # floats on the scale of bytes keep all 16 bits
        image, channels = (
            Image.fromarray(np.asarray(image, np.float32) / 257),
            channels or (1 if settings.color == "grey" else 3),
        )
    is_grey = settings.color == "grey" or channels == 1 or image.mode == "F"
    mode = "RGBA" if channels == 4 else "RGB"
    image = image_steps.Grey().run(image) if is_grey else image if image.mode == mode else image.convert(mode)
    original, resize, frame = (image.height, image.width), image_steps.resizing(settings), image_steps.framing(settings)
    image = resize.run(image) if resize else image
    scale = (image.height / original[0], image.width / original[1])
    offset = frame.offset_for(image.height, image.width) if frame else (0, 0)
    image = frame.run(image) if frame else image
    pixels = np.asarray(image).reshape(image.height, image.width, -1)
    if (is_grey and channels) or settings.color == "bgr":
        order = (0,) * (channels or 1) if is_grey else tuple(range(pixels.shape[2]))[::-1]
        pixels = image_steps.Channels(order).run(pixels)
    return pixels, Framing(original, (image.height, image.width), scale, offset)


def normalise(pixels: np.ndarray, settings: Preprocess) -> np.ndarray:
    """Scale and normalise channels × height × width bytes."""
    return image_steps.normalising(settings).run(pixels)


def augment(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A random crop from the image padded by an eighth, and a horizontal flip half of the time."""
    _, height, width = image.shape
    rows, columns = height // 8, width // 8
    padded = np.pad(image, ((0, 0), (rows, rows), (columns, columns)), "reflect")
    top, left = random.integers(0, 2 * rows + 1), random.integers(0, 2 * columns + 1)
    cropped = padded[:, top : top + height, left : left + width]
    return cropped[..., ::-1] if random.random() < 0.5 else cropped
