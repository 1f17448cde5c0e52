"""The option groups that commands share. Flags, config keys and keyword arguments use these names."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from modeltool.core.errors import InputError, nearest
from modeltool.core.targets import TARGETS, Target


def _listed(value: Any) -> Any:
    return (value,) if isinstance(value, str | int | float) else value


def _numbers(value: Any) -> Any:
    if isinstance(value, str):
        return value.lower().strip("[]() ").replace("x", " ").replace("×", " ").replace(",", " ").split()
    return _listed(value.tolist() if hasattr(value, "tolist") else value)


def _shapes(value: Any) -> Any:
    if isinstance(value, list | tuple) and value and all(isinstance(size, int) for size in value):
        value = [value]
    if not isinstance(value, str | list | tuple):
        return value
    return ["x".join(map(str, item)) if isinstance(item, list | tuple) else item for item in _listed(value)]


def _pairs(value: Any) -> Any:
    if not isinstance(value, str | list | tuple):
        return value
    if any("=" not in str(pair) for pair in _listed(value)):
        raise ValueError("write it as OLD=NEW")
    return dict(pair.split("=", 1) for pair in _listed(value))


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Count = Annotated[int, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Percent = Annotated[float, Field(ge=0, le=100)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Side = Annotated[int, Field(gt=0, le=16384)]
Size = Annotated[tuple[Side, ...], Field(min_length=1, max_length=2), BeforeValidator(_numbers)]
Text = Annotated[str, BeforeValidator(_text)]
Task = Literal["classification", "binary", "multilabel", "segmentation", "detection", "regression", "restoration",
               "embedding", "tokens", "ctc"]  # fmt: skip


@dataclass(frozen=True)
class ModelOptions:
    arch: Any = None  # a name as for --arch, or a callable that returns the module
    arch_args: dict[str, Any] = field(default_factory=dict)
    input_shape: Annotated[tuple[str, ...], BeforeValidator(_shapes)] = ()
    key: str | None = None
    rename: Annotated[dict[str, str], BeforeValidator(_pairs)] = field(default_factory=dict)
    drop: Names = ()
    trust_pickle: bool = False
    example_inputs: Any = None
    outputs: Names = ()


@dataclass(frozen=True)
class DataOptions:
    resize: Size | None = None
    crop: Size | None = None
    letterbox: bool | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box"] | None = None
    color: Literal["rgb", "bgr", "grey"] | None = None
    pixel_max: Positive | None = None
    mean: Annotated[tuple[Finite, ...], BeforeValidator(_numbers)] | None = None
    std: Annotated[tuple[Positive, ...], BeforeValidator(_numbers)] | None = None
    preprocess: Any = None  # file.py:function, or the callable
    classes: Text | None = None
    tokenizer: Text | None = None
    max_tokens: Count | None = None
    sample_rate: Annotated[int, Field(ge=1000, le=384_000)] | None = None
    labels: Text | None = None
    split: str | None = None
    calib_split: str | None = None
    input_key: Names = ()
    label_key: str | None = None
    holdout: Count | None = None
    limit: Count | None = None
    calib_limit: Count | None = None
    skip_unreadable: bool = False
    batch_size: Count | None = None
    workers: Annotated[int, Field(ge=0, le=256)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


@dataclass(frozen=True)
class Filter:
    """Which tensors or layers a command touches. All the conditions that are set must hold."""

    name: Names = ()
    regex: str | None = None
    exclude: Names = ()
    module_type: Names = ()
    bias: bool | None = None
    bn: bool | None = None
    ndim: Annotated[tuple[int, ...], BeforeValidator(_numbers)] = ()
    min_numel: int | None = None
    max_numel: int | None = None
    dtype: Names = ()
    trainable: bool | None = None
    preset: Annotated[tuple[Literal["decay", "no-decay", "no-aux"], ...], BeforeValidator(_listed)] = ()

    def __bool__(self) -> bool:
        return self != Filter()


@dataclass(frozen=True)
class ScoreOptions:
    task: Task | None = None
    decode: Any = None  # a decoder's name, file.py:function, or the callable
    output_key: str | None = None
    output_kind: Literal["logits", "probabilities"] | None = None
    top_k: Annotated[tuple[Count, ...], BeforeValidator(_numbers)] = ()
    label_smoothing: Fraction = 0.0
    class_weights: Annotated[tuple[Annotated[Finite, Field(ge=0)], ...], BeforeValidator(_numbers)] = ()
    ignore_index: int | None = None
    threshold: Fraction | None = None
    metric: Any = None  # file.py:function, or the callable
    per_class: bool = False


@dataclass(frozen=True)
class RecalibrateOptions:
    exact: bool = False
    momentum: Annotated[float, Field(gt=0, le=1)] | None = None
    blend: Fraction = 0.0
    batches: Count | None = None
    augment: bool = False


@dataclass(frozen=True)
class ExportOptions:
    opset: Annotated[int, Field(ge=13)] | None = None
    min_runtime: str | None = None
    static_batch: bool = False
    dynamic_axis: Names = ()
    output_name: Names = ()
    exporter: Literal["torch.export", "torchscript"] = "torch.export"


@dataclass(frozen=True)
class CompareOptions:
    backends: Names = ()
    device: str | None = None
    tolerance: Annotated[Finite, Field(ge=0)] | None = None
    min_fidelity: Finite | None = None
    min_agreement: Percent | None = None
    min_part_fidelity: Finite | None = None
    tf32: bool = False


@dataclass(frozen=True)
class BenchOptions:
    backends: Names = ()
    device: str = "cpu"
    batch_size: Annotated[tuple[Count, ...], BeforeValidator(_numbers)] = ()
    threads: Annotated[tuple[Annotated[int, Field(gt=0, le=1024)], ...], BeforeValidator(_numbers)] = ()
    seconds: Annotated[Positive, Field(le=3600)] = 2.0
    operators: bool = False
    tf32: bool = False


@dataclass(frozen=True)
class QuantizeOptions:
    bits: Annotated[int, Field(ge=2, le=8)] | None = None  # 8, or with a budget as few as it allows
    format: Literal["pth", "onnx"] | None = None
    granularity: Literal["tensor", "channel", "group"] | None = None
    group_size: Count | None = None
    asymmetric: bool = False
    effort: Literal["fast", "default", "best"] = "default"
    target: Literal["portable", "x86-vnni", "arm", "openvino", "tensorrt", "fp16"] = "portable"
    activation_bits: Literal[8, 16] = 8
    weights_only: bool = False
    dynamic: bool | None = None  # None: for each Linear layer, whichever measures better
    attention: bool = False
    override: Names = ()
    uint8_input: bool = False
    tune: bool = False
    max_drop: Annotated[Finite, Field(ge=0)] | None = None
    min_fidelity: Finite | None = None
    min_agreement: Percent | None = None
    min_part_fidelity: Finite | None = None
    max_metric_loss: Percent | None = None
    max_size: Positive | None = None
    plan: Text | None = None
    save_plan: Text | None = None

    @property
    def deployment(self) -> Target:
        return TARGETS[self.target]

    @property
    def weight_bits(self) -> int:
        return self.deployment.float_bits or self.bits or 8

    @property
    def has_budget(self) -> bool:
        return any(getattr(self, name) is not None for name in BUDGETS)

    @property
    def searches(self) -> bool:
        """Whether the plan comes from a search, and is therefore worth saving."""
        return (self.has_budget or self.tune) and not self.plan


BUDGETS = ("max_drop", "min_fidelity", "min_agreement", "min_part_fidelity", "max_size")
PLAN_SETTINGS = ("bits", "target", "effort", "activation_bits", "attention")
INTEGER_ONLY = ("bits", "weights_only", "dynamic", "attention", "override", "plan", "save_plan", "tune")
ONNX_ONLY = ("uint8_input", "activation_bits", "dynamic", "attention", "override", "min_fidelity", "max_size", "plan",
             "save_plan", "tune")  # fmt: skip
CLASHES = (("dynamic", "weights_only"), ("attention", "weights_only"), ("plan", "override"), ("plan", "weights_only"),
           ("plan", "dynamic"), ("plan", "tune"), ("tune", "weights_only"))  # fmt: skip


Group = TypeVar("Group")


def option_names(group: Any) -> list[str]:
    return [field.name for field in fields(group)]


def check_names(options: Mapping[str, Any], *groups: Any, place: str = "") -> None:
    known = [name for group in groups for name in option_names(group)]
    for name in options:
        if name not in known:
            raise InputError(f"Unknown option '{name}'{place}.{nearest(name, known)}")


@functools.cache
def _reader(group: Any) -> TypeAdapter[Any]:
    return TypeAdapter(group)


def pick(group: type[Group], options: Mapping[str, Any], place: str = "") -> Group:
    """Validate the options that belong to one group. None stands for the default."""
    given = {name: options[name] for name in option_names(group) if options.get(name) is not None}
    try:
        return _reader(group).validate_python(given)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        cause = first["msg"].removeprefix("Value error, ")
        if len(first["loc"]) > 2 and isinstance(first["loc"][1], int):  # a key of one table in a list
            cause = f"'{first['loc'][-1]}' of number {first['loc'][1] + 1}: {cause}"
        raise InputError(f"Bad value {given.get(name)!r} for '{name}'{place}: {cause}.") from error
