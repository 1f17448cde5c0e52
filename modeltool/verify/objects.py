"""From a detector's outputs to its objects, in the pixels of the picture that it was given."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from modeltool.load.data.images import Framing
from modeltool.verify.decisions import yolo
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.custom import as_boxes
from modeltool.verify.decisions.detections import Cut
from modeltool.verify.decisions.recognise import LAYOUTS, Reading
from modeltool.verify.decisions.scores import in_unit_range


@dataclass(frozen=True)
class Objects:
    """The objects of one picture, the best first. They may overhang the picture until they are `clipped`."""

    framing: Framing
    boxes: np.ndarray  # x1, y1, x2, y2; around an oriented box, the upright one
    scores: np.ndarray
    labels: np.ndarray
    corners: np.ndarray | None = None  # objects × 4 × 2, of oriented boxes
    keypoints: np.ndarray | None = None  # objects × points × x, y and any score
    mask_logits: np.ndarray | None = None  # objects × height × width, on a coarse grid over the model's input

    def clipped(self) -> "Objects":
        limit, keypoints = self.framing.original[::-1], self.keypoints
        if keypoints is not None:
            keypoints = np.dstack([keypoints[..., :2].clip(0, limit), keypoints[..., 2:]])
        return replace(self, boxes=self.boxes.clip(0, np.tile(limit, 2)), keypoints=keypoints)

    def masks(self) -> Iterator[np.ndarray]:
        """Each object's mask, as booleans of the picture's size. They come one by one, since they are large."""
        (height, width), size = self.framing.original, np.array(self.framing.size[::-1])
        window = self.framing.to_input([[0, 0], [width, height]]).round().astype(int).ravel()
        for logits, box in zip(() if self.mask_logits is None else self.mask_logits, self.boxes, strict=False):
            step = math.gcd(size[0] // logits.shape[1], *window)  # on a grid this fine, padding fills whole cells
            cells = Image.fromarray(logits).resize(tuple(size // step), Image.Resampling.BILINEAR)
            resized = cells.crop(tuple(window // step)).resize((width, height), Image.Resampling.BILINEAR)
            yield within(np.asarray(resized) > 0, box)


def within(mask: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The part of a mask that lies in a box."""
    rows, columns = np.ogrid[: mask.shape[0], : mask.shape[1]]
    return mask & ((box[0] <= columns) & (columns < box[2])) & ((box[1] <= rows) & (rows < box[3]))


def find_objects(seen: Seen, reading: Reading, framing: Framing, cut: Cut | None = None) -> Objects:
    """Decode the outputs for one picture. Without a `cut`, they are thinned out as for a prediction."""
    spec, decoder = reading
    if (layout := LAYOUTS.get(spec.decoder)) is not None:
        rows = next(iter(layout.read(seen, spec, cut or Cut(spec.threshold or 0, layout.most_overlap))))
    else:
        assert decoder.decode is not None
        rows = as_boxes(next(iter(decoder.decode(seen, spec))))
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    boxes, further = framing.to_picture(rows[:, :4].reshape(-1, 2, 2)).reshape(-1, 4), rows[:, 6:]
    objects, count = Objects(framing, boxes, rows[:, 4], rows[:, 5].astype(np.int64)), further.shape[1]
    if yolo.is_oriented(seen, spec):
        return replace(objects, corners=framing.to_picture(further.reshape(-1, 4, 2)))
    for prototypes in (array[0] for array in seen.outputs.values() if array.ndim == 4 and array.shape[1] == count):
        return replace(objects, mask_logits=np.tensordot(further.astype(np.float32), prototypes, 1))
    size = 3 if count % 3 == 0 and (not len(rows) or in_unit_range(further[:, 2::3])) else 2
    if not count or count % size or layout is yolo.V5:
        return objects
    points = further.reshape(len(rows), count // size, size)
    return replace(objects, keypoints=np.dstack([framing.to_picture(points[..., :2]), points[..., 2:]]))
