"""Drawing a prediction onto its picture."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from modeltool.core.text import printable
from modeltool.stages.examine.predictions import Prediction

_OPACITY, _VISIBLE = 110, 0.5


def colour(label: float) -> tuple[int, ...]:
    """Neighbouring labels get hues that lie far apart."""
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb((0.3 + 0.618 * label) % 1, 0.9, 1))


def save_drawing(prediction: Prediction, path: Path) -> None:
    assert prediction.picture is not None
    image = Image.fromarray(prediction.picture())
    for label, mask in prediction.masks():
        image.paste(colour(label), mask=Image.fromarray(mask.astype(np.uint8) * _OPACITY))
    pen, width = ImageDraw.Draw(image), max(1, max(image.size) // 300)
    font = ImageFont.load_default(max(9, 7 * width))

    def caption(at: int, left: float, top: float) -> None:
        assert prediction.labels and prediction.names and prediction.scores
        text = f"{printable(prediction.names[at].partition(',')[0])} {prediction.scores[at]:.2f}"
        pen.rectangle(pen.textbbox((left, top), text, font), fill=colour(prediction.labels[at]))
        pen.text((left, top), text, "black", font)

    for at, (left, top, right, bottom) in reversed(list(enumerate(prediction.boxes or ()))):
        upright = (left, top), (right, top), (right, bottom), (left, bottom)
        corners = list(map(tuple, prediction.corners[at])) if prediction.corners else list(upright)
        ink = colour((prediction.labels or ())[at])
        pen.line([*corners, corners[0]], ink, width)
        for x, y, *score in prediction.keypoints[at] if prediction.keypoints else ():
            if not score or score[0] >= _VISIBLE:
                pen.circle((x, y), 2 * width, ink, "black")
        caption(at, left, max(0, top - 1.2 * getattr(font, "size", 10)))
    if prediction.boxes is None and prediction.scores:
        caption(0, 2, 0)
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", "modeltool")
    image.save(path, "PNG", pnginfo=notes)
