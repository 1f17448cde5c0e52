"""The options of `finetune`: a training regime as plain data."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, with_config

from modeltool.options.groups import Count, Filter, Finite, Fraction, Positive

Optimizer = Literal["sgd", "adam", "adamw", "rmsprop", "lars"]
Schedule = Literal["cosine", "linear", "polynomial", "step", "plateau", "constant"]
Augmentation = Literal["crop", "flip", "mixup", "cutmix", "none"]
Loss = Literal["distill", "cross_entropy", "bce"]
Amount = Annotated[Finite, Field(ge=0)]

_strict = with_config(ConfigDict(extra="forbid"))


def _words(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _weighted(value: Any) -> Any:
    """Read NAME or NAME=WEIGHT, alone or in a list."""
    if not isinstance(value, str | list | tuple):
        return value
    pairs = (word.partition("=") for text in _words(value) for word in _words(str(text)))
    return {name.replace("-", "_"): weight or 1 for name, _, weight in pairs}


@_strict
@dataclass(frozen=True)
class Group(Filter):
    """Other settings for the tensors that pass the filter. A rate of 0 freezes them."""

    lr: Amount | None = None
    weight_decay: Amount | None = None


@_strict
@dataclass(frozen=True)
class Phase:
    epochs: Positive | None = None
    steps: Count | None = None
    optimizer: Optimizer = "adam"
    lr: Positive | None = None
    weight_decay: Amount = 0.0
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.1  # a share of the phase
    schedule: Schedule = "cosine"
    power: Positive = 2.0  # polynomial
    decay: Annotated[float, Field(gt=0, lt=1)] = 0.1  # step and plateau
    decays: Count = 2  # step: how many, evenly spaced
    patience: Annotated[int, Field(ge=0)] = 1  # plateau: checks without a gain
    groups: tuple[Group, ...] = ()  # the first that a tensor passes counts


@_strict
@dataclass(frozen=True, kw_only=True)
class Regularizer(Filter):
    kind: Literal["l1", "l2", "pull", "clip", "smooth", "max-norm", "dropconnect"]
    strength: Positive

    def __post_init__(self) -> None:
        if self.kind in ("smooth", "dropconnect") and self.strength >= 1:
            raise ValueError(f"the strength of {self.kind} must be below 1")

    @property
    def has_conditions(self) -> bool:
        return self != Regularizer(kind=self.kind, strength=self.strength)


@dataclass(frozen=True)
class FinetuneOptions:
    minutes: Positive | None = None
    epochs: Positive | None = None
    steps: Count | None = None
    optimizer: Optimizer | None = None
    lr: Positive | None = None
    phases: tuple[Phase, ...] = ()
    losses: Annotated[dict[Loss, Positive], BeforeValidator(_weighted)] = field(default_factory=dict)
    regularizers: tuple[Regularizer, ...] = ()
    augmentation: Annotated[tuple[Augmentation, ...], BeforeValidator(_words)] | None = None
    bn_mode: Literal["frozen", "recalibrate"] = "frozen"
    mixed_precision: bool = False
    accumulate: Count = 1
    sparsity: Annotated[Fraction, Field(lt=1)] | None = None
    sparsity_pattern: Literal["unstructured", "2:4"] = "unstructured"

    @property
    def prunes(self) -> bool:
        return bool(self.sparsity) or self.sparsity_pattern == "2:4"


ONE_PHASE = ("epochs", "steps", "optimizer", "lr")  # these stand for a regime of one phase
