"""Image to image, as in denoising and super-resolution: PSNR and SSIM against a target image."""

from collections.abc import Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from modeltool.core.errors import InputError
from modeltool.core.spec import Preprocess
from modeltool.load.data.dataset import Batch
from modeltool.load.data.images import Framing
from modeltool.verify.intervals import of_mean
from modeltool.verify.tasks.base import Context, Records, Scores

SCORE = "psnr"
_LEAST_ERROR = 1e-10  # equal images count as 100 dB, so that a mean stays finite
_WINDOW = np.exp(-0.5 * (np.arange(-5, 6) / 1.5) ** 2)  # Wang et al. (2004): 11 wide, σ = 1.5
_CLEARLY_BETTER_DB = 3


def record(outputs: Mapping[str, np.ndarray], batch: Batch, context: Context) -> Records:
    pictures, settings = context.output(outputs, batch), context.data.spec.preprocess or Preprocess()
    if pictures.ndim == 4 and pictures.shape[1] in (1, 3):
        pictures = pictures.transpose(0, 2, 3, 1)
    if pictures.ndim != 4 or pictures.shape[3] not in (1, 3):
        raise InputError(f"PSNR needs an output of images with 1 or 3 channels, not {pictures.shape}. See --task.")
    if not getattr(context.data.source, "has_pictures", False) or batch.targets is None:
        raise InputError("PSNR needs pairs of images. Pass --data INPUT_FOLDER --labels TARGET_FOLDER.")
    rows = []
    for output, target, framing in zip(pictures, batch.targets, batch.framings, strict=True):
        output, target = _aligned(output.astype(np.float64), target, framing)
        output = output[..., ::-1] if settings.color == "bgr" else output
        readings = (_denormalised(output, settings), output.clip(0, 1))
        rows.append([[psnr(pixels, target), ssim(pixels, target)] for pixels in readings])
    return Records({"id": batch.ids, "readings": np.array(rows)})


def summarise(records: Records, context: Context) -> Scores:
    """The output is normalised as the input is, unless it fits the targets clearly better as plain 0..1."""
    normalised, plain = records.columns["readings"].transpose(1, 2, 0)
    is_plain = plain[0].mean() > normalised[0].mean() + _CLEARLY_BETTER_DB
    columns = dict(zip(("psnr", "ssim"), plain if is_plain else normalised, strict=True))
    records.columns.update(score=columns["psnr"])
    means = {name: float(values.mean()) for name, values in columns.items()}
    return Scores(means, {name: of_mean(values) for name, values in columns.items()})


def _denormalised(rgb: np.ndarray, settings: Preprocess) -> np.ndarray:
    """Undo the input's normalisation, and give pixels in 0..1."""
    mean, std = (
        np.resize(values, rgb.shape[2])[:: -1 if settings.color == "bgr" else 1]
        for values in (settings.mean or (0,), settings.std or (1,))
    )
    return ((rgb * std + mean) / settings.pixel_max).clip(0, 1)


def _aligned(output: np.ndarray, target: np.ndarray, where: Framing | None) -> tuple[np.ndarray, np.ndarray]:
    """Cut the output and the target to the part of the image that the model saw, at the output's resolution."""
    where = where or Framing(target.shape[:2], target.shape[:2])
    original, size, scale, offset = map(np.array, (where.original, where.size, where.scale, where.offset))
    start, end = np.maximum(offset, 0), np.minimum(offset + original * scale, size)  # in the input's pixels
    growth = np.array(output.shape[:2]) / size
    (top, left), (bottom, right) = np.round([start * growth, end * growth]).astype(int)
    # A target may have a few more pixels than a whole multiple of the input: those that downscaling dropped.
    sides = np.array(target.shape[:2])
    zoom = np.where(sides % original < sides // original, sides // original, sides / original)
    box = ((np.array([start, end]) - offset) / scale * zoom).clip(0, sides)[:, ::-1].ravel()
    image = Image.fromarray(target).convert("L" if output.shape[2] == 1 else "RGB")
    image = image.resize((right - left, bottom - top), Image.Resampling.BICUBIC, tuple(box))  # a crop, at equal size
    return output[top:bottom, left:right], np.atleast_3d(np.asarray(image)) / 255


def psnr(first: np.ndarray, second: np.ndarray) -> float:
    return -10 * np.log10(max(np.square(first - second).mean(), _LEAST_ERROR))


def ssim(first: np.ndarray, second: np.ndarray) -> float:
    """The mean structural similarity of two height × width × channels images in 0..1."""
    if min(first.shape[:2]) < len(_WINDOW):
        raise InputError(f"SSIM needs images of at least {len(_WINDOW)} pixels a side, not {first.shape[:2]}.")

    def local_mean(values: np.ndarray) -> np.ndarray:
        for axis in (0, 1):
            values = sliding_window_view(values, len(_WINDOW), axis) @ (_WINDOW / _WINDOW.sum())
        return values

    a, b = local_mean(first), local_mean(second)
    variances = local_mean(first**2 + second**2) - a**2 - b**2
    covariance = local_mean(first * second) - a * b
    brightness = (2 * a * b + 0.01**2) / (a**2 + b**2 + 0.01**2)
    return float((brightness * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean())
