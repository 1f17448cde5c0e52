"""Seeded choices of samples."""

import numpy as np

from modeltool.core.errors import InputError


def balanced(indices: np.ndarray, labels: np.ndarray | None, count: int | None, seed: int) -> np.ndarray:
    """Choose `count` of the indices, in their order, with the classes as even as they allow."""
    if count is None or count >= len(indices):
        return indices
    shuffled = np.random.default_rng(seed).permutation(indices)
    classes = _classes(labels)
    if classes is not None:
        # Number the samples within each class, then take all the firsts, all the seconds, and so on.
        by_class = np.argsort(classes[shuffled], kind="stable")
        ordered = classes[shuffled][by_class]
        turn = np.empty(len(shuffled), np.int64)
        turn[by_class] = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
        shuffled = shuffled[np.argsort(turn, kind="stable")]
    return np.sort(shuffled[:count])


def _classes(labels: np.ndarray | None) -> np.ndarray | None:
    if labels is None or labels.dtype.kind not in "biuf":
        return None
    if labels.ndim == 2 and np.allclose(labels.sum(axis=1), 1):
        return labels.argmax(axis=1)
    return labels if labels.ndim == 1 and (labels == np.round(labels)).all() else None


def hold_out(size: int, labels: np.ndarray | None, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Split the samples into those to score and those to calibrate on."""
    if count >= size:
        raise InputError(f"--holdout {count} leaves nothing to score: the data has {size} samples.")
    everything = np.arange(size)
    held = balanced(everything, labels, count, seed)
    return np.setdiff1d(everything, held), held
