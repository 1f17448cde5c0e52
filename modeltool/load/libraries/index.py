"""The fingerprints of torchvision's and timm's architectures, and matching a state dict against them.

`scripts/build_index.py` writes the index. Nothing here builds a model, so a look-up is quick.
"""

import functools
import gzip
import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

INDEX_FILE = Path(__file__).with_name("architectures.json.gz")
_SKETCH_SIZE = 48

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Entry:
    name: str
    args: dict[str, Any]
    keys: str  # digest of the sorted key names
    shapes: str  # digest of their shapes, with the free sizes as 0
    free: list[tuple[int, int, str, int]]  # (position among the sorted keys, axis, argument, multiple)
    modules: str  # digest of all module names, those without tensors too
    sketch: str


def digest(items: Iterable[object]) -> str:
    return hashlib.sha256("\n".join(map(str, items)).encode()).hexdigest()[:12]


def sorted_keys(shapes: Shapes) -> list[str]:
    return sorted(name for name in shapes if not name.endswith("num_batches_tracked"))


def shapes_digest(shapes: Shapes, free: Iterable[tuple[int, int, str, int]]) -> str:
    listed = [list(shapes[name]) for name in sorted_keys(shapes)]
    for position, axis, _, _ in free:
        listed[position][axis : axis + 1] = [0]
    return digest(listed)


def sketch(shapes: Shapes) -> str:
    """A one-byte MinHash: the share of equal bytes in two sketches estimates the overlap of their keys."""
    features = [text for name in sorted_keys(shapes) for text in (name, f"{name}{tuple(shapes[name])}")]
    codes = np.array([zlib.crc32(text.encode()) for text in features] or [0], np.uint64)
    odd = np.array([int(digest([seed]), 16) << 16 | 1 for seed in range(_SKETCH_SIZE)], np.uint64)
    smallest = (codes[:, None] * odd).min(axis=0)
    return (smallest >> np.uint64(24)).astype(np.uint8).tobytes().hex()


@functools.cache
def entries() -> list[Entry]:
    return [Entry(*row) for row in json.loads(gzip.decompress(INDEX_FILE.read_bytes()))["entries"]]


def matches(shapes: Shapes) -> list[tuple[Entry, dict[str, Any]]]:
    """Each entry with these keys and shapes, and the arguments that make it fit."""
    names = sorted_keys(shapes)
    keys = digest(names)
    found = []
    for entry in entries():
        if entry.keys != keys or shapes_digest(shapes, entry.free) != entry.shapes:
            continue
        sizes = {(argument, shapes[names[at]][axis] / multiple) for at, axis, argument, multiple in entry.free}
        args = {argument: int(size) for argument, size in sorted(sizes) if size.is_integer()}
        if len(args) == len(sizes):
            if args.get("in_chans") == 3:
                del args["in_chans"]
            found.append((entry, entry.args | args))
    return found


def nearest_names(shapes: Shapes, count: int = 4) -> list[str]:
    ours = np.frombuffer(bytes.fromhex(sketch(shapes)), np.uint8)
    scores: dict[str, float] = {}
    for entry in entries():
        score = float((np.frombuffer(bytes.fromhex(entry.sketch), np.uint8) == ours).mean())
        scores[entry.name] = max(score, scores.get(entry.name, 0))
    ranked = sorted(scores, key=lambda name: -scores[name])[:count]
    return [name for name in ranked if scores[name] >= 0.1]
