"""Oriented boxes, each held as four corners in order around it."""

import itertools

import numpy as np

_SQUARE = np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)]) / 2


def corners(centres: np.ndarray, sizes: np.ndarray, angles: np.ndarray) -> np.ndarray:
    cos, sin = np.cos(angles), np.sin(angles)
    axes = np.moveaxis(np.array([[cos, sin], [-sin, cos]]), 2, 0)
    return centres[:, None] + _SQUARE @ (sizes[..., None] * axes)


def enclosing(points: np.ndarray) -> np.ndarray:
    """The smallest oriented box around a few points. One of its sides runs through two of them."""
    steps = np.array([second - first for first, second in itertools.combinations(points, 2)])
    angles = np.arctan2(steps[:, 1], steps[:, 0])
    axes = np.moveaxis(np.array([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]]), 2, 0)
    along = points @ axes.mT
    best = np.ptp(along, axis=1).prod(1).argmin()
    low, high = along[best].min(0), along[best].max(0)
    return ((low + high) / 2 + _SQUARE * (high - low)) @ axes[best]


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """ProbIoU of each pair: one minus the Hellinger distance of the Gaussians with the boxes' means and covariances."""
    (ours, our_spread), (theirs, their_spread) = _gaussians(first), _gaussians(second)
    spread, gap = (our_spread[:, None] + their_spread) / 2, ours[:, None] - theirs
    distance = (gap * np.linalg.solve(spread, gap[..., None])[..., 0]).sum(-1) / 8
    volumes = np.sqrt(np.outer(np.linalg.det(our_spread), np.linalg.det(their_spread)))
    affinity = np.exp(-distance) * np.sqrt(volumes / np.linalg.det(spread))
    return 1 - np.sqrt((1 - affinity).clip(min=0))


def _gaussians(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centres = boxes.mean(1)
    arms = boxes - centres[:, None]
    # A filled rectangle has a third of the covariance of its corners. The constant keeps a flat box invertible.
    return centres, arms.mT @ arms / 12 + 1e-6 * np.eye(2)
