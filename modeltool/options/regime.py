"""The options of `finetune`: a training regime as plain data."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Interval

from modeltool.options.declare import Amount, Count, Positive, ReadBy, option, repeatable
from modeltool.options.groups import Filter

Optimizer = Literal["sgd", "adam", "adamw", "rmsprop", "lars", "soap"]
Schedule = Literal["cosine", "linear", "polynomial", "step", "plateau", "constant"]
Augmentation = Literal["rotate", "zoom", "crop", "flip", "jitter", "mixup", "cutmix", "none"]
Loss = Literal["distill", "cross_entropy", "bce", "mse"]


def _strict(table: Any) -> Any:
    table.__pydantic_config__ = {"extra": "forbid"}
    return table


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
    momentum: Annotated[float, Interval(ge=0, lt=1)] = 0.9
    warmup: Annotated[float, Interval(ge=0, lt=1)] = 0.1  # a share of the phase
    schedule: Schedule = "cosine"
    power: Positive = 2.0  # polynomial
    decay: Annotated[float, Interval(gt=0, lt=1)] = 0.1  # step and plateau
    decays: Count = 2  # step: how many, evenly spaced
    patience: Annotated[int, Interval(ge=0)] = 1  # plateau: checks without a gain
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
    minutes: Positive | None = option("The most time to take. Default: 20, unless a length is given.", "X")
    epochs: Positive | None = option("How many times to go through the calibration data.", "X")
    steps: Count | None = option("How many optimizer steps to take. Default: 2500.", "N")
    optimizer: Optimizer | None = option("Default: adam.")
    lr: Positive | None = option("The peak learning rate. Default: what suits the optimizer and the model.", "X")
    phases: tuple[Phase, ...] = option("The tables of [[finetune.phases]].", default=(), flag=False)
    losses: Annotated[dict[Loss, Positive], ReadBy(_weighted)] = repeatable(
        "distill, cross_entropy, bce or mse. Default: by the job.", "NAME[=WEIGHT]", dict, flag="--loss"
    )
    regularizers: tuple[Regularizer, ...] = option("The tables of [[finetune.regularizers]].", default=(), flag=False)
    augmentation: Annotated[tuple[Augmentation, ...], ReadBy(_words)] | None = option(
        "Of rotate, zoom, crop, flip, jitter, mixup and cutmix, or none.", "A,B"
    )
    bn_mode: Literal["frozen", "recalibrate"] = option("pth: what becomes of the BN statistics.", default="frozen")
    mixed_precision: bool = option("Compute in bfloat16, with float32 weights.", default=False)
    accumulate: Count = option("Batches for each optimizer step.", "N", 1)
    sparsity: Annotated[float, Interval(ge=0, lt=1)] | None = option(
        "Set this share of each layer's weights to zero.", "X"
    )
    sparsity_pattern: Literal["unstructured", "2:4"] = option("Which weights may be zero.", default="unstructured")

    @property
    def prunes(self) -> bool:
        return bool(self.sparsity) or self.sparsity_pattern == "2:4"


@dataclass(frozen=True)
class PruneOptions:
    speedup: Annotated[float, Interval(gt=1, le=1000)] | None = option(
        "How many times as fast the result is to be. Default: as fast as --max-drop allows.", "X"
    )
    max_drop: Amount | None = option("The most accuracy to lose, with or without labels. Default: 1.", "POINTS")
    minutes: Positive = option("The most time to take.", "X", 20.0)
    steps: Count | None = option("How many steps to train for, time allowing. Default: by the amount of data.", "N")
    lr: Positive | None = option(
        "The peak learning rate, as a share of each layer's weights. Default: 0.004 to 0.016.", "X"
    )
    augmentation: Annotated[tuple[Augmentation, ...], ReadBy(_words)] | None = option(
        "Of rotate, zoom, crop, flip, jitter, mixup and cutmix, or none. Default: by the model.", "A,B"
    )


ONE_PHASE = ("epochs", "steps", "optimizer", "lr")  # these stand for a regime of one phase
