"""From class names to the model's output positions, without ever shifting a label."""

import json
import re
from collections.abc import Sequence
from importlib import metadata

import numpy as np

from modeltool.core.errors import InputError, some
from modeltool.core.files import existing
from modeltool.core.messages import warn
from modeltool.load.data.tables import lines, plain_name

_FIX = "Pass --classes FILE, with one class name a line in the order of the model's outputs."
_WORDNET = re.compile(r"n\d{8}")


def read_classes(file: str, encoding: str | None) -> tuple[str, ...]:
    """Read a class list: one name a line, 'index name' lines, or JSON: a list, index → name, or name → index."""
    path = existing(file, "The class list")
    texts = [text.strip() for _, text in lines(path, encoding)]
    if not texts or "".join(texts) in ("[]", "{}"):
        raise InputError(f"'{path}' names no classes. Write one a line, in the order of the model's outputs.")
    try:
        document = json.loads("\n".join(texts)) if texts[0][:1] in "[{" else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"'{path}' is not valid JSON: {error}.") from error
    numbered = [re.fullmatch(r"(\d+)\s*[\s,;:]\s*(.+)", text) for text in texts]
    if document is None and all(numbered):
        document = {match[1]: match[2] for match in numbered if match}
    if not isinstance(document, dict):
        return tuple(str(name).strip('"') for name in document or texts)
    if all(isinstance(value, int) for value in document.values()):
        document = {str(index): name for name, index in document.items()}
    if set(document) != {str(index) for index in range(len(document))}:
        raise InputError(f"The indices in '{path}' must run from 0 to {len(document) - 1}, each once.")
    names = [document[str(index)] for index in range(len(document))]
    return tuple(" ".join(map(str, name)) if isinstance(name, list) else str(name).strip('"') for name in names)


def real_names(classes: Sequence[str] | None) -> Sequence[str] | None:
    """The model's class names, unless they are transformers' placeholders."""
    return None if classes and all(re.fullmatch(r"LABEL_\d+", name) for name in classes) else classes


def output_positions(
    names: Sequence[str], outputs: int, classes: Sequence[str] | None, by_folder: bool, source: str
) -> np.ndarray:
    """For each of the data's class names, the output that stands for it."""
    classes = real_names(classes)
    found = look_up(names, classes) if classes else []
    if classes and None not in found:
        if len(classes) != outputs:
            raise InputError(f"The class list has {len(classes)} names, and the model {outputs} outputs. {_FIX}")
        return np.array(found)
    if outputs == 1000 and all(_WORDNET.fullmatch(name) for name in names):
        synsets = metadata.distribution("timm").locate_file("timm/data/_info/imagenet_synsets.txt")  # without torch
        in_imagenet = look_up(names, synsets.read_text().split())
        if None not in in_imagenet:
            return np.array(in_imagenet)
    if all(name.isdecimal() for name in names):
        return _numbered(names, outputs, by_folder, source)
    if classes:
        unknown = [name for name, position in zip(names, found, strict=True) if position is None]
        raise InputError(f"'{source}' has classes that the model's list lacks or repeats: {some(unknown)}. {_FIX}")
    if len(names) != outputs:
        raise InputError(
            f"'{source}' has {len(names)} classes ({some(names, 3)}) and the model {outputs} outputs, "
            f"so their order is unknown. {_FIX}"
        )
    if not by_folder:  # for folders this is ImageFolder's rule, which nearly all training code follows
        warn(f"The class names of '{source}' were numbered in sorted order. If training differed: {_FIX}")
    return np.arange(outputs)


def require_same_order(labels: np.ndarray, predictions: np.ndarray, names: Sequence[str], source: str) -> None:
    """Refuse classes that only their names put in order, if the model consistently numbers them otherwise."""
    if list(names) == [str(at) for at in range(len(names))] or _WORDNET.fullmatch(names[0]):
        return
    votes = {label: np.bincount(predictions[labels == label]) for label in np.unique(labels)}
    usual = {label: count.argmax() for label, count in votes.items() if count.max() >= max(3, 0.6 * count.sum())}
    # A model that merely confuses two classes gives both the same output. Another order moves them in cycles.
    moved = [label for label, output in usual.items() if output != label and list(usual.values()).count(output) == 1]
    if len(moved) >= 2 and (2 * len(moved) > len(votes) or sum(usual[label] in moved for label in moved) >= 2):
        raise InputError(
            f"The classes of '{source}' are not in the model's order: it takes class {moved[0]} for "
            f"{usual[moved[0]]}, and {moved[1]} for {usual[moved[1]]}. {_FIX}"
        )


def look_up(names: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Find each name's class, by the whole line or its WordNet id or first synonym. Ambiguous names find None."""
    whole: dict[str, set[int]] = {}
    partial: dict[str, set[int]] = {}
    for position, line in enumerate(classes):
        for spelling in (line, plain_name(line)):
            whole.setdefault(spelling, set()).add(position)
        for alias in (*_WORDNET.findall(line), _WORDNET.sub("", line).strip(" ,:;\t").partition(",")[0]):
            partial.setdefault(plain_name(alias), set()).add(position)
    found = [whole.get(n) or whole.get(plain_name(n)) or partial.get(plain_name(n), set()) for n in names]
    return [min(positions) if len(positions) == 1 else None for positions in found]


def _numbered(names: Sequence[str], outputs: int, by_folder: bool, source: str) -> np.ndarray:
    values = np.array([int(name) for name in names])
    if values.max() >= outputs or len(set(values.tolist())) < len(names):
        raise InputError(f"'{source}' has the class {values.max()}, and the model's are 0 to {outputs - 1}. {_FIX}")
    if by_folder and len(names) == outputs and (values != np.arange(outputs)).any():
        warn(
            f"The folder names in '{source}' were taken as class numbers. torchvision's ImageFolder sorts "
            f"them as text instead (0, 1, 10, 2); if training used that: {_FIX}"
        )
    return values
