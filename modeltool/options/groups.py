"""The options of the commands, in groups. A command takes whole groups, and the reference lists each group once."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from annotated_types import Interval

from modeltool.core.targets import NPUS, TARGETS, USUAL_TARGET, Target
from modeltool.options.declare import (
    Amount,
    Code,
    Count,
    Counts,
    Finite,
    Fraction,
    Names,
    PathText,
    Percent,
    Positive,
    ReadBy,
    Size,
    arguments,
    dotted,
    listed,
    numbers,
    option,
    pairs,
    repeatable,
    shapes,
)

Task = Literal["classification", "binary", "multilabel", "segmentation", "detection", "regression", "restoration",
               "embedding", "tokens", "ctc", "similarity", "retrieval"]  # fmt: skip
Preset = Literal["decay", "no-decay", "no-aux"]
if TYPE_CHECKING:
    TargetName = str
    NpuName = str
else:
    TargetName = Literal[tuple(TARGETS)]
    NpuName = Literal[NPUS]


@dataclass(frozen=True)
class ModelOptions:
    """Model"""

    arch: Code | None = option("timm:NAME, torchvision:NAME or path/file.py:Factory. Default: detected.", "NAME")
    arch_args: Annotated[dict[str, Any], ReadBy(arguments)] = repeatable(
        "An argument of the architecture.", "KEY=VALUE", dict, flag="--arch-arg"
    )
    input_shape: Annotated[tuple[str, ...], ReadBy(shapes)] = repeatable(
        "As 1x3x224x224, or NAME=1x128:int64.", "SHAPE"
    )
    key: str | None = option("Where the weights are in a training checkpoint.", "KEY")
    rename: Annotated[dict[str, str], ReadBy(pairs)] = repeatable(
        "Replace whole components of the keys.", "OLD=NEW", dict
    )
    drop: Names = repeatable("Leave out these keys.", "GLOB")
    outputs: Names = repeatable("Keep only this output of the model.", "NAME")
    trust_pickle: bool = option("Let the file run its own code, as a pickled module must.", default=False)
    example_inputs: Any = option("A tensor, or a tuple or dict of tensors, on which the model runs.", flag=False)


@dataclass(frozen=True)
class Preprocessing:
    """Preprocessing"""

    resize: Size | None = option("The shorter side, or HEIGHTxWIDTH.", "SIZE")
    crop: Size | None = option("Centre crop: a side, or HEIGHTxWIDTH.", "SIZE")
    letterbox: bool | None = option("Keep the aspect ratio, and pad with grey.")
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "linear"] | None = option(
        "How to resize, as Pillow does. linear is OpenCV's, which does not smooth a picture that it shrinks."
    )
    color: Literal["rgb", "bgr", "grey"] | None = option("The channel order.")
    pixel_max: Positive | None = option("Scale pixels to 0..N before --mean and --std. Default: 1.", "N")
    mean: Annotated[tuple[Finite, ...], ReadBy(numbers)] | None = option("Taken from each channel.", "A,B,C")
    std: Annotated[tuple[Positive, ...], ReadBy(numbers)] | None = option("Divides each channel.", "A,B,C")
    preprocess: Code | None = option("Your own function, in place of the steps above.", "FILE.py:NAME")
    tokenizer: PathText | None = option("For text or sound: hf:NAME or a folder. Default: the model's own.", "SOURCE")
    max_tokens: Count | None = option("Cut longer texts, or generated ones. Default: the model's limit, or 256.", "N")
    sample_rate: Annotated[int, Interval(ge=1000, le=384_000)] | None = option("The rate that the model takes.", "HZ")
    classes: PathText | None = option("Class names, in the order of the model's outputs.", "FILE")


@dataclass(frozen=True)
class Sampling:
    """Data"""

    encoding: str | None = option("Of text files that have no byte order mark. Default: UTF-8.", "NAME")
    labels: PathText | None = option("The labels of --data, where they are in a file of their own.", "FILE")
    split: str | None = option("The split of --data.", "NAME")
    input_key: Names = repeatable("The array, column or batch key of an input.", "NAME")
    label_key: Names = repeatable("The array, column or batch key of an output's labels, or none.", "NAME")
    holdout: Count | None = option("Set N samples of --data aside to calibrate on, never to score.", "N")
    limit: Count | None = option("Use N samples: seeded, with the classes in proportion.", "N")
    skip_unreadable: bool = option("Count undecodable images and go on.", default=False)
    batch_size: Count | None = option("Samples in a batch. Default: 32.", "N")
    workers: Annotated[int, Interval(ge=0, le=256)] | None = option("Decoding threads. Default: up to 8.", "N")
    seed: Annotated[int, Interval(ge=0, lt=2**32)] = option("Of every random choice.", "N", 0)


@dataclass(frozen=True)
class Calibration:
    """Calibration"""

    calib_split: str | None = option("The split of --calib, or else of --data, to calibrate on.", "NAME")
    calib_limit: Count | None = option("--limit for the calibration data alone.", "N")


@dataclass(frozen=True)
class DataOptions(Calibration, Sampling, Preprocessing):
    """Which samples to read, and how to prepare them."""


@dataclass(frozen=True)
class Filter:
    """Filter

    Which tensors or layers a command touches. All the conditions that are set must hold.
    """

    name: Names = repeatable("Only these tensors, or those below these modules.", "GLOB")
    regex: str | None = option("Only names that contain a match.", "REGEX")
    exclude: Names = repeatable("Not these.", "GLOB")
    module_type: Names = repeatable("Only in modules of this class, such as Conv2d or 'Conv*'.", "TYPE")
    bias: bool | None = option("Only biases, or none.")
    bn: bool | None = option("Only tensors of BN layers, or none.")
    ndim: Annotated[tuple[int, ...], ReadBy(numbers)] = repeatable("Only with N dimensions.", "N")
    min_numel: int | None = option("Only with at least N elements.", "N")
    max_numel: int | None = option("Only with at most N elements.", "N")
    dtype: Names = repeatable("Only of this type, such as float16.", "DTYPE")
    trainable: bool | None = option("By requires_grad. Needs the architecture.", flag="--trainable/--frozen")
    preset: Annotated[tuple[Preset, ...], ReadBy(listed)] = repeatable("decay, no-decay or no-aux.", "NAME")

    def __bool__(self) -> bool:
        return self != Filter()


@dataclass(frozen=True)
class OutputOptions:
    """Output"""

    task: Task | None = option("What the model does. Default: from the labels, the architecture and the outputs.")
    decode: Code | None = option("How outputs become decisions: a layout such as yolov8, or FILE.py:FUNCTION.", "NAME")
    output_key: Names = repeatable("Which of several outputs to score: one for each --label-key.", "NAME")
    output_kind: Literal["logits", "probabilities"] | None = option("What the scores are. Default: from the values.")
    threshold: Fraction | None = option("The probability from which a label or box counts. Default: by kind.", "P")

    @property
    def main_output(self) -> str | None:
        return self.output_key[0] if self.output_key else None


@dataclass(frozen=True)
class MetricOptions:
    """Scoring"""

    top_k: Counts = repeatable("Another k beside 1 and 5.", "K")
    label_smoothing: Fraction = option("For the loss.", "X", 0.0)
    class_weights: Annotated[tuple[Amount, ...], ReadBy(numbers)] = option("For the loss.", "A,B,...", ())
    ignore_index: int | None = option("A label to leave out. Default for masks: 255.", "N")
    metric: Code | None = option("Your own function of (outputs, targets).", "FILE.py:NAME")
    metric_goal: Literal["max", "min"] | None = option("Which way --metric is better, where the data does not show it.")
    per_class: bool = option("Add per-class figures and the confusion matrix.", default=False)


@dataclass(frozen=True)
class ScoreOptions(MetricOptions, OutputOptions):
    """How to read the outputs, and how to score them."""


@dataclass(frozen=True)
class RecalibrateOptions:
    exact: bool = option("Go on until each layer has the statistics of its input in eval mode.", default=False)
    momentum: Annotated[float, Interval(gt=0, le=1)] | None = option(
        "Update the old statistics, as training does.", "X"
    )
    blend: Fraction = option("Keep this share of the old statistics.", "X", 0.0)
    batches: Count | None = option("Use only N batches.", "N")
    augment: bool = option("Crop and flip at random, as in training.", default=False)


@dataclass(frozen=True)
class ExportOptions:
    """Export"""

    opset: Annotated[int, Interval(ge=13)] | None = option("The ONNX opset. Default: 18.", "N")
    min_runtime: str | None = option("The oldest ONNX Runtime that must load the file, as 1.16.", "VERSION")
    exporter: Literal["torch.export", "torchscript"] = option("The exporter to try first.", default="torch.export")
    static_batch: bool = option("Fix the batch size to that of the input shape.", default=False)
    freeze_branches: bool = option("Export the one path that the samples take, where code tests values.", default=False)
    dynamic_axis: Names = repeatable("Leave another axis of an input free.", "[NAME:]AXIS")
    output_name: Names = repeatable("Name the outputs, in order.", "NAME")
    end_to_end: bool = option("The graph takes a picture of any size, and returns the answer.", default=False)


@dataclass(frozen=True)
class BackendOptions:
    backends: Names = option("Where to run, as torch:cpu,onnxruntime:cuda. A wrong name lists them all.", "A,B", ())
    tf32: bool = option("Let a GPU round float32 to TF32.", default=False)


@dataclass(frozen=True)
class CompareOptions(BackendOptions):
    device: str | None = option("Only the CPU and this device, which must be present. Default: all present.", "DEVICE")
    max_drop: Amount | None = option("The most accuracy that a quantized model may lose. Default: 1.", "POINTS")
    tolerance: Amount | None = option("The largest error allowed, as a share of the largest output.", "X")
    min_fidelity: Finite | None = option("The lowest fidelity allowed.", "DB")
    min_agreement: Percent | None = option("The decisions that must survive. Default: a floor.", "PERCENT")
    min_part_fidelity: Finite | None = option("The lowest fidelity of any part of an output. Default: a floor.", "DB")
    max_kl: Positive | None = option("The largest KL divergence of a generative model. Default: a floor.", "NATS")


@dataclass(frozen=True)
class BenchOptions(BackendOptions):
    tf32: bool = option("Let a GPU round float32 to TF32, as applications do. Default: on.", default=True)
    device: str = option("cpu, cuda or cuda:N.", "DEVICE", "cpu")
    batch_size: Counts = option("The batch sizes to time. Default: 1.", "N,N", ())
    threads: Annotated[tuple[Annotated[int, Interval(gt=0, le=1024)], ...], ReadBy(numbers)] = option(
        "The thread counts to time. Default: one a core.", "N,N", ()
    )
    seconds: Annotated[float, Interval(gt=0, le=3600)] = option(
        "Of timing, for each batch size and thread count.", "X", 2.0
    )
    operators: bool = option("Show the time of each kind of operator, for ONNX Runtime.", default=False)


@dataclass(frozen=True)
class FloorOptions:
    floors: bool = option("With --no-floors, a model gets its name however much it loses.", default=True)


@dataclass(frozen=True)
class ModelGates:
    """The gates of a config that any command can hold its model to."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    min_top1: Percent | None = None
    min_metrics: Annotated[dict[str, Finite], ReadBy(dotted)] = field(default_factory=dict)
    max_metrics: Annotated[dict[str, Finite], ReadBy(dotted)] = field(default_factory=dict)
    max_drop: Finite | None = None
    min_fidelity: Finite | None = None
    min_agreement: Percent | None = None
    min_part_fidelity: Finite | None = None
    max_metric_loss: Percent | None = None
    max_kl: Positive | None = None
    max_size_mb: Positive | None = None
    min_speedup: Positive | None = None
    min_integer_share: Percent | None = None
    max_cpu_operators: Annotated[int, Interval(ge=0)] | None = None
    max_arena_kb: Positive | None = None
    max_flash_kb: Positive | None = None
    max_npu_ms: Positive | None = None
    max_parity_error: Positive | None = None


@dataclass(frozen=True)
class GateOptions:
    gates: ModelGates = option("Further limits, with the keys of a config's [gates].", default=ModelGates(), flag=False)


@dataclass(frozen=True)
class RunOptions:
    output: PathText | None = option("Default: modeltool-out, beside the config.", "FOLDER", flag="-o --output")
    device: str = option("cpu, cuda or cuda:N.", "DEVICE", "cpu")
    thumbnails: bool = option("Show samples of your data in report.html.", default=False)


@dataclass(frozen=True)
class PrecisionOptions:
    """Precision"""

    bits: Annotated[int, Interval(ge=2, le=8)] | None = option(
        "Of the weights. Default: 8, or as a budget allows.", "N"
    )
    effort: Literal["fast", "default", "best"] = option("Time against fidelity.", default="default")
    target: TargetName = option("Where it will run.", default=USUAL_TARGET)
    npu: NpuName = option("litert-int8: the Ethos-U that the report is for, or none.", "NAME", "ethos-u55-128")
    activation_bits: Literal[8, 16] = option("Of the activations. NPUs take 16, and no CPU kernel does.", "8|16", 8)
    weights_only: bool = option("Store integer weights, and compute in float.", default=False)
    dynamic: bool | None = option(
        "Scale the inputs of Linear layers at run time, or never. Default: where it measures better.",
        flag="--dynamic/--static",
    )
    attention: bool = option("Also run products of two activations on integers.", default=False)
    override: Names = repeatable("As 'layer4.*=int4' or 'module-type:Linear=float'.", "FILTER=PRECISION")


@dataclass(frozen=True)
class BudgetOptions:
    """Budget"""

    max_drop: Amount | None = option("The most accuracy to lose, with or without labels. Default: 1.", "POINTS")
    min_fidelity: Finite | None = option("A budget: the lowest fidelity. Needs no labels.", "DB")
    min_agreement: Percent | None = option("A budget: the decisions that must survive. Needs no labels.", "PERCENT")
    min_part_fidelity: Finite | None = option("A budget: the lowest fidelity of any part of an output.", "DB")
    max_metric_loss: Percent | None = option("The floor on labelled metrics. Default: 30.", "PERCENT")
    max_kl: Positive | None = option("A budget for a generative model: the largest KL divergence.", "NATS")
    max_size: Positive | None = option("A budget: the largest file.", "MB")
    tune: bool = option("Time the alternatives on this machine, and keep the fastest.", default=False)
    plan: PathText | None = option("Give each layer the precision that this saved plan names.", "FILE")
    save_plan: PathText | None = option("Where to save the plan. Default: beside the output, after a search.", "FILE")
    uint8_input: bool = option("Take uint8 NHWC images, and normalise inside the model.", default=False)


@dataclass(frozen=True)
class FormatOptions:
    format: Literal["pth", "onnx", "hub", "genai"] | None = option(
        "What to write; hub and genai are folders. Default: pth, or with --calib onnx or genai."
    )
    granularity: Literal["tensor", "channel", "group"] | None = option("pth: what shares a scale. Default: channel.")
    group_size: Count | None = option("pth: weights in a group. Default: 64.", "N")
    asymmetric: bool = option("pth: add zero points.", default=False)


@dataclass(frozen=True)
class QuantizeOptions(FormatOptions, BudgetOptions, PrecisionOptions):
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


BUDGETS = ("max_drop", "min_fidelity", "min_agreement", "min_part_fidelity", "max_size", "max_kl")
PLAN_SETTINGS = ("bits", "target", "effort", "activation_bits", "attention")
INTEGER_ONLY = ("bits", "weights_only", "dynamic", "attention", "override", "plan", "save_plan", "tune")
GRAPH_ONLY = ("uint8_input", "activation_bits", "dynamic", "attention", "override", "min_fidelity", "max_size",
              "plan", "save_plan", "tune")  # fmt: skip
CLASHES = (("dynamic", "weights_only"), ("attention", "weights_only"), ("plan", "override"), ("plan", "weights_only"),
           ("plan", "dynamic"), ("plan", "tune"), ("tune", "weights_only"))  # fmt: skip
