"""The samples that quantizing changed most, each as the float model and as the quantized one sees it.

Of a classifier, only those whose prediction flipped.
"""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from modeltool.core.examples import Arrays
from modeltool.core.output_spec import OutputSpec
from modeltool.load.data.dataset import Data
from modeltool.reports.drawing import colour
from modeltool.reports.run_report import ChangedSample, View
from modeltool.stages.reference_outputs import ReferenceOutputs
from modeltool.verify.decisions.base import Seen, channels_last
from modeltool.verify.decisions.custom import as_boxes
from modeltool.verify.decisions.scores import as_logits, softmax, yes_margin
from modeltool.verify.decisions.tokens import collapsed
from modeltool.verify.judging.meaning import singly

_SAMPLES, _SIDE, _ITEMS = 8, 240, 12


@dataclass(frozen=True)
class _Scene:
    spec: OutputSpec
    image: Image.Image | None  # the input, at the size that is shown
    scale: float  # from the input's pixels to those of `image`
    classes: Sequence[str]
    reference: Any  # what the float model gave

    def name(self, label: float) -> str:
        return self.classes[int(label)].partition(",")[0] if 0 <= label < len(self.classes) else f"class {label:g}"


Drawn = tuple[str, Image.Image | None]


def changed_samples(
    expected: ReferenceOutputs, outputs: Sequence[Arrays], data: Data | None, classes: Sequence[str]
) -> tuple[ChangedSample, ...]:
    reference = expected.reference
    if data is None or not reference.readings:
        return ()
    spec, decoder = reference.readings[0]
    sides = [
        [sample for seen in side for sample in _samples(seen)]
        for side in (reference.batches, reference.as_seen(outputs))
    ]
    found: list[ChangedSample] = []
    flips_only = spec.kind == "class scores"  # a flip at a near tie may be among the smallest changes
    for at in reference.most_changed(outputs, reference.samples if flips_only else _SAMPLES):
        if len(found) == _SAMPLES:
            break
        pair = [side[at] for side in sides]
        items = [
            next(iter(decoder.decode(sample, spec) if decoder.decode else sample.rows(spec.outputs[0])))
            for sample in pair
        ]
        if flips_only and _top_class(items[0], spec) == _top_class(items[1], spec):
            continue
        pixels = next(iter(pair[0].inputs.values()))[0]
        image = as_image(pixels, pixels)
        if image is not None and data.spec.preprocess and data.spec.preprocess.color == "bgr":
            image = Image.merge("RGB", image.split()[::-1])
        scale = max(image.size) / max(pair[0].image_size or (1,)) if image else 1
        scene, draw = _Scene(spec, image, scale, classes, items[0]), _DRAWERS.get(spec.kind, _values)
        before, after = (
            View(text, _jpeg(picture) if picture else None) for text, picture in (draw(item, scene) for item in items)
        )
        if before != after:
            found.append(ChangedSample(data.name(expected.numbers[at]), before, after))
    return tuple(found)


def _top_class(item: np.ndarray, spec: OutputSpec) -> int:
    return int(as_logits(item, spec)[0].argmax())


def _samples(seen: Seen) -> list[Seen]:
    if seen.count == 1:
        return [seen]
    outputs = {name: seen.rows(name) for name in seen.outputs}
    return [
        Seen(sample, {n: a[at : at + 1] for n, a in outputs.items()}) for at, sample in enumerate(singly(seen.inputs))
    ]


def as_image(array: np.ndarray, like: np.ndarray, side: int = _SIDE) -> Image.Image | None:
    """The array as a picture, if it is one. The range of each of `like`'s channels is stretched to that of pixels."""
    pixels, model = (
        np.moveaxis(tensor, 0, -1) if tensor.ndim == 3 and len(tensor) in (1, 3) else tensor for tensor in (array, like)
    )
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or min(pixels.shape[:2]) < 2:
        return None
    pixels, model = (np.nan_to_num(array.astype(np.float32)) for array in (pixels, model))
    pixels = (255 * (pixels - model.min((0, 1))) / np.ptp(model, (0, 1)).clip(min=1e-9)).clip(0, 255)
    image = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8))
    return image.resize([max(1, round(side * length / max(image.size))) for length in image.size])


def _jpeg(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=88)
    return file.getvalue()


def _listed(items: Sequence[object], separator: str = ", ") -> str:
    return separator.join([*map(str, items[:_ITEMS]), *["…"] * (len(items) > _ITEMS)]) or "nothing"


def _boxes(item: np.ndarray, scene: _Scene) -> Drawn:
    rows = as_boxes(item[..., :6])
    rows, image = rows[rows[:, 4] >= (scene.spec.threshold or 0)], scene.image and scene.image.copy()
    if image is not None and scene.spec.boxes != "anchors":
        for *box, _, label in rows.tolist():
            corners = np.reshape(box, (2, 2)) * (image.size if max(box) <= 1.5 else scene.scale)
            ImageDraw.Draw(image).rectangle(np.sort(corners, 0).ravel().tolist(), outline=colour(label), width=2)
    return _listed([f"{scene.name(label)} {score:.2f}" for score, label in rows[:, 4:6]]), image


def _masks(item: np.ndarray, scene: _Scene) -> Drawn:
    def chosen(scores: np.ndarray) -> np.ndarray:
        if scene.spec.scores and scene.spec.decoder == "multilabel-masks":
            return np.where(yes_margin(scores, scene.spec).max(-1) > 0, scores.argmax(-1) + 1, 0)
        return as_logits(scores, scene.spec).argmax(-1) if scene.spec.scores else np.squeeze(scores).astype(np.int64)

    labels, background = chosen(item), np.bincount(chosen(scene.reference).ravel().clip(min=0)).argmax()
    present, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
    text = _listed([f"{scene.name(present[at])} {100 * counts[at] / labels.size:.1f} %" for at in np.argsort(-counts)])
    if scene.image is None or labels.ndim != 2:
        return text, None
    palette = np.array([(*colour(label), 0 if label == background else 130) for label in present], np.uint8)
    overlay = Image.fromarray(palette[places.reshape(labels.shape)]).resize(scene.image.size, Image.Resampling.NEAREST)
    return text, Image.alpha_composite(scene.image.convert("RGBA"), overlay).convert("RGB")


def _classes(item: np.ndarray, scene: _Scene) -> Drawn:
    chances = softmax(as_logits(item, scene.spec))[0]
    return _listed([f"{scene.name(at)} {chances[at]:.2f}" for at in np.argsort(-chances)[:2]]), scene.image


def _labels(item: np.ndarray, scene: _Scene) -> Drawn:
    return _listed([scene.name(at) for at in np.flatnonzero(yes_margin(item, scene.spec) > 0).tolist()]), scene.image


def _tokens(item: Any, scene: _Scene) -> Drawn:
    if scene.spec.scores is None:
        return _values(item, scene)
    chosen = item.argmax(-1) if scene.spec.background is None else collapsed(item.argmax(-1), scene.spec.background)
    return " ".join(scene.classes[at] if at < len(scene.classes) else str(at) for at in chosen[:60]), scene.image


def _images(item: np.ndarray, scene: _Scene) -> Drawn:
    pixels, like = (channels_last(array[None], scene.spec.axis)[0] for array in (item, scene.reference))
    return f"values from {item.min():.3g} to {item.max():.3g}", as_image(pixels, like)


def _values(item: Any, scene: _Scene) -> Drawn:
    if isinstance(item, np.ndarray | np.number):
        return _listed(
            [f"{value:.4g}" if isinstance(value, float) else value for value in np.ravel(item)[: _ITEMS + 1].tolist()]
        ), scene.image
    return item if isinstance(item, str) else _listed(sorted(map(str, item))), scene.image


_DRAWERS: dict[str, Callable[[Any, _Scene], Drawn]] = {
    "detections": _boxes,
    "masks": _masks,
    "class scores": _classes,
    "multi-label scores": _labels,
    "token sequences": _tokens,
    "CTC sequences": _tokens,
    "images": _images,
}
