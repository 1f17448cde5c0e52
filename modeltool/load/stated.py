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
from modeltool.load import stated_values as values
from modeltool.load.stated_values import Numbers, Size, task_named

Value = TypeVar("Value")

_DEEPEST = 6
_LONGEST_TEXT, _LONGEST_TRANSFORM = 2**22, 2**13
# Sections that are about something else than the trained model's input.
_ELSEWHERE = re.compile(
    r"(.*_)?(optim\w*|opt_state|sched\w*|scaler|loss\w*|criterion|metrics?|history|callbacks|loops|teacher|"
    r"discriminator|aug\w*|random\w*|mixup|pretrained|default|target|label|y|output|latent|noise)(_.*)?"
)
_OF_EVALUATION, _OF_TRAINING = "val|valid|validation|test|eval|infer|inference", "train|training"
_LOSS_KEY = re.compile(
    r"(train_)?(loss|criterion)(_(fn|func|function|name|type|class))?(\.(name|type|target|class_path))?"
)
_LOSSES = {  # their names in lower case, without the word "loss"
    "classification": r"ce|cce|(categorical|sparsecategorical|labelsmoothing|softtarget)?crossentropy|nll",
    "multilabel": r"bce(withlogits?|logits?)?|binarycrossentropy(withlogits)?|multilabelsoftmargin|asymmetric|asl",
    "regression": r"r?mse|mae|l1|l2|smoothl1|huber|mean(squared|absolute)error|wing|silog",
}
_OF_QUANTITIES = re.compile(r"depth|denois|deblur|super.?res|restor|heat.?map", re.IGNORECASE)  # names of tasks
_STEP_NAMES = ("type", "name", "_target_", "__class_fullname__", "class_path")
_MOST_STEPS = 64
_IMAGE = "(img|image|im|input|in|pixel|data|dataset|channel|rgb)"


@dataclass(frozen=True)
class Entry:
    path: tuple[str, ...]  # in snake case
    spelled: str  # as the file has it
    value: Any

    @property
    def evidence(self) -> str:
        return f"the file's {self.spelled}"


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
        if steps := _as_steps(value):
            value = steps
        may_hold_names = _CLASS_MAP.fullmatch(entry.path[-1]) or _CLASS_LIST.fullmatch(entry.path[-1])
        if (
            isinstance(value, dict)
            and len(entry.path) < _DEEPEST
            and not (may_hold_names and values.as_class_names(value))
        ):
            yield from entries_of(value, entry.path, entry.spelled)


def _as_steps(value: Any) -> dict[str, Any]:
    """The settings of each step of a transform by its name, from a list of configs or from the transform as printed."""
    if isinstance(value, str) and re.match(r"\s*\w*Compose\(", value):
        calls = re.findall(r"^\s*(\w+)\((.*)\),?$", value[:_LONGEST_TRANSFORM], re.MULTILINE)
        setting = r"(\w+)=(?:tensor\()?([\[(][^\])]*[\])]|[\w.-]+)"
        return {name: dict(re.findall(setting, arguments)) for name, arguments in calls}
    steps = {}
    for step in value[:_MOST_STEPS] if isinstance(value, list) else ():
        names = [step[key] for key in _STEP_NAMES if key in step] if isinstance(step, dict) else []
        if names and isinstance(names[0], str):
            steps[names[0].rpartition(".")[2]] = step
    return steps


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
            self._fact(f"The input's {side}", _FOR_SIZE, values.as_side, f"({_IMAGE}|resize)_({side}|{side[0]})", side)
            for side in ("height", "width")
        )
        apart = Fact((height.value, width.value), Source.STATED, height.evidence) if height and width else None
        usual = r"(img|image|im)_?(size|sz|shape|res|resolution|dims?)|imgsz|sz|(input_)?resolution|input_res"
        # These also name a recurrent layer's width, or the size of a mask.
        doubtful = r"(input|in|target)_(size|shape|hw)|(data|dataset|input|image|transforms?|preprocess\w*)\.size"
        found = self._fact("The input size", _FOR_SIZE, values.as_size, usual)
        turned = self._fact("The input size", _FOR_SIZE, values.width_first, f"{_IMAGE}_wh|img_scale")
        found = found or apart or turned or self._fact("The input size", _FOR_SIZE, values.as_size, doubtful)
        return found or self._fact("The input size", _FOR_SIZE, values.several_sides, "input_dims?")

    def bare_size(self) -> Fact[Size] | None:
        """A setting that is only called "size". That is the picture's where the architecture has no size of its own."""
        keys = r"(args|opts?|config|cfg|params|hparams|hyper_parameters)\.(size|res)"
        found = self._fact("The input size", _FOR_SIZE, values.as_size, keys)
        return found if found and all(side % 4 == 0 and 28 <= side <= 1024 for side in found.value) else None

    def random_crop(self) -> Fact[Size] | None:
        """Of training, which shows the input's size where nothing is said of evaluation."""
        crops = [entry for entry in self.entries if entry.path[-2:] == ("random_resized_crop", "size")]
        sizes = {size: entry for entry in crops if (size := values.as_size(entry.value))}
        if len(sizes) != 1:
            return None
        size, entry = sizes.popitem()
        return Fact(size, Source.STATED, entry.evidence)

    def crop(self) -> Fact[Size] | None:
        return self._fact("The crop", _FOR_SIZE, values.as_size, r"(cent(er|re)_)?crop([_.]size|_sz)?|cropsize")

    def resize(self) -> Fact[tuple[int, ...]] | None:
        """One number is the shorter side."""
        keys = r"resize([_.]size|_to)?|(scale|load)_size|resize_edge\.scale|smallest_max_size\.max_size"
        return self._fact("The size before the crop", _FOR_SIZE, values.as_sides, keys)

    def crop_share(self) -> Fact[float] | None:
        return self._fact("The crop's share", _FOR_SIZE, values.as_share, r"crop_(pct|ratio|fraction)")

    def interpolation(self) -> Fact[str] | None:
        known = ("nearest", "bilinear", "bicubic", "lanczos", "box")
        return self._fact("The interpolation", "Pass --interpolation.", values.one_of(known), "interpolation")

    def color(self) -> Fact[str] | None:
        """As for --color."""
        named = r"colou?r(_space|_order|_mode|_format)?|channel_order|(input|img|image|bitmap_pixel)[_.](format|mode)"
        readers = (
            (values.color_named, named),
            (values.if_it_is(False, "bgr"), "(bgr_)?to_rgb"),  # OpenMMLab reads pictures with OpenCV
            (values.if_it_is(True, "bgr"), "((use|is|to)_)?bgr"),
            (values.if_it_is(True, "grey"), "((use|is|to)_)?gr[ae]y(_?scale)?"),
            (lambda step: "grey" if isinstance(step, dict) else None, "grayscale"),
        )
        found = (self._fact("The channel order", "Pass --color.", read, keys) for read, keys in readers)
        return next(filter(None, found), None)

    def against_usual_normalisation(self) -> str | None:
        """The entry that says that the pixels were not normalised, or in a way of which it gives only a part."""
        for entry in self._matching(rf"((do|use|{_IMAGE})_)?normali[sz](e|ation)"):
            is_named = isinstance(entry.value, str) and not re.search(_OF_LAYERS, entry.value.lower())
            if entry.value is False or (is_named and values.named_normalisation(entry.value) is None):
                return entry.evidence
        for entry in self._matching(rf"{_IMAGE}_range"):
            if values.as_numbers(entry.value) not in (None, (0, 1)):
                return entry.evidence
        for entry in self._matching(rf"mu|({_IMAGE}_)?means?(_\w+)?"):
            if values.has_three_numbers(entry.value):
                return entry.evidence
        return None

    def normalisation(self, channels: int) -> Fact[tuple[Numbers, Numbers]] | None:
        """The mean and standard deviation of the pixels."""
        as_a_whole = rf"normali[sz](e|ation)|norm|((norm\w*|{_IMAGE})_)?stats"
        named = self._fact("The normalisation", _FOR_NORMALISATION, values.named_normalisation, as_a_whole)
        if any(entry.value is False for entry in self._matching("(do_)?normali[sz]e")):
            return None  # it may be switched off, or the entry may be about embeddings
        of_pixels = rf"({_IMAGE}_)?(norm\w*|{_IMAGE}|imagenet|cifar\d*|mnist)([_.](cfg|stats))?[_.]"
        mean, std = (
            self._fact(
                f"The {name}", _FOR_NORMALISATION, values.per_channel(channels, is_sure=True), f"{of_pixels}{key}"
            )
            or self._fact(f"The {name}", _FOR_NORMALISATION, values.per_channel(channels, is_sure=False), key)
            for name, key in (("mean", "means?(_rgb)?"), ("standard deviation", "(stds?|stdev|stddev|std_dev)(_rgb)?"))
        )
        if mean and std and min(std.value) > 0:
            return Fact((mean.value, std.value), Source.STATED, mean.evidence)
        return named or self._unnormalised_transform()

    def _unnormalised_transform(self) -> Fact[tuple[Numbers, Numbers]] | None:
        """torchvision's ToTensor gives 0..1, and a transform that ends in it leaves them so."""
        steps = [entry for entry in self.entries if entry.path[-1] == "to_tensor" and len(entry.path) > 1]
        says_more = any(re.search("normali[sz]|mean", entry.path[-1]) for entry in self.entries)
        return Fact(((0,), (1,)), Source.STATED, steps[0].evidence) if steps and not says_more else None

    def classes(self, widths: set[int]) -> Fact[tuple[str, ...]] | None:
        """`widths` are the sizes that the model's output could have. A key that may mean anything must fit one."""

        def if_it_fits(value: Any) -> tuple[str, ...] | None:
            names = values.as_class_names(value)
            is_fit = names and len(set(names)) == len(names) and (len(names) in widths or len(names) == 2)
            return names if is_fit else None

        sure = f"{_CLASS_MAP.pattern}|classes|class_?names|class_list|(label|target|category)_names|label_list"
        found = self._fact("The list of classes", _FOR_CLASSES, values.as_class_names, sure)
        return found or self._fact("The list of classes", _FOR_CLASSES, if_it_fits, _CLASS_LIST.pattern)

    def task(self) -> Fact[str] | None:
        """As for --task. A plain "classification" says too little, since it may mean several labels a sample."""
        keys = "problem_type|task(_type)?|objective"
        readers = (
            (task_named, keys),
            (values.if_it_is(True, "multilabel"), "(is_)?multi_?label"),
            (values.if_it_is(True, "regression"), "(is_)?regression"),
        )
        found = (self._fact("The task", "Remove the entry that is wrong.", read, keys) for read, keys in readers)
        return next(filter(None, found), None)

    def suggested_task(self) -> str | None:
        """What the loss of training is for, or else the labels' scaling or the job's name, if these agree."""
        tasks = set()
        for entry in self.entries:
            ends = (".".join(entry.path[-count:]) for count in (1, 2))
            if isinstance(entry.value, str) and any(map(_LOSS_KEY.fullmatch, ends)):
                name = re.sub(r"[\W_]|loss", "", entry.value.rpartition(".")[2].lower())
                tasks.add(next((task for task, names in _LOSSES.items() if re.fullmatch(names, name)), None))
            elif entry.value is not None and re.fullmatch(r"(target|label|y)s?_(mean|std|scaler)", entry.path[-1]):
                tasks.add("regression")
        for entry in self._matching("task(_type|_name)?|(loss_)?mode"):
            if isinstance(entry.value, str) and _OF_QUANTITIES.search(entry.value):
                return "regression"
            if task_named(entry.value) == "multilabel":
                return "multilabel"
        return tasks.pop() if len(tasks) == 1 else None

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
                    fact = Fact(value, Source.STATED, entry.evidence)
                    by_phase.setdefault(_phase(entry), []).append(fact)
            if by_phase:
                return settled(f"{subject} of '{self.label}'", advice, *by_phase[min(by_phase)])
        return None


_OF_LAYERS = r"batch|layer|group|instance|rms|l2|^(bn|ln|gn|in|true)\d?d?$"  # these also go by "normalization"
_FOR_SIZE = "Pass the right one, as in --input-shape 1x3x224x224."
_FOR_NORMALISATION = "Pass the --mean and --std of training."
_FOR_CLASSES = "Pass --classes FILE, with one name a line in the order of the model's outputs."
_NAME, _NUMBER = "(class|classes|cls|label|labels|name|names|cat|category|tag)", "(idx|index|indices|id|ids|int|num)"
_CLASS_MAP = re.compile(rf"{_NAME}(_?to_?|_?2_?){_NUMBER}|{_NUMBER}(_?to_?|_?2_?){_NAME}|class_(indices|index)")
_CLASS_LIST = re.compile(
    r"classes|labels|names|categories|class_labels|(class|classes|labels?|category)_(map|mapping|dict)|label_encoder|"
    r"(label|target)_(cols|columns)|(le|encoder|label_encoder|mlb)_classes|tags|vocab"
)


def _is_elsewhere(section: str) -> bool:
    return _ELSEWHERE.fullmatch(section) is not None and not re.fullmatch("label_(encoder|binarizer)", section)


def _phase(entry: Entry) -> int:
    """0 for an entry that is about evaluation, 2 for one about training only, and 1 for any other."""
    words = {word for part in entry.path for word in part.split("_")}
    if words & set(_OF_EVALUATION.split("|")):
        return 0
    return 2 if words & set(_OF_TRAINING.split("|")) else 1
