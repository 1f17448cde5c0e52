"""What a training run says of its model's inputs and classes, in the spellings that training scripts use.

The entries are those of a checkpoint beside its weights, of a config.json, or of an ONNX file's metadata.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from modeltool.core.provenance import Fact, Source, settled

Value = TypeVar("Value")
Size = tuple[int, int]
Numbers = tuple[float, ...]

_DEEPEST = 6
_SIDES = range(8, 4097)
_LONGEST_TEXT, _MOST_CLASSES = 2**22, 10**6
# Sections that are about something else than the trained model's input.
_ELSEWHERE = re.compile(
    r"(.*_)?(optim\w*|opt_state|sched\w*|scaler|loss\w*|criterion|metrics?|history|callbacks|loops|teacher|"
    r"discriminator|aug\w*|random\w*|mixup|pretrained|default|target|label|y|output|latent|noise)(_.*)?"
)
_OF_EVALUATION, _OF_TRAINING = "val|valid|validation|test|eval|infer|inference", "train|training"
_TASKS = {
    "singlelabel": "classification",
    "multiclass": "classification",
    "multilabel": "multilabel",
    "regression": "regression",
}
_IMAGE = "(img|image|im|input|in|pixel|data|dataset|channel|rgb)"


@dataclass(frozen=True)
class Entry:
    path: tuple[str, ...]  # in snake case
    spelled: str  # as the file has it
    value: Any


def entries_of(record: Mapping[Any, Any], path: tuple[str, ...] = (), spelled: str = "") -> Iterator[Entry]:
    """Every value in plain nested data, and every section. Text that holds JSON or a Python literal is read."""
    for key, value in record.items():
        if not isinstance(key, str):
            continue
        words = (re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", part).lower().strip("_") for part in re.split("[./]", key))
        value = _literal(value) if isinstance(value, str) else value
        if isinstance(value, dict) and "value" in value and value.keys() <= {"value", "desc"}:  # as wandb keeps them
            value = value["value"]
        entry = Entry((*path, *words), f"{spelled}.{key}" if spelled else key, value)
        yield entry
        may_hold_names = _CLASS_MAP.fullmatch(entry.path[-1]) or _CLASS_LIST.fullmatch(entry.path[-1])
        if isinstance(value, dict) and len(entry.path) < _DEEPEST and not (may_hold_names and _class_names(value)):
            yield from entries_of(value, entry.path, entry.spelled)


def _literal(text: str) -> Any:
    if len(text) > _LONGEST_TEXT or not re.match(r"\s*([\[{(]|-?[\d.]+\s*(,|$))", text):
        return text
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


@dataclass(frozen=True)
class Statements:
    """The entries of one file. A fact is None where it says nothing, and two that differ stop the command."""

    entries: Sequence[Entry] = ()
    label: str = ""  # of the file

    def size(self) -> Fact[Size] | None:
        """Of the model's input."""
        height, width = (
            self._fact(f"The input's {side}", _FOR_SIZE, _side, f"{_IMAGE}_({side}|{side[0]})", side)
            for side in ("height", "width")
        )
        apart = Fact((height.value, width.value), Source.STATED, height.evidence) if height and width else None
        usual = r"(img|image|im)_?(size|sz|shape|res|resolution|dims?)|imgsz|sz|(input_)?resolution|input_res"
        # These also name a recurrent layer's width, or the size of a mask.
        doubtful = r"(input|in|target)_(size|shape|hw)|(data|dataset|input|image|transforms?|preprocess\w*)\.size"
        found = self._fact("The input size", _FOR_SIZE, _size, usual)
        return found or apart or self._fact("The input size", _FOR_SIZE, _size, doubtful)

    def crop(self) -> Fact[Size] | None:
        return self._fact("The crop", _FOR_SIZE, _size, r"(cent(er|re)_)?crop([_.]size|_sz)?|cropsize")

    def resize(self) -> Fact[tuple[int, ...]] | None:
        """One number is the shorter side."""
        return self._fact("The size before the crop", _FOR_SIZE, _sides, r"resize([_.]size|_to)?|(scale|load)_size")

    def crop_share(self) -> Fact[float] | None:
        return self._fact("The crop's share", _FOR_SIZE, _share, r"crop_(pct|ratio|fraction)")

    def interpolation(self) -> Fact[str] | None:
        known = ("nearest", "bilinear", "bicubic", "lanczos", "box")
        return self._fact("The interpolation", "Pass --interpolation.", _one_of(known), "interpolation")

    def color(self) -> Fact[str] | None:
        keys = r"colou?r(_space|_order|_mode|_format)?|channel_order|(input|img|image)[_.]format"
        if found := self._fact("The channel order", "Pass --color.", _one_of(("rgb", "bgr")), keys):
            return found
        return self._fact("The channel order", "Pass --color.", _order_of_opencv, "(bgr_)?to_rgb")

    def normalisation(self, channels: int) -> Fact[tuple[Numbers, Numbers]] | None:
        """The mean and standard deviation of the pixels."""
        named = self._fact("The normalisation", _FOR_NORMALISATION, _named_normalisation, "normali[sz](e|ation)|norm")
        if any(entry.value is False for entry in self._matching("(do_)?normali[sz]e")):
            return None  # it may be switched off, or the entry may be about embeddings
        of_pixels = rf"({_IMAGE}_)?(norm\w*|{_IMAGE}|imagenet)([_.](cfg|stats))?[_.]"
        mean, std = (
            self._fact(f"The {name}", _FOR_NORMALISATION, _per_channel(channels, is_sure=True), f"{of_pixels}{key}")
            or self._fact(f"The {name}", _FOR_NORMALISATION, _per_channel(channels, is_sure=False), key)
            for name, key in (("mean", "means?"), ("standard deviation", "(stds?|stdev|stddev|std_dev)"))
        )
        if mean and std and min(std.value) > 0:
            return Fact((mean.value, std.value), Source.STATED, mean.evidence)
        return named

    def classes(self, widths: set[int]) -> Fact[tuple[str, ...]] | None:
        """`widths` are the sizes that the model's output could have. A key that may mean anything must fit one."""

        def if_it_fits(value: Any) -> tuple[str, ...] | None:
            names = _class_names(value)
            is_fit = names and len(set(names)) == len(names) and (len(names) in widths or len(names) == 2)
            return names if is_fit else None

        sure = f"{_CLASS_MAP.pattern}|classes|class_?names|class_list|(label|target|category)_names|label_list"
        found = self._fact("The list of classes", _FOR_CLASSES, _class_names, sure)
        return found or self._fact("The list of classes", _FOR_CLASSES, if_it_fits, _CLASS_LIST.pattern)

    def task(self) -> Fact[str] | None:
        """As for --task. A plain "classification" says too little, since it may mean several labels a sample."""
        keys = "problem_type|task(_type)?|objective"
        return self._fact("The task", "Remove the entry that is wrong.", task_named, keys)

    def model_names(self) -> list[str]:
        """Each text that may be the name of the architecture, or of its backbone."""
        part = "(model|net|network|arch|architecture|backbone|encoder|base_model|timm_model|timm)"
        keys = rf"{part}([_.](name|type|arch|id))?"
        return [entry.value for entry in self._matching(keys) if isinstance(entry.value, str)]

    def setting(self, name: str, keys: str, read: Callable[[Any], Value | None]) -> Fact[Value] | None:
        """An argument of the architecture."""
        return self._fact(f"The model's {name}", f"Pass --arch-arg {name}=VALUE.", read, keys)

    def _matching(self, keys: str) -> Iterator[Entry]:
        """A key may start with its phase, as val_crop_size does. A dot in `keys` joins it with its section."""
        pattern = re.compile(rf"(.*\.)?(({_OF_EVALUATION}|{_OF_TRAINING})_)?({keys})(_({_OF_EVALUATION}))?")
        for entry in self.entries:
            if pattern.fullmatch(".".join(entry.path)) and not any(map(_is_elsewhere, entry.path[:-1])):
                yield entry

    def _fact(self, subject: str, advice: str, read: Callable[[Any], Value | None], *keys: str) -> Fact[Value] | None:
        """What the first of the `keys` that is there says. A value for evaluation replaces the one for training."""
        for pattern in keys:
            by_phase: dict[int, list[Fact[Value]]] = {}
            for entry in self._matching(pattern):
                if (value := read(entry.value)) is not None:
                    fact = Fact(value, Source.STATED, f"the file's {entry.spelled}")
                    by_phase.setdefault(_phase(entry), []).append(fact)
            if by_phase:
                return settled(f"{subject} of '{self.label}'", advice, *by_phase[min(by_phase)])
        return None


_FOR_SIZE = "Pass the right one, as in --input-shape 1x3x224x224."
_FOR_NORMALISATION = "Pass the --mean and --std of training."
_FOR_CLASSES = "Pass --classes FILE, with one name a line in the order of the model's outputs."
_NAME, _NUMBER = "(class|classes|cls|label|labels|name|names|cat|category|tag)", "(idx|index|indices|id|ids|int|num)"
_CLASS_MAP = re.compile(rf"{_NAME}(_?to_?|_?2_?){_NUMBER}|{_NUMBER}(_?to_?|_?2_?){_NAME}|class_(indices|index)")
_CLASS_LIST = re.compile(
    r"classes|labels|names|categories|class_labels|(class|label|category)_(map|mapping|dict)|label_encoder"
)


def _is_elsewhere(section: str) -> bool:
    return _ELSEWHERE.fullmatch(section) is not None and not re.fullmatch("label_(encoder|binarizer)", section)


def _phase(entry: Entry) -> int:
    """0 for an entry that is about evaluation, 2 for one about training only, and 1 for any other."""
    words = {word for part in entry.path for word in part.split("_")}
    if words & set(_OF_EVALUATION.split("|")):
        return 0
    return 2 if words & set(_OF_TRAINING.split("|")) else 1


def _side(value: Any) -> int | None:
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return int(value) if is_whole and int(value) in _SIDES else None


def _sides(value: Any) -> tuple[int, ...] | None:
    """One side, or the height and width in a shape that may have a batch and channels too."""
    if isinstance(value, str):
        value = (
            [int(part) for part in re.findall(r"\d+", value)] if re.fullmatch(r"\d{1,5}([x×]\d{1,5})+", value) else []
        )
    if isinstance(value, dict):
        value = [value.get("height"), value.get("width")] if "height" in value else value.get("shortest_edge")
    sizes = list(value) if isinstance(value, list | tuple) else [value]
    if len(sizes) == 4:
        sizes = sizes[1:]
    if len(sizes) == 3 and sizes[0] in (1, 2, 3, 4):
        sizes = sizes[1:]
    elif len(sizes) == 3 and sizes[2] in (1, 2, 3, 4):
        sizes = sizes[:2]
    sides = [_side(size) for size in sizes]
    return tuple(filter(None, sides)) if len(sides) in (1, 2) and None not in sides else None


def _size(value: Any) -> Size | None:
    return (sides[0], sides[-1]) if (sides := _sides(value)) else None


def _share(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0.5 <= value <= 1.25 else None


def task_named(value: Any) -> str | None:
    words = re.sub(r"[\W_]|classification", "", value.lower()) if isinstance(value, str) else ""
    return _TASKS.get(words)


def _one_of(words: Sequence[str]) -> Callable[[Any], str | None]:
    def read(value: Any) -> str | None:
        word = value.rpartition(".")[2].lower() if isinstance(value, str) else None
        return word if word in words else None

    return read


def _order_of_opencv(to_rgb: Any) -> str | None:
    """OpenMMLab reads pictures with OpenCV, so they are BGR unless it turns them."""
    return "bgr" if to_rgb is False else None


def _numbers(value: Any) -> Numbers | None:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values or not all(type(item) in (int, float) and abs(item) <= 2**16 for item in values):
        return None
    numbers = tuple(float(f"{item:.6g}") for item in values)  # a float32 tensor's 0.485 is that of a list
    return numbers[:1] if len(set(numbers)) == 1 and len(numbers) <= 4 else numbers


def _per_channel(channels: int, is_sure: bool) -> Callable[[Any], Numbers | None]:
    """A lone number under a bare `mean` or `std` may be about a regressor's labels, unless it suits only pixels."""

    def read(value: Any) -> Numbers | None:
        numbers = _numbers(value)
        count = len(value) if isinstance(value, list | tuple) else 1
        if numbers is None or count not in (1, channels):
            return None
        is_of_pixels = numbers[0] in (0.5, 127.5) or (channels == 1 and 0 <= numbers[0] <= 1)
        return numbers if is_sure or count > 1 or is_of_pixels else None

    return read


def _named_normalisation(value: Any) -> tuple[Numbers, Numbers] | None:
    if isinstance(value, str) and value.lower() == "imagenet":
        return (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    if isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(part, list | tuple) for part in value):
        mean, std = map(_numbers, value)
        return (mean, std) if mean and std and min(std) > 0 else None
    return None


def _class_names(value: Any) -> tuple[str, ...] | None:
    """The names in a list, or in a map between names and the numbers from 0, either way round."""
    if not isinstance(value, list | tuple | dict) or not 0 < len(value) <= _MOST_CLASSES:
        return None
    if not isinstance(value, dict):
        return tuple(value) if all(isinstance(name, str) for name in value) else None
    if all(type(number) is int for number in value.values()):
        by_number = {str(number): name for name, number in value.items()}
    else:
        by_number = {str(number): name for number, name in value.items()}
    names = [by_number.get(str(number)) for number in range(len(value))]
    return tuple(map(str, names)) if all(isinstance(name, str | int) for name in names) else None
