"""Decoding images, and the geometry and normalisation of `Preprocess`."""

import io
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, ImageOps

from modeltool.core.errors import InputError
from modeltool.core.spec import Preprocess

LETTERBOX_GREY = 114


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
    """Resize and crop to height × width × channels pixels. Sizes round as in torchvision's Resize and CenterCrop."""
    if is_deep(image):  # floats on the scale of bytes keep all 16 bits
        image, channels = (
            Image.fromarray(np.asarray(image, np.float32) / 257),
            channels or (1 if settings.color == "grey" else 3),
        )
    is_grey = settings.color == "grey" or channels == 1 or image.mode == "F"
    mode = "F" if image.mode == "F" else "L" if is_grey else "RGBA" if channels == 4 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    original = height, width = image.height, image.width
    if settings.resize:
        if settings.letterbox:
            ratio = min(settings.resize[0] / height, settings.resize[-1] / width)
            whole = math.ceil if settings.rounds_up else round
            height = min(max(1, whole(height * ratio)), settings.resize[0])
            width = min(max(1, whole(width * ratio)), settings.resize[-1])
        elif len(settings.resize) == 2:
            height, width = settings.resize
        else:
            short, long = settings.resize[0], int(settings.resize[0] * max(original) / min(original))
            height, width = (short, long) if height <= width else (long, short)
        if (height, width) != original and settings.interpolation == "linear":
            image = resize_linear(image, height, width)
        elif (height, width) != original:
            image = image.resize((width, height), Image.Resampling[settings.interpolation.upper()])
    rows, columns = settings.size or (height, width)
    top, left = (
        -round((have - want) / 2) if have >= want else (want - have) // 2
        for have, want in ((height, rows), (width, columns))
    )
    if (rows, columns) != (height, width):
        fill = (LETTERBOX_GREY if settings.letterbox else 0,) * len(mode)
        canvas = Image.new(mode, (columns, rows), fill[0] if is_grey else fill)
        canvas.paste(image, (left, top))
        image = canvas
    pixels = np.asarray(image).reshape(rows, columns, -1)
    if is_grey and channels:
        pixels = pixels.repeat(channels, axis=2)
    scale = (height / original[0], width / original[1])
    framing = Framing(original, (rows, columns), scale, (top, left))
    return pixels[..., ::-1] if settings.color == "bgr" else pixels, framing


def resize_linear(image: Image.Image, height: int, width: int) -> Image.Image:
    """Resize from the four nearest pixels. Bytes round as with OpenCV's INTER_LINEAR, whose weights have 11 bits."""
    if image.mode == "F":
        steps = (image.width / width, 0, 0, 0, image.height / height, 0)
        return image.transform((width, height), Image.Transform.AFFINE, steps, Image.Resampling.BILINEAR)

    def taps(have: int, want: int) -> list[tuple[np.ndarray, np.ndarray]]:
        first, share = np.divmod(((np.arange(want) + 0.5) * (have / want) - 0.5).astype(np.float32), 1)
        sides = ((first, 1 - share), (first + 1, share))
        return [(at.astype(int).clip(0, have - 1), np.rint(part * 2**11).astype(np.int32)) for at, part in sides]

    pixels, total = np.asarray(image).reshape(image.height, image.width, -1), 2
    for rows, weight in taps(image.height, height):
        across = sum(pixels[rows][:, columns] * part[:, None] for columns, part in taps(image.width, width))
        total += (across >> 4) * weight[:, None, None] >> 16
    return from_pixels(np.asarray(total >> 2, np.uint8))


def normalise(pixels: np.ndarray, settings: Preprocess) -> np.ndarray:
    """Scale and normalise channels × height × width bytes."""
    values = pixels.astype(np.float32, order="C")
    if settings.pixel_max != 255:
        values /= np.float32(255 / settings.pixel_max)
    for flag, numbers, apply in (("--mean", settings.mean, np.subtract), ("--std", settings.std, np.divide)):
        if numbers and len(numbers) not in (1, len(values)):
            raise InputError(f"{flag} has {len(numbers)} values, and the images have {len(values)} channel(s).")
        if numbers:
            apply(values, np.array(numbers, np.float32)[:, None, None], out=values)
    return values


def augment(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A random crop from the image padded by an eighth, and a horizontal flip half of the time."""
    _, height, width = image.shape
    rows, columns = height // 8, width // 8
    padded = np.pad(image, ((0, 0), (rows, rows), (columns, columns)), "reflect")
    top, left = random.integers(0, 2 * rows + 1), random.integers(0, 2 * columns + 1)
    cropped = padded[:, top : top + height, left : left + width]
    return cropped[..., ::-1] if random.random() < 0.5 else cropped
