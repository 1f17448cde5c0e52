"""The steps from a picture to a model's input. In a graph, `image` is 1 × height × width × channels."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from onnx_ir import DataType
from PIL import Image

from modeltool.core.errors import InputError
from modeltool.core.report import NOT_IN_JSON
from modeltool.core.spec import Preprocess
from modeltool.core.steps import Emit, Step, Values

LETTERBOX_GREY = 114
_LUMA = np.array([[19595], [38470], [7471]], np.float32) / 2**16  # Pillow's weights for grey
_FILTERS: dict[str, Values] = {
    "nearest": {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
}


@dataclass(frozen=True)
class Grey(Step):
    def run(self, image: Image.Image) -> Image.Image:
        return image if image.mode == "F" else image.convert("L")

    def emit(self, op: Emit, values: Values) -> Values:
        grey = op("MatMul", op("Cast", values["image"], to=DataType.FLOAT), _LUMA)
        return {"image": op("Cast", op("Round", grey), to=DataType.UINT8)}


@dataclass(frozen=True)
class Resize(Step):
    rule: Literal["stretch", "shorter_side", "fit", "cover"]
    size: tuple[int, ...]
    interpolation: str
    antialias: bool
    rounds_up: bool = field(default=False, metadata=NOT_IN_JSON)

    def size_for(self, height: int, width: int) -> tuple[int, ...]:
        """Sizes round as in torchvision's Resize, Ultralytics' letterbox and timm's ResizeKeepRatio."""
        if self.rule == "stretch":
            return self.size
        if self.rule == "shorter_side":
            return tuple(self.size[0] * side // min(height, width) for side in (height, width))
        if self.rule == "cover":
            ratio = min(height / self.size[0], width / self.size[1])
            return round(height / ratio), round(width / ratio)
        ratio, whole = min(self.size[0] / height, self.size[1] / width), math.ceil if self.rounds_up else round
        return tuple(
            min(max(1, whole(side * ratio)), most) for side, most in zip((height, width), self.size, strict=True)
        )

    def run(self, image: Image.Image) -> Image.Image:
        height, width = self.size_for(image.height, image.width)
        if (width, height) == image.size:
            return image
        if self.interpolation == "bilinear" and not self.antialias:
            return _from_nearest_four(image, height, width)
        return image.resize((width, height), Image.Resampling[self.interpolation.upper()])

    def emit(self, op: Emit, values: Values) -> Values:
        if self.interpolation not in _FILTERS:
            raise InputError(f"ONNX cannot resize by {self.interpolation}. Pass --interpolation bicubic or bilinear.")
        size, own = op("Identity", list(self.size)), values["original"]
        if self.rule == "shorter_side":
            size = op("Div", op("Mul", own, size), op("ReduceMin", own))
        elif self.rule == "fit":
            exact = op("Cast", own, to=DataType.DOUBLE)
            fitted = op("Round", op("Mul", exact, op("ReduceMin", op("Div", np.array(self.size, float), exact))))
            size = op("Max", op("Cast", fitted, to=DataType.INT64), [1])
        elif self.rule == "cover":
            exact = op("Cast", own, to=DataType.DOUBLE)
            covering = op("Div", exact, op("ReduceMin", op("Div", exact, np.array(self.size, float))))
            size = op("Cast", op("Round", covering), to=DataType.INT64)
        sizes = op("Concat", [1], size, op("Shape", values["image"], start=3), axis=0)
        settings = _FILTERS[self.interpolation] | {"antialias": int(self.antialias)}
        return {"image": op("Resize", values["image"], None, None, sizes, **settings), "resized": size}


@dataclass(frozen=True)
class Frame(Step):
    """Centre the picture in a frame: what overhangs is cut off, and what is missing is filled."""

    size: tuple[int, ...]
    fill: int
    crop_rounding: Literal["half_to_even", "down"] = "half_to_even"

    def offset_for(self, height: int, width: int) -> tuple[int, int]:
        whole = round if self.crop_rounding == "half_to_even" else math.floor
        top, left = (
            -whole((have - want) / 2) if have >= want else (want - have) // 2
            for have, want in zip((height, width), self.size, strict=True)
        )
        return top, left

    def run(self, image: Image.Image) -> Image.Image:
        if image.size == self.size[::-1]:
            return image
        bands = len(image.getbands())
        canvas = Image.new(image.mode, (self.size[1], self.size[0]), self.fill if bands == 1 else (self.fill,) * bands)
        canvas.paste(image, self.offset_for(image.height, image.width)[::-1])
        return canvas

    def emit(self, op: Emit, values: Values) -> Values:
        missing = op("Sub", list(self.size), values["resized"])
        half = op("Mul", op("Cast", missing, to=DataType.FLOAT), 0.5)
        cut = op("Round" if self.crop_rounding == "half_to_even" else "Ceil", half)
        offset = op("Cast", op("Where", op("Less", half, 0.0), cut, op("Floor", half)), to=DataType.INT64)
        pads = op("Concat", [0], offset, [0, 0], op("Sub", missing, offset), [0], axis=0)  # negative ones cut
        return {"image": op("Pad", values["image"], pads, np.uint8(self.fill)), "offset": offset}


@dataclass(frozen=True)
class Channels(Step):
    """Each channel of the input, as the number of the picture's channel that it takes."""

    order: tuple[int, ...]

    def run(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[..., list(self.order)]

    def emit(self, op: Emit, values: Values) -> Values:
        return {"image": op("Gather", values["image"], list(self.order), axis=3)}


@dataclass(frozen=True)
class Normalise(Step):
    """(pixel / divisor − mean) / std, in float32."""

    divisor: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    layout: Literal["NCHW", "NHWC"] = "NCHW"

    def run(self, planes: np.ndarray) -> np.ndarray:
        """Of channels × height × width."""
        for flag, numbers in (("--mean", self.mean), ("--std", self.std)):
            if len(numbers) not in (1, len(planes)):
                raise InputError(f"{flag} has {len(numbers)} values, and the images have {len(planes)} channel(s).")
        values = planes.astype(np.float32, order="C")
        for apply, numbers, neutral in (
            (np.divide, (self.divisor,), 1),
            (np.subtract, self.mean, 0),
            (np.divide, self.std, 1),
        ):
            if numbers != (neutral,):
                apply(values, np.array(numbers, np.float32).reshape(-1, 1, 1), out=values)
        return values

    def emit(self, op: Emit, values: Values) -> Values:
        image, mean, std = values["image"], np.array(self.mean), np.array(self.std)
        if self.layout == "NCHW":
            # Bytes move faster than floats. The planes are flattened, or else ONNX Runtime would push the Transpose
            # past the arithmetic and the quantizing, which are a hundred times slower along an axis of three.
            planes = op("Transpose", image, perm=[0, 3, 1, 2])
            image, mean, std = op("Reshape", planes, [0, 0, -1]), mean[:, None], std[:, None]
        image = op("Mul", op("Cast", image, to=DataType.FLOAT), np.float32(1 / self.divisor / std))
        image = op("Add", image, np.float32(-mean / std)) if mean.any() else image
        return {"image": op("Reshape", image, op("Shape", planes)) if self.layout == "NCHW" else image}


def resizing(settings: Preprocess) -> Resize | None:
    if not settings.resize:
        return None
    is_plain = settings.interpolation in ("linear", "nearest")
    filtering = "bilinear" if settings.interpolation == "linear" else settings.interpolation, not is_plain
    if settings.letterbox:
        return Resize("fit", (settings.resize[0], settings.resize[-1]), *filtering, settings.rounds_up)
    if settings.cover and len(settings.resize) == 2:
        return Resize("cover", settings.resize, *filtering)
    return Resize("stretch" if len(settings.resize) == 2 else "shorter_side", settings.resize, *filtering)


def framing(settings: Preprocess) -> Frame | None:
    if not settings.size or not (settings.crop or settings.letterbox):
        return None
    fill = LETTERBOX_GREY if settings.letterbox else 0
    return Frame(settings.size, fill, "down" if settings.processor else "half_to_even")


def normalising(settings: Preprocess) -> Normalise:
    return Normalise(255 / settings.pixel_max, settings.mean or (0,), settings.std or (1,))


def _from_nearest_four(image: Image.Image, height: int, width: int) -> Image.Image:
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
    resized = np.asarray(total >> 2, np.uint8)
    return Image.fromarray(resized[..., 0] if resized.shape[2] == 1 else resized)
