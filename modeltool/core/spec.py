"""What a model takes: shapes, dtypes and preprocessing. It travels with the model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from modeltool.core.errors import InputError
from modeltool.core.provenance import Source
from modeltool.core.report import NOT_IN_JSON

DTYPES = ("float32", "float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")
FREE = -1


@dataclass(frozen=True)
class TensorSpec:
    """One input. A dimension of `FREE` takes any size."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    # Where an ONNX graph has the batch. None: one value serves the whole batch, as a sample rate does. Arrays have
    # their samples first all the same, until the runner hands them to the graph.
    batch_axis: int | None = field(default=0, metadata=NOT_IN_JSON)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.batch_axis)

    def __str__(self) -> str:
        return f"{self.name}={shape_text(self.shape)}:{self.dtype}"


@dataclass(frozen=True)
class Preprocess:
    """Images are resized, centre-cropped, scaled to 0..`pixel_max` and normalised, in that order."""

    resize: tuple[int, ...] | None = None  # one number: the shorter side; two: height and width
    crop: tuple[int, ...] | None = None
    letterbox: bool = False
    cover: bool = False  # keep the aspect ratio, and make neither side shorter than `resize` says
    rounds_up: bool = field(default=False, metadata=NOT_IN_JSON)  # the letterbox's shorter side, as in validation
    interpolation: str = "bilinear"
    color: str | None = None  # None: as many channels as the model has
    pixel_max: float = 1.0
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    function: str | None = None  # a label only: a file never chooses code to run
    origin: str = "no setting"  # the evidence, in words
    source: Source = Source.GUESSED  # of the scale and the normalisation
    size_source: Source = Source.GUESSED  # of the size that pictures are brought to
    # The settings of the model's own image processor, as JSON. It is then called, and the steps above only describe it.
    processor: str | None = None
    unsupported: str | None = None  # that processor's name, where it does more than those steps

    PROPERTIES_IN_JSON: ClassVar = ("assumed",)

    @property
    def size(self) -> tuple[int, ...] | None:
        """Height and width of the result, where they do not depend on the image."""
        return self.crop or (self.resize if self.resize and len(self.resize) == 2 else None)

    @property
    def assumed(self) -> bool:
        """Whether the normalisation is a default or a guess, and not known of these weights."""
        return not self.source.is_known

    @property
    def normalisation(self) -> str:
        """The steps that change the pixels' values, in words."""
        steps = [f"0..{self.pixel_max:g}"]
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values:
                steps.append(f"{name} {','.join(f'{value:g}' for value in values)}")
        return ", ".join(steps)

    def __str__(self) -> str:
        if self.function:
            return f"the function {self.function}"
        if self.processor and self.unsupported:
            return f"the model's {self.unsupported}"
        steps = []
        if self.resize:
            verb = "resize to cover" if self.cover else "resize"
            verb = "letterbox" if self.letterbox else verb
            steps.append(f"{verb} {shape_text(self.resize)} ({self.interpolation})")
        if self.crop:
            steps.append(f"centre crop {shape_text(self.crop)}")
        steps.append(f"{self.color} {self.normalisation}" if self.color else self.normalisation)
        return f"{', '.join(steps)} (from {self.origin})"


@dataclass(frozen=True)
class Embedder:
    """How a model that embeds each text by itself takes texts, and how its embeddings are compared."""

    prompt: str = ""  # goes before each text; in a search, the next two do
    query_prompt: str = ""
    document_prompt: str = ""
    lower_case: bool = False
    similarity: str = "cosine"


@dataclass(frozen=True)
class InputSpec:
    tensors: tuple[TensorSpec, ...] = ()
    preprocess: Preprocess | None = None
    classes: tuple[str, ...] | None = None
    tokenizer: str | None = None  # as hf:owner/name; for sound, the source of the feature extractor
    tokenizer_folder: str | None = field(default=None, metadata=NOT_IN_JSON)  # a local path is never recorded
    # Where `tensors` is empty: what the first layer suggests, to lay out data that has a single input.
    guessed: tuple[TensorSpec, ...] = field(default=(), metadata=NOT_IN_JSON)
    sample_rate: int | None = None
    max_tokens: int | None = None  # the longest text that the model takes
    embedder: Embedder | None = None
    columns: tuple[str, ...] | None = None  # of the table of features that the model was calibrated on, in order
    task: str | None = None  # of the main output, as for --task, where the checkpoint's own entries state it
    suggested_task: str | None = None  # by the loss of training, or the like; it only corrects an assumed task
    classes_source: Source = Source.STATED  # shown, where the data's folders or labels gave the names

    def with_tokenizer(self, source: str) -> "InputSpec":
        name, folder = (source, None) if source.startswith("hf:") else (None, source)
        return replace(self, tokenizer=name, tokenizer_folder=folder)

    @property
    def has_processor(self) -> bool:
        return bool(self.tokenizer or self.tokenizer_folder)

    @property
    def takes_tokens(self) -> bool:
        return any(tensor.name == "input_ids" for tensor in self.tensors)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join("?" if size == FREE else str(size) for size in shape) or "scalar"


def input_name(position: int, count: int) -> str:
    return "input" if count == 1 else f"input_{position}"


def parse_input_shapes(texts: Sequence[str]) -> tuple[TensorSpec, ...]:
    specs = []
    for position, text in enumerate(texts):
        match = re.fullmatch(r"(?:([\w.]+)=)?(\d+(?:[x×,]\d+)*)(?::(\w+))?", text.replace(" ", ""))
        shape = tuple(int(size) for size in re.split("[x×,]", match[2])) if match else ()
        if not match or 0 in shape:
            raise InputError(f"Cannot read the input shape '{text}'. Write it as 1x3x224x224 or NAME=1x128:int64.")
        if match[3] and match[3] not in DTYPES:
            raise InputError(f"Unknown dtype '{match[3]}' in '{text}'. Use one of: {', '.join(DTYPES)}.")
        specs.append(TensorSpec(match[1] or input_name(position, len(texts)), shape, match[3] or "float32"))
    if len({spec.name for spec in specs}) < len(specs):
        raise InputError("Two --input-shape options have the same name. Give each input its own.")
    return tuple(specs)


def unknown_normalisation(label: str, purpose: str) -> InputError:
    return InputError(
        f"'{label}' does not record how its pictures were normalised, and {purpose} needs that. Pass the --mean and "
        "--std of training. For pixels from 0 to 1, pass --mean 0 --std 1."
    )
