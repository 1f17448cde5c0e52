"""Seeded choices of samples that keep the classes in proportion."""

import numpy as np


def in_proportion(indices: np.ndarray, labels: np.ndarray | None, count: int, seed: int) -> np.ndarray:
    """Choose `count` of the indices, in their order. Each class gets its share, rounded up or down."""
    if count >= len(indices):
        return indices
    random = np.random.default_rng(seed)
    shuffled = random.permutation(indices)
    if (classes := _classes(labels, shuffled)) is None:
        return np.sort(shuffled[:count])
    # Systematic sampling: line the classes up in a random order, and take every n-th sample from a random start.
    lined_up = shuffled[np.argsort(random.permutation(classes.max() + 1)[classes], kind="stable")]
    return np.sort(lined_up[((np.arange(count) + random.random()) * len(indices) / count).astype(int)])


def held_out(indices: np.ndarray, labels: np.ndarray | None, count: int, seed: int) -> np.ndarray:
    """Choose as `in_proportion` does, but leave a sample of every class, unless most classes are that rare."""
    shuffled = np.random.default_rng(seed).permutation(indices)
    classes = _classes(labels, shuffled)
    if classes is not None and 2 * (classes.max() + 1) <= len(indices) - count:
        indices = np.setdiff1d(indices, shuffled[np.unique(classes, return_index=True)[1]])
    return in_proportion(indices, labels, count, seed)


def _classes(labels: np.ndarray | None, indices: np.ndarray) -> np.ndarray | None:
    """Number the classes of these samples from 0. None where the labels are no classes."""
    if labels is None or labels.dtype.kind not in "biuf":
        return None
    labels = labels[indices]
    if labels.ndim == 2 and np.allclose(labels.sum(axis=1), 1):
        labels = labels.argmax(axis=1)
    is_whole = labels.ndim == 1 and (labels == np.round(labels)).all()
    return np.unique(labels, return_inverse=True)[1] if is_whole else None
