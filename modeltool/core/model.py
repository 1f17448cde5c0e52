"""What every model offers, whatever its format."""

import hashlib
import json
from pathlib import Path
from typing import Protocol, Self, TypeVar

from modeltool.core.examples import Arrays
from modeltool.core.manifest import Manifest
from modeltool.core.report import plain
from modeltool.core.spec import InputSpec, TensorSpec
from modeltool.core.targets import Target

Kind = TypeVar("Kind")


class Model(Protocol):
    """A model's specs, the way to run it, and the way to write it.

    Code that works on any model asks these members, and never tests a class or the name of a format.
    """

    @property
    def label(self) -> str:
        """What messages and reports call it."""

    @property
    def path(self) -> Path | None:
        """The file or folder that holds exactly this model, if there is one."""

    @property
    def manifest(self) -> Manifest: ...

    @property
    def inputs(self) -> InputSpec: ...

    @property
    def input_specs(self) -> tuple[TensorSpec, ...]:
        """The inputs as a graph declares them, with the sizes that it fixes. A torch module declares none."""

    def with_inputs(self, inputs: InputSpec) -> Self: ...

    @property
    def samples(self) -> tuple[Arrays, ...]:
        """A few batches of the user's data, for every check that runs the model."""

    def with_samples(self, samples: tuple[Arrays, ...]) -> Self: ...

    @property
    def is_quantized(self) -> bool:
        """Whether it computes on integers. An integer checkpoint does not: torch runs it in float."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def size_bytes(self) -> int:
        """The size of what ships. Of a model that has no file yet, that of its weights."""

    def digest(self) -> str:
        """A digest of the weights and the manifest. It follows their content, and never a path or a time."""

    @property
    def runtime(self) -> str:
        """The row of `backends/table` that runs it."""

    @property
    def target(self) -> Target | None:
        """What modeltool quantized it for."""

    @property
    def is_exported(self) -> bool:
        """Whether it is a graph that runs as it will be deployed, and not a torch module that runs on any device."""

    @property
    def generates(self) -> bool:
        """Whether it writes text token by token. Such a model is run by a generator, and measured on passages."""

    @property
    def whole(self) -> "Model | None":
        """The file around this model that also prepares its inputs and decodes its outputs, if it is inside one."""

    @property
    def model_format(self) -> str:
        """The name under which backends list the models that they take."""

    def save(self, output: Path) -> None: ...


def narrowed(model: Model, kind: type[Kind]) -> Kind:
    """The model as the class that the stages before this point have made it."""
    if not isinstance(model, kind):
        raise TypeError(f"Expected a {kind.__name__}, and got a {type(model).__name__}.")
    return model


def as_shipped(model: Model) -> Model:
    """The model as its file has it, with any steps around it."""
    return model.whole or model


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(plain(parts), sort_keys=True, default=repr).encode()).hexdigest()
