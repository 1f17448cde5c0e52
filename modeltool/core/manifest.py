"""The versioned record that modeltool puts in each file that it writes. Plain data only."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from modeltool.core.errors import InputError
from modeltool.core.output_spec import OutputSpec
from modeltool.core.provenance import Source
from modeltool.core.report import NOT_IN_JSON, plain
from modeltool.core.spec import InputSpec, TensorSpec

MANIFEST_KEY, DESCRIPTION_KEY = "modeltool", "modeltool.model"
MANIFEST_VERSION = 1


@dataclass(frozen=True)
class Architecture:
    name: str
    args: dict[str, Any] = field(default_factory=dict)

    @property
    def has_assumed_pooling(self) -> bool:
        """timm's pooling changes no tensor, so a state dict does not show it."""
        return self.name.startswith("timm:") and "global_pool" not in self.args


@dataclass(frozen=True)
class Edit:
    """A structural change, replayed on the freshly built architecture before the weights load."""

    action: Literal["bake", "add_weight", "add_bias", "drop_norm", "keep_children", "bypass_norm"]
    module: str


@dataclass(frozen=True)
class Step:
    name: str
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PackedLayout:
    """How the codes of one integer tensor unpack."""

    bits: int
    shape: tuple[int, ...]
    dtype: str
    group_size: int


@dataclass(frozen=True)
class Inner:
    """The model inside an end-to-end graph: its inputs as they were recorded, and its ends as the graph had them."""

    recorded: tuple[TensorSpec, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


@dataclass(frozen=True)
class Manifest:
    # Several entries: the weights fit each of these architectures, and no step had to tell them apart.
    architectures: tuple[Architecture, ...] = ()
    inputs: InputSpec = field(default_factory=InputSpec)
    steps: tuple[Step, ...] = ()
    edits: tuple[Edit, ...] = ()
    packed: dict[str, PackedLayout] = field(default_factory=dict)
    origins: tuple[str, ...] = ()  # digests of the files, or hub names, that this model was made from
    outputs: tuple[OutputSpec, ...] = ()
    inner: Inner | None = None
    layouts: dict[str, str] = field(default_factory=dict)  # of inputs and outputs, as the float graph showed them
    # What STEM.model.json holds. It is made anew for each file, and is stored under a key of its own.
    description: dict[str, Any] | None = field(default=None, metadata=NOT_IN_JSON)

    def after(self, step: str, origin: str | None = None, **settings: Any) -> "Manifest":
        origins = (*self.origins, origin) if origin and origin not in self.origins else self.origins
        return replace(self, steps=(*self.steps, Step(step, settings)), origins=origins)

    @property
    def prunings(self) -> int:
        return sum(step.name == "prune" for step in self.steps)

    @property
    def target(self) -> str | None:
        """What modeltool quantized the model for, if it did and that was not undone."""
        steps = [step for step in self.steps if step.name in ("quantize", "dequantize")]
        return steps[-1].settings.get("target") if steps else None

    def to_json(self) -> str:
        return json.dumps({"version": MANIFEST_VERSION, **plain(self)}, separators=(",", ":"))

    def metadata(self) -> dict[str, str]:
        """The entries of a graph's metadata."""
        described = {DESCRIPTION_KEY: json.dumps(self.description, separators=(",", ":"))} if self.description else {}
        return {MANIFEST_KEY: replace(self, edits=(), packed={}).to_json(), **described}


_READER = TypeAdapter(Manifest)


def parse_manifest(text: object, source: object) -> Manifest:
    damaged = f"The modeltool manifest in '{source}' is damaged. Make the file again from its source."
    try:
        document = json.loads(str(text))
        version = document["version"]
        if version > MANIFEST_VERSION:
            raise InputError(
                f"'{source}' has manifest version {version}; this modeltool reads up to "
                f"{MANIFEST_VERSION}. Upgrade modeltool."
            )
        _add_sources(document)
        return _READER.validate_python(document)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, ValidationError) as error:
        raise InputError(damaged) from error


def _add_sources(document: dict[str, Any]) -> None:
    """The first manifests of version 1 name no sources, and these follow from what they do hold."""
    preprocess = document.get("inputs", {}).get("preprocess")
    if preprocess and "source" not in preprocess:
        origin = preprocess.get("origin", "no setting")
        if origin == "no setting" or (preprocess.get("assumed") and origin == "the options"):
            source = Source.GUESSED
        else:
            source = Source.ASSUMED if preprocess.get("assumed") else Source.STATED
        preprocess.update(source=source, size_source=source)
    outputs = document.get("outputs", [])
    if not outputs or "source" in outputs[0]:
        return
    for output in outputs:
        if output["evidence"].startswith("--"):
            output["source"] = Source.STATED
        elif output["evidence"] == "the labels":
            output["source"] = Source.SHOWN
    if document.get("inner"):  # the steps in its graph decode the main output, and return no other
        document["outputs"] = [{"source": Source.ASSUMED} | outputs[0]]
