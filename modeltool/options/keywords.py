"""The types of the public functions' arguments, for editors and type checkers.

Each TypedDict mirrors a class of `options`, which checks the values at run time. None stands for the default.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypedDict

from modeltool.core.files import PathLike
from modeltool.options.groups import Task
from modeltool.options.regime import Augmentation, Loss, Optimizer

if TYPE_CHECKING:
    from torch.nn import Module
else:  # commands on ONNX files import no torch
    Module = Any


class _Indexed(Protocol):
    def __getitem__(self, index: Any, /) -> Any: ...


ModelSource: TypeAlias = PathLike | Module
"""A checkpoint, an ONNX file, a folder, 'hf:owner/name', or a live module."""
DataSource: TypeAlias = PathLike | Iterable[Any] | _Indexed
"""A path, 'file.py:factory', arrays, an (inputs, labels) pair, a Dataset or a DataLoader."""
Code: TypeAlias = str | Callable[..., Any]
Names: TypeAlias = str | Sequence[str]
Integers: TypeAlias = int | str | Sequence[int]
Numbers: TypeAlias = float | str | Iterable[float]
Preset: TypeAlias = Literal["decay", "no-decay", "no-aux"]


class LoadKeywords(TypedDict, total=False):
    """How to read a model, apart from its architecture."""

    arch_args: Mapping[str, Any] | None
    """The arguments of the architecture."""
    input_shape: str | Sequence[int] | Sequence[str | Sequence[int]] | None
    """As (1, 3, 224, 224) or 'NAME=1x128:int64'; a list of these for several inputs."""
    key: str | None
    """Where the weights are in a training checkpoint."""
    rename: Names | Mapping[str, str] | None
    """Replace whole components of the keys, as {old: new}."""
    drop: Names | None
    """Leave out these keys."""
    trust_pickle: bool | None
    """Let the file run its own code, as a pickled module must."""
    example_inputs: object
    """A tensor, or a tuple or dict of tensors, on which the model runs."""
    outputs: Names | None
    """Keep only these outputs."""


class ModelKeywords(LoadKeywords, total=False):
    """How to open a model."""

    arch: Code | None
    """timm:NAME, torchvision:NAME, path/file.py:Factory, or a callable that returns the module. Default: detected."""


class DataKeywords(TypedDict, total=False):
    """Which samples to read, and how to prepare them."""

    resize: Integers | None
    """The shorter side, or (height, width)."""
    crop: Integers | None
    """Centre crop: a side, or (height, width)."""
    letterbox: bool | None
    """Keep the aspect ratio, and pad with grey."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box"] | None
    """How to resize."""
    color: Literal["rgb", "bgr", "grey"] | None
    """The channel order."""
    pixel_max: float | None
    """Scale pixels to 0..this before `mean` and `std`. Default: 1."""
    mean: Numbers | None
    """Subtracted from each channel."""
    std: Numbers | None
    """Divides each channel."""
    preprocess: Code | None
    """Your own function, or file.py:name, in place of the built-in preprocessing."""
    classes: PathLike | None
    """Class names, in the order of the model's outputs."""
    tokenizer: PathLike | None
    """For text or sound: hf:owner/name or a folder. Default: the model's own."""
    max_tokens: int | None
    """Cut longer texts. Default: the tokenizer's limit, up to 512."""
    sample_rate: int | None
    """For sound: the rate that the model takes, in Hz."""
    labels: PathLike | None
    """The labels of `data`, where they are in a file of their own."""
    split: str | None
    """The split of `data`."""
    calib_split: str | None
    """The split of `calib`, or else of `data`, to calibrate on."""
    input_key: Names | None
    """The array, column or batch key of an input."""
    label_key: str | None
    """The array, column or batch key of the labels."""
    holdout: int | None
    """Set this many samples of `data` aside to calibrate on, never to score."""
    limit: int | None
    """Use this many samples: seeded and class-balanced."""
    calib_limit: int | None
    """`limit` for the calibration data alone."""
    skip_unreadable: bool | None
    """Count undecodable images and go on."""
    batch_size: int | None
    """Samples in a batch. Default: 32."""
    workers: int | None
    """Decoding threads. Default: one a core, up to 8."""
    seed: int | None
    """Of every random choice. Default: 0."""


class FilterKeywords(TypedDict, total=False):
    """Which tensors or layers to touch. All that are set must hold."""

    name: Names | None
    """Only these tensors, or those below these modules."""
    regex: str | None
    """Only names that contain a match."""
    exclude: Names | None
    """Not these."""
    module_type: Names | None
    """Only in modules of this class, such as Conv2d or 'Conv*'."""
    bias: bool | None
    """True: only biases. False: none."""
    bn: bool | None
    """True: only tensors of BN layers. False: none."""
    ndim: Integers | None
    """Only with this many dimensions."""
    min_numel: int | None
    """Only with at least this many elements."""
    max_numel: int | None
    """Only with at most this many elements."""
    dtype: Names | None
    """Only of this type, such as float16."""
    trainable: bool | None
    """By requires_grad. Needs the architecture."""
    preset: Preset | Sequence[Preset] | None
    """decay, no-decay or no-aux."""


class ScoreKeywords(TypedDict, total=False):
    """How to score the outputs."""

    task: Task | None
    """What the model does. Default: from the labels, the architecture and the outputs."""
    decode: Code | None
    """How outputs become decisions: a layout such as 'yolov8', a function, or file.py:name. Default: detected."""
    output_key: str | None
    """Which of several outputs to score."""
    output_kind: Literal["logits", "probabilities"] | None
    """What the scores are. Default: from the values."""
    top_k: Integers | None
    """Another k beside 1 and 5."""
    label_smoothing: float | None
    """For the loss."""
    class_weights: Numbers | None
    """For the loss."""
    ignore_index: int | None
    """A label to leave out. Default for masks: 255."""
    threshold: float | None
    """The probability from which a label or a box counts. Default: 0.5, or what the kind of detector uses."""
    metric: Code | None
    """Your own function of (outputs, targets)."""
    per_class: bool | None
    """Add per-class figures and the confusion matrix."""


class ExportKeywords(TypedDict, total=False):
    """The form of the ONNX graph."""

    opset: int | None
    """The ONNX opset. Default: 18."""
    min_runtime: str | None
    """The oldest ONNX Runtime that must load the file, as 1.16."""
    exporter: Literal["torch.export", "torchscript"] | None
    """The exporter to try first. Default: torch.export; torchscript is several times quicker."""
    static_batch: bool | None
    """Fix the batch size to that of the input shape."""
    dynamic_axis: Names | None
    """Leave another axis of an input free, as 'AXIS' or 'NAME:AXIS'."""
    output_name: Names | None
    """Name the outputs, in order."""


class ModelAndDataKeywords(ModelKeywords, DataKeywords):
    """The keywords of `init`."""


class ParamsKeywords(ModelKeywords, FilterKeywords):
    """The keywords of `params`."""


class AbsorbKeywords(ModelAndDataKeywords, FilterKeywords):
    """The keywords of `absorb_bn`."""


class EvaluateKeywords(ModelAndDataKeywords, ScoreKeywords):
    """The keywords of `evaluate`."""


class ModelExportKeywords(ModelAndDataKeywords, ExportKeywords):
    """The keywords of `export`."""


class RecalibrateKeywords(EvaluateKeywords, FilterKeywords, total=False):
    """The keywords of `recalibrate_bn`."""

    exact: bool | None
    """Go on until each layer has the statistics of its input in eval mode."""
    momentum: float | None
    """Update the old statistics batch by batch, as training does."""
    blend: float | None
    """Keep this share of the old statistics."""
    batches: int | None
    """Use only this many batches."""
    augment: bool | None
    """Crop and flip at random, as in training."""


class QuantizeKeywords(EvaluateKeywords, FilterKeywords, ExportKeywords, total=False):
    """The keywords of `quantize` and `analyze`."""

    bits: int | None
    """Of the weights: 2 to 8, or 16 for the fp16 target. Default: 8, or as few as a budget allows."""
    granularity: Literal["tensor", "channel", "group"] | None
    """Checkpoint: what shares a scale. Default: channel."""
    group_size: int | None
    """Checkpoint: weights in a group. Default: 64."""
    asymmetric: bool | None
    """Checkpoint: add zero points."""
    effort: Literal["fast", "default", "best"] | None
    """Time against fidelity."""
    target: Literal["portable", "x86-vnni", "arm", "openvino", "tensorrt", "fp16"] | None
    """Where it will run. Default: portable."""
    activation_bits: Literal[8, 16] | None
    """Of the activations. Default: 8. No CPU kernel takes 16."""
    weights_only: bool | None
    """Store integer weights, and compute in float."""
    dynamic: bool | None
    """Whether Linear layers scale their input at run time. Default: where that measures better."""
    attention: bool | None
    """Also run products of two activations on integers."""
    override: Names | None
    """As 'layer4.*=int4' or 'module-type:Linear=float'."""
    uint8_input: bool | None
    """Take uint8 NHWC images, and normalise inside the model."""
    tune: bool | None
    """Choose between forms of the model by timing them on this machine. The plan records the choice."""
    max_drop: float | None
    """A budget: the most points of accuracy to lose on `data`."""
    min_fidelity: float | None
    """A budget: the lowest fidelity, in dB. Needs no labels."""
    min_agreement: float | None
    """A budget: the percentage of the model's decisions that must survive. Needs no labels."""
    min_part_fidelity: float | None
    """A budget: the lowest fidelity of any part of an output, in dB. Needs no labels."""
    max_metric_loss: float | None
    """The floor on labelled metrics: the percentage of any one that may be lost. Default: 30."""
    max_size: float | None
    """A budget: the largest file, in MB."""
    plan: PathLike | None
    """Give each layer the precision that this saved plan names."""
    save_plan: PathLike | None
    """Where to save the plan. Default: beside the output, after a search."""


class FinetuneKeywords(QuantizeKeywords, total=False):
    """The keywords of `finetune`."""

    minutes: float | None
    """The most time to take. Default: 20, unless epochs, steps or phases are given."""
    epochs: float | None
    """How many times to go through the calibration data."""
    steps: int | None
    """How many optimizer steps to take. Default: 2,500."""
    optimizer: Optimizer | None
    """Default: adam."""
    lr: float | None
    """The peak learning rate. Default: what suits the optimizer and the kind of model."""
    phases: Sequence[Mapping[str, Any]] | None
    """A regime, in place of the four above: the tables of [[finetune.phases]]."""
    losses: Names | Mapping[Loss, float] | None
    """Of distill, cross_entropy and bce, each with its weight. Default: distill."""
    regularizers: Sequence[Mapping[str, Any]] | None
    """Each with a kind, a strength and any filters."""
    augmentation: Augmentation | Sequence[Augmentation] | None
    """Default: all four when only distilling, and otherwise crop."""
    bn_mode: Literal["frozen", "recalibrate"] | None
    """Whether a checkpoint's BN statistics are estimated anew at the end. Default: frozen."""
    mixed_precision: bool | None
    """Compute in bfloat16, with float32 weights."""
    accumulate: int | None
    """Batches for each optimizer step. Default: 1."""
    sparsity: float | None
    """The share of each layer's weights to set to zero."""
    sparsity_pattern: Literal["unstructured", "2:4"] | None
    """2:4 keeps two of every four neighbouring input channels."""


class CompareKeywords(ModelExportKeywords, ScoreKeywords, total=False):
    """The keywords of `compare`."""

    backends: Names | None
    """Of torch:cpu, torch:cuda, onnxruntime:cpu, onnxruntime:cuda, openvino:cpu, onnxruntime:tensorrt."""
    device: str | None
    """Only the CPU and this device, which must be present. Default: every one present."""
    tolerance: float | None
    """The largest error allowed, as a share of the largest output."""
    min_fidelity: float | None
    """The lowest fidelity allowed."""
    min_agreement: float | None
    """The percentage of the reference's decisions that must survive. Default: a floor for wrecks."""
    min_part_fidelity: float | None
    """The lowest fidelity of any part of an output, in dB. Default: a floor for wrecks."""
    tf32: bool | None
    """Let a GPU round float32 to TF32."""


class BenchKeywords(ModelKeywords, total=False):
    """The keywords of `bench`."""

    backends: Names | None
    """Of torch:cpu, torch:cuda, onnxruntime:cpu, onnxruntime:cuda, openvino:cpu, onnxruntime:tensorrt."""
    device: str | None
    """cpu, cuda or cuda:N. Default: cpu."""
    batch_size: Integers | None
    """The batch sizes to time. Default: 1."""
    threads: Integers | None
    """The thread counts to time. Default: one a core."""
    seconds: float | None
    """Of timing, for each batch size and thread count. Default: 2."""
    operators: bool | None
    """Add the time of each kind of operator, for ONNX Runtime."""
    tf32: bool | None
    """Let a GPU round float32 to TF32."""
