"""From class names to the model's output positions, without ever shifting a label."""

import ast
import json
import re
import unicodedata
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, some
from modeltool.core.files import existing
from modeltool.load.data.tables import lines, plain_name

_FIX = "Pass --classes FILE, with one class name a line in the order of the model's outputs."
_WORDNET = re.compile(r"n\d{8}")
_STARTS_A_DOCUMENT = re.compile(r"""[\[{]\s*(["']|$)|\{\s*\d+\s*:|\[[\d\s]+,""")
_SIGMAS = 3


def read_classes(file: str, encoding: str | None) -> tuple[str, ...]:
    """Read a class list: one name a line, 'index name' lines, or JSON: a list, index → name, or name → index."""
    path = existing(file, "The class list")
    texts = [text.strip() for _, text in lines(path, encoding)]
    if not texts or "".join(texts) in ("[]", "{}"):
        raise InputError(f"'{path}' names no classes. Write one a line, in the order of the model's outputs.")
    document = _document(texts, path)
    if document is None:
        document = _numbered_lines(texts) or _unquoted(texts)
    if not isinstance(document, dict):
        return tuple(map(str, document))
    if all(isinstance(value, int) for value in document.values()):
        document = {index: name for name, index in document.items()}
    by_index = {str(index): name for index, name in document.items()}
    if set(by_index) != {str(index) for index in range(len(document))}:
        raise InputError(f"The indices in '{path}' must run from 0 to {len(document) - 1}, each once.")
    names = [by_index[str(index)] for index in range(len(document))]
    return tuple(" ".join(map(str, name)) if isinstance(name, list) else str(name) for name in names)


def _document(texts: list[str], path: Path) -> list[Any] | dict[Any, Any] | None:
    """The file as JSON, or as Python prints a list or a dict. None where a bracket only starts a name."""
    if path.suffix.lower() != ".json" and not _STARTS_A_DOCUMENT.match(texts[0]):
        return None
    for parse in (ast.literal_eval, json.loads):
        try:
            document = parse("\n".join(texts))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            fault = error
        else:
            return document if isinstance(document, list | dict) else None
    raise InputError(f"'{path}' is not valid JSON: {fault}.")


def _numbered_lines(texts: list[str]) -> dict[int, str] | None:
    """Lines of an index and a name. After a plain space, a number may as well be part of a name, as in '2 stars'."""
    texts = [text.rstrip(",;") for text in texts if not re.fullmatch(r'[,;]+|"?sep=."?', text)]  # a spreadsheet's
    matches = [re.fullmatch(r'"?(\d{1,9})(?:\.0)?"?(\s*[\t,;:|]\s*|[.)]? +)(.+)', text) for text in texts]
    found = [match for match in matches if match]
    if not found or len(found) < len(texts):
        return None
    indices, names = [int(match[1]) for match in found], _unquoted([match[3] for match in found])
    first = min(indices)
    are_counted = first <= 1 and sorted(indices) == list(range(first, first + len(texts)))
    if not any(match[2].strip(" ") for match in found):
        are_units = 2 * len({name.lower().removesuffix("s") for name in names}) <= len(names)
        if are_units or not are_counted:
            return None
    elif not are_counted and all(match[3][0].isdecimal() for match in found):  # such as 4:3 and 16:9
        return None
    return dict(zip(indices, names, strict=True)) if len(set(indices)) == len(indices) else None


def _unquoted(texts: list[str]) -> list[str]:
    """Take off the quotes of a CSV file, which puts them around every name or around those that need them."""
    quoted = [re.fullmatch(r'"((?:[^"]|"")*)",?', text) for text in texts]
    return [
        match[1].replace('""', '"') if match and (all(quoted) or re.search('[",;]', match[1])) else text
        for text, match in zip(texts, quoted, strict=True)
    ]


def real_names(classes: Sequence[str] | None) -> Sequence[str] | None:
    """The model's class names, unless they are transformers' placeholders."""
    return None if classes and all(re.fullmatch(r"LABEL_\d+", name) for name in classes) else classes


def output_positions(names: Sequence[str], outputs: int, classes: Sequence[str] | None, source: str) -> np.ndarray:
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
        return _numbered(names, outputs, source)
    if classes:
        unknown = [name for name, position in zip(names, found, strict=True) if position is None]
        raise InputError(f"'{source}' has classes that the model's list lacks or repeats: {some(unknown)}. {_FIX}")
    if twins := two_spellings(names):
        raise InputError(
            f"'{source}' has the labels '{twins[0]}' and '{twins[1]}'. If they are one class, spell them alike. If "
            f"they are two: {_FIX}"
        )
    if len(names) != outputs:
        raise InputError(
            f"'{source}' has {len(names)} classes ({some(names, 3)}) and the model {outputs} outputs, "
            f"so their order is unknown. {_FIX}"
        )
    return np.arange(outputs)  # as ImageFolder and LabelEncoder number them; `require_same_order` tests that


def two_spellings(names: Sequence[str]) -> tuple[str, str] | None:
    """Two names that are probably one class typed in two ways. Single letters may well differ by case."""
    seen: dict[str, str] = {}
    for name in sorted(names):
        word = re.sub(r"[ '\"]|\.$", "", plain_name(unicodedata.normalize("NFKC", name)))
        other = seen.setdefault(word if len(word) > 1 else name.strip(), name)
        if other != name:
            return other, name
    return None


def require_same_order(labels: np.ndarray, predictions: np.ndarray, source: str) -> None:
    """Refuse labels that nothing but a convention puts in order, if the model numbers the classes otherwise."""
    if moved := other_order(labels, predictions):
        taken = ", and ".join(f"class {label} for {output}" for label, output in list(moved.items())[:2])
        raise InputError(f"The classes of '{source}' are not in the model's order: it takes {taken}. {_FIX}")


def other_order(labels: np.ndarray, predictions: np.ndarray) -> dict[int, int]:
    """The labels that the model consistently gives another number, with that number."""
    is_class = (labels >= 0) & (predictions >= 0)
    labels, predictions = labels[is_class], predictions[is_class]
    votes = {int(label): np.bincount(predictions[labels == label]) for label in np.unique(labels)}
    usual = {label: int(count.argmax()) for label, count in votes.items() if count.max() >= max(3, 0.6 * count.sum())}
    # A model that merely confuses two classes gives both the same output. Another order moves them in cycles.
    moved = {label: to for label, to in usual.items() if to != label and list(usual.values()).count(to) == 1}
    if len(moved) >= 2 and (2 * len(moved) > len(votes) or sum(to in moved for to in moved.values()) >= 2):
        return moved
    # A weak model has no usual output for a class. Its order shows where the best pairing for one half of the
    # samples also gets clearly more of the other half right (McNemar's test).
    is_even = np.argsort(np.argsort(labels, kind="stable"), kind="stable") % 2 == 0
    best = _best_pairing(labels[is_even], predictions[is_even])
    labels, predictions = labels[~is_even], predictions[~is_even]
    paired = np.array([best.get(label, label) for label in labels.tolist()])
    before, after = labels == predictions, paired == predictions
    # A model that nearly always gives one output gains by giving that to a larger class, so one class does not count.
    gaining, gains = np.unique(labels[after & ~before], return_counts=True)
    gained, lost = gains.sum() - gains.max(initial=0), (before & ~after).sum()
    is_clear = gained - lost > _SIGMAS * np.sqrt(gained + lost) and after.sum() > 1.25 * before.sum()
    return {int(label): best[int(label)] for label in gaining} if is_clear else {}


def _best_pairing(labels: np.ndarray, predictions: np.ndarray) -> dict[int, int]:
    """An output of its own for each label, taking the most frequent pairs first."""
    pairs, counts = np.unique(np.c_[labels, predictions], axis=0, return_counts=True)
    pairing: dict[int, int] = {}
    taken = set()
    for label, output in pairs[np.argsort(-counts, kind="stable")].tolist():
        if label not in pairing and output not in taken:
            pairing[label] = output
            taken.add(output)
    return pairing


def are_numbers_out_of_order(classes: Sequence[str] | None) -> bool:
    """Whether the classes are named by numbers other than their positions, as ImageFolder makes of 0, 1, 10, 2."""
    names = classes or ()
    return all(name.isdecimal() for name in names) and any(int(name) != at for at, name in enumerate(names))


def is_by_convention(names: Sequence[str]) -> bool:
    """Whether the data's names leave the order of the outputs open. Positions and WordNet ids do not."""
    return list(names) != [str(at) for at in range(len(names))] and not _WORDNET.fullmatch(names[0])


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


def _numbered(names: Sequence[str], outputs: int, source: str) -> np.ndarray:
    values = np.array([int(name) for name in names])
    if values.max() >= outputs or len(set(values.tolist())) < len(names):
        raise InputError(f"'{source}' has the class {values.max()}, and the model's are 0 to {outputs - 1}. {_FIX}")
    return values
