"""Changing a batch at random, in the ways of `--augmentation`. Targets are soft, so they mix as the inputs do."""

from collections.abc import Collection

import numpy as np
import torch
from torch.nn import functional

from modeltool.core.errors import InputError

# The first input, with its channels first if it is an image, and the targets if there are any.
Pair = tuple[np.ndarray, np.ndarray | None]
_SHIFT = 1 / 8  # of a side
_MIXED = 0.5  # the share of the samples
_ZOOMS = 0.6, 1.15  # of a side, what is still seen
_JITTER = 0.15  # the standard deviation of the contrast, and of the brightness as a share of the batch's spread
_MOST_SWAPPED = 0.3  # of a text's tokens


def _follows(images: np.ndarray, targets: np.ndarray | None) -> bool:
    """Whether the targets are masks, which must move with the pixels."""
    return targets is not None and targets.shape[2:] == images.shape[2:]


def _warped(images: np.ndarray, matrices: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Half of the pictures, each through its own linear map about its middle. Sides run from −1 to 1."""
    chosen, result = np.flatnonzero(random.random(len(images)) < _MIXED), images.copy()
    if len(chosen):
        pictures, maps = torch.from_numpy(images[chosen]).float(), torch.from_numpy(matrices[chosen] @ np.eye(2, 3))
        grid = functional.affine_grid(maps.float(), list(pictures.shape), align_corners=False)
        result[chosen] = functional.grid_sample(pictures, grid, "bilinear", "reflection", align_corners=False).numpy()
    return result


def _zoom(images: np.ndarray, targets: np.ndarray | None, random: np.random.Generator) -> Pair:
    """Each side is scaled by a slightly different factor."""
    factors = random.uniform(*_ZOOMS, (len(images), 1)) * random.uniform(0.9, 1.1, (len(images), 2))
    return _warped(images, factors[:, :, None] * np.eye(2), random), targets


def _rotate(images: np.ndarray, targets: np.ndarray | None, random: np.random.Generator) -> Pair:
    angles, aspect = random.uniform(-np.pi, np.pi, len(images)), images.shape[2] / images.shape[3]
    cos, sin = np.cos(angles), np.sin(angles)
    return _warped(images, np.array([[cos, -sin * aspect], [sin / aspect, cos]]).transpose(2, 0, 1), random), targets


def _jitter(images: np.ndarray, targets: np.ndarray | None, random: np.random.Generator) -> Pair:
    """Change each picture's contrast, colours and brightness. It goes by the batch's spread, so any units will do."""
    count, channels = images.shape[:2]

    def noise(*shape: int) -> np.ndarray:
        return _JITTER * random.standard_normal((count, *shape), np.float32)

    mean = images.mean((0, 2, 3))[:, None]
    centred = images.reshape(count, channels, -1) - mean
    spread = np.sqrt(np.square(centred).mean((0, 2)))[:, None] + np.float32(1e-20)
    mixing = np.eye(channels, dtype=np.float32) * (1 + noise(1, 1)) + noise(channels, channels) / np.float32(
        channels**0.5
    )
    changed = (spread * mixing / spread.T) @ centred
    changed += mean + spread * (noise(1, 1) + noise(channels, 1) / 2)
    return changed.reshape(images.shape).astype(images.dtype, copy=False), targets


def _crop(images: np.ndarray, targets: np.ndarray | None, random: np.random.Generator) -> Pair:
    """Shift each picture, and mirror its edge into the gap."""
    sides = images.shape[2:]
    reach = [int(_SHIFT * side) for side in sides]
    corners = random.integers(0, 2 * np.array(reach) + 1, (len(images), 2))

    def shifted(planes: np.ndarray) -> np.ndarray:
        wide = np.pad(planes, [(0, 0), (0, 0), *((gap, gap) for gap in reach)], "reflect")
        return np.stack([wide[at, :, y : y + sides[0], x : x + sides[1]] for at, (y, x) in enumerate(corners)])

    return shifted(images), shifted(targets) if targets is not None and _follows(images, targets) else targets


def _flip(images: np.ndarray, targets: np.ndarray | None, random: np.random.Generator) -> Pair:
    chosen = random.random((len(images), 1, 1, 1)) < 0.5
    if targets is not None and _follows(images, targets):
        targets = np.where(chosen, targets[..., ::-1], targets)
    return np.where(chosen, images[..., ::-1], images), targets


def _blend(array: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Each sample with this share of its neighbour in the batch."""
    shares = shares.reshape(*shares.shape, *[1] * (array.ndim - shares.ndim)).astype(array.dtype)
    return np.where(shares > 0, (1 - shares) * array + shares * np.roll(array, 1, 0), array)  # NaN marks a void


def _mixup(inputs: np.ndarray, targets: np.ndarray | None, random: np.random.Generator) -> Pair:
    shares = random.random(len(inputs)) / 2 * (random.random(len(inputs)) < _MIXED)
    return _blend(inputs, shares), None if targets is None else _blend(targets, shares)


def _cutmix(images: np.ndarray, targets: np.ndarray | None, random: np.random.Generator) -> Pair:
    pasted, sides = np.zeros((len(images), 1, *images.shape[2:]), np.float32), np.array(images.shape[2:])
    for plane in (plane for plane in pasted if random.random() < _MIXED):
        size = (sides * np.sqrt(random.random() / 2)).astype(int)
        top, left = random.integers(0, sides - size + 1)
        plane[0, top : top + size[0], left : left + size[1]] = 1
    shares = pasted if _follows(images, targets) else pasted.mean((1, 2, 3))
    return _blend(images, pasted), None if targets is None else _blend(targets, shares)


def _with_neighbours_tokens(tokens: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """A token that starts or ends some text is a marker or padding, and is neither taken nor replaced."""
    is_word = ~np.isin(tokens, tokens[:, [0, -1]])
    return np.where(chosen & is_word & np.roll(is_word, 1, 0), np.roll(tokens, 1, 0), tokens)


def _swap_tokens(tokens: np.ndarray, targets: np.ndarray | None, random: np.random.Generator) -> Pair:
    shares = _MOST_SWAPPED * random.random((len(tokens), 1))
    return _with_neighbours_tokens(tokens, random.random(tokens.shape) < shares), targets


def _swap_spans(tokens: np.ndarray, targets: np.ndarray | None, random: np.random.Generator) -> Pair:
    starts, ends = np.sort(random.integers(0, tokens.shape[1] + 1, (2, len(tokens), 1)), 0)
    places, is_mixed = np.arange(tokens.shape[1]), random.random((len(tokens), 1)) < _MIXED
    return _with_neighbours_tokens(tokens, is_mixed & (starts <= places) & (places < ends)), targets


_ROWS = {
    "rotate": _rotate,
    "zoom": _zoom,
    "crop": _crop,
    "flip": _flip,
    "jitter": _jitter,
    "mixup": _mixup,
    "cutmix": _cutmix,
}
_OF_TOKENS = {"mixup": _swap_tokens, "cutmix": _swap_spans}


def _are_tokens(inputs: np.ndarray) -> bool:
    return inputs.ndim == 2 and inputs.dtype.kind == "i"


def _channels_first(inputs: np.ndarray) -> np.ndarray:
    return np.moveaxis(inputs, 3, 1) if inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1] else inputs


def possible(inputs: np.ndarray, targets: np.ndarray | None) -> list[str]:
    """A picture can be moved only if its targets have no positions, or the picture's own. Text needs a teacher."""
    if _are_tokens(inputs):
        return list(_OF_TOKENS) if targets is None else []
    if inputs.dtype.kind != "f":
        return []
    if inputs.ndim == 4 and (targets is None or targets.ndim == 2):
        return list(_ROWS)
    if inputs.ndim == 4 and _follows(_channels_first(inputs), targets):
        return [name for name in _ROWS if name not in ("rotate", "zoom")]
    return ["mixup"]


def augmented(given: np.ndarray, targets: np.ndarray | None, names: Collection[str], seed: list[int]) -> Pair:
    if impossible := set(names) - set(possible(given, targets)):
        raise InputError(f"These samples cannot take the augmentation {min(impossible)}. Pass --augmentation none.")
    inputs, random = _channels_first(given), np.random.default_rng(seed)
    channels_last = inputs is not given
    rows = _OF_TOKENS if _are_tokens(given) else _ROWS
    for change in (change for name, change in rows.items() if name in names):
        inputs, targets = change(inputs, targets, random)
    return np.ascontiguousarray(np.moveaxis(inputs, 1, 3) if channels_last else inputs), targets
