# Written by scripts/generate.py.
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from modeltool.core.files import PathLike

class _ArchOption(TypedDict, total=False):
    arch: str | Callable[..., Any] | None
    """timm:NAME, torchvision:NAME or path/file.py:Factory. Default: detected."""

class _Model(TypedDict, total=False):
    arch_args: Sequence[str] | Mapping[str, Any] | None
    """An argument of the architecture."""
    input_shape: str | Sequence[int] | Sequence[str | Sequence[int]] | None
    """As 1x3x224x224, or NAME=1x128:int64."""
    key: str | None
    """Where the weights are in a training checkpoint."""
    rename: str | Sequence[str] | Mapping[str, str] | None
    """Replace whole components of the keys."""
    drop: str | Sequence[str] | None
    """Leave out these keys."""
    outputs: str | Sequence[str] | None
    """Keep only this output of the model."""
    trust_pickle: bool | None
    """Let the file run its own code, as a pickled module must."""
    example_inputs: Any | None
    """A tensor, or a tuple or dict of tensors, on which the model runs."""

class _Data(TypedDict, total=False):
    resize: int | str | Iterable[int] | None
    """The shorter side, or HEIGHTxWIDTH."""
    crop: int | str | Iterable[int] | None
    """Centre crop: a side, or HEIGHTxWIDTH."""
    letterbox: bool | None
    """Keep the aspect ratio, and pad with grey."""
    interpolation: Literal['nearest', 'bilinear', 'bicubic', 'lanczos', 'box', 'linear'] | None
    """How to resize, as Pillow does. linear is OpenCV's, which does not smooth a picture that it shrinks."""
    color: Literal['rgb', 'bgr', 'grey'] | None
    """The channel order."""
    pixel_max: float | None
    """Scale pixels to 0..N before --mean and --std. Default: 1."""
    mean: float | str | Iterable[float] | None
    """Taken from each channel."""
    std: float | str | Iterable[float] | None
    """Divides each channel."""
    preprocess: str | Callable[..., Any] | None
    """Your own function, in place of the steps above."""
    tokenizer: PathLike | None
    """For text or sound: hf:NAME or a folder. Default: the model's own."""
    max_tokens: int | None
    """Cut longer texts, or generated ones. Default: the model's limit, or 256."""
    sample_rate: int | None
    """The rate that the model takes."""
    classes: PathLike | None
    """Class names, in the order of the model's outputs."""
    encoding: str | None
    """Of text files that have no byte order mark. Default: UTF-8."""
    labels: PathLike | None
    """The labels of --data, where they are in a file of their own."""
    split: str | None
    """The split of --data."""
    input_key: str | Sequence[str] | None
    """The array, column or batch key of an input."""
    label_key: str | Sequence[str] | None
    """The array, column or batch key of an output's labels, or none."""
    holdout: int | None
    """Set N samples of --data aside to calibrate on, never to score."""
    limit: int | None
    """Use N samples: seeded, with the classes in proportion."""
    skip_unreadable: bool | None
    """Count undecodable images and go on."""
    batch_size: int | None
    """Samples in a batch. Default: 32."""
    workers: int | None
    """Decoding threads. Default: up to 8."""
    seed: int | None
    """Of every random choice."""
    calib_split: str | None
    """The split of --calib, or else of --data, to calibrate on."""
    calib_limit: int | None
    """--limit for the calibration data alone."""

class _Filter(TypedDict, total=False):
    name: str | Sequence[str] | None
    """Only these tensors, or those below these modules."""
    regex: str | None
    """Only names that contain a match."""
    exclude: str | Sequence[str] | None
    """Not these."""
    module_type: str | Sequence[str] | None
    """Only in modules of this class, such as Conv2d or 'Conv*'."""
    bias: bool | None
    """Only biases, or none."""
    bn: bool | None
    """Only tensors of BN layers, or none."""
    ndim: int | str | Iterable[int] | None
    """Only with N dimensions."""
    min_numel: int | None
    """Only with at least N elements."""
    max_numel: int | None
    """Only with at most N elements."""
    dtype: str | Sequence[str] | None
    """Only of this type, such as float16."""
    trainable: bool | None
    """By requires_grad. Needs the architecture."""
    preset: Literal['decay', 'no-decay', 'no-aux'] | Sequence[Literal['decay', 'no-decay', 'no-aux']] | None
    """decay, no-decay or no-aux."""

class _Score(TypedDict, total=False):
    task: Literal['classification', 'binary', 'multilabel', 'segmentation', 'detection', 'regression', 'restoration', 'embedding', 'tokens', 'ctc', 'similarity', 'retrieval'] | None
    """What the model does. Default: from the labels, the architecture and the outputs."""
    decode: str | Callable[..., Any] | None
    """How outputs become decisions: a layout such as yolov8, or FILE.py:FUNCTION."""
    output_key: str | Sequence[str] | None
    """Which of several outputs to score: one for each --label-key."""
    output_kind: Literal['logits', 'probabilities'] | None
    """What the scores are. Default: from the values."""
    threshold: float | None
    """The probability from which a label or box counts. Default: by kind."""
    top_k: int | str | Iterable[int] | None
    """Another k beside 1 and 5."""
    label_smoothing: float | None
    """For the loss."""
    class_weights: float | str | Iterable[float] | None
    """For the loss."""
    ignore_index: int | None
    """A label to leave out. Default for masks: 255."""
    metric: str | Callable[..., Any] | None
    """Your own function of (outputs, targets)."""
    metric_goal: Literal['max', 'min'] | None
    """Which way --metric is better, where the data does not show it."""
    per_class: bool | None
    """Add per-class figures and the confusion matrix."""

class _Recalibrate(TypedDict, total=False):
    exact: bool | None
    """Go on until each layer has the statistics of its input in eval mode."""
    momentum: float | None
    """Update the old statistics, as training does."""
    blend: float | None
    """Keep this share of the old statistics."""
    batches: int | None
    """Use only N batches."""
    augment: bool | None
    """Crop and flip at random, as in training."""

class _Export(TypedDict, total=False):
    opset: int | None
    """The ONNX opset. Default: 18."""
    min_runtime: str | None
    """The oldest ONNX Runtime that must load the file, as 1.16."""
    exporter: Literal['torch.export', 'torchscript'] | None
    """The exporter to try first."""
    static_batch: bool | None
    """Fix the batch size to that of the input shape."""
    freeze_branches: bool | None
    """Export the one path that the samples take, where code tests values."""
    dynamic_axis: str | Sequence[str] | None
    """Leave another axis of an input free."""
    output_name: str | Sequence[str] | None
    """Name the outputs, in order."""
    end_to_end: bool | None
    """The graph takes a picture of any size, and returns the answer."""

class _Quantize(TypedDict, total=False):
    bits: int | None
    """Of the weights. Default: 8, or as a budget allows."""
    effort: Literal['fast', 'default', 'best'] | None
    """Time against fidelity."""
    target: Literal['portable', 'x86-vnni', 'arm', 'openvino', 'tensorrt', 'litert', 'litert-int8', 'qnn', 'generic', 'fp16'] | None
    """Where it will run."""
    npu: Literal['ethos-u55-32', 'ethos-u55-64', 'ethos-u55-128', 'ethos-u55-256', 'ethos-u65-256', 'ethos-u65-512', 'ethos-u85-128', 'ethos-u85-256', 'ethos-u85-512', 'ethos-u85-1024', 'ethos-u85-2048', 'none'] | None
    """litert-int8: the Ethos-U that the report is for, or none."""
    activation_bits: Literal[8, 16] | None
    """Of the activations. NPUs take 16, and no CPU kernel does."""
    weights_only: bool | None
    """Store integer weights, and compute in float."""
    dynamic: bool | None
    """Scale the inputs of Linear layers at run time, or never. Default: where it measures better."""
    attention: bool | None
    """Also run products of two activations on integers."""
    override: str | Sequence[str] | None
    """As 'layer4.*=int4' or 'module-type:Linear=float'."""
    max_drop: float | None
    """The most accuracy to lose, with or without labels. Default: 1."""
    min_fidelity: float | None
    """A budget: the lowest fidelity. Needs no labels."""
    min_agreement: float | None
    """A budget: the decisions that must survive. Needs no labels."""
    min_part_fidelity: float | None
    """A budget: the lowest fidelity of any part of an output."""
    max_metric_loss: float | None
    """The floor on labelled metrics. Default: 30."""
    max_kl: float | None
    """A budget for a generative model: the largest KL divergence."""
    max_size: float | None
    """A budget: the largest file."""
    tune: bool | None
    """Time the alternatives on this machine, and keep the fastest."""
    plan: PathLike | None
    """Give each layer the precision that this saved plan names."""
    save_plan: PathLike | None
    """Where to save the plan. Default: beside the output, after a search."""
    uint8_input: bool | None
    """Take uint8 NHWC images, and normalise inside the model."""
    granularity: Literal['tensor', 'channel', 'group'] | None
    """pth: what shares a scale. Default: channel."""
    group_size: int | None
    """pth: weights in a group. Default: 64."""
    asymmetric: bool | None
    """pth: add zero points."""

class _FormatOption(TypedDict, total=False):
    format: Literal['pth', 'onnx', 'hub', 'genai'] | None
    """What to write; hub and genai are folders. Default: pth, or with --calib onnx or genai."""

class _Finetune(TypedDict, total=False):
    minutes: float | None
    """The most time to take. Default: 20, unless a length is given."""
    epochs: float | None
    """How many times to go through the calibration data."""
    steps: int | None
    """How many optimizer steps to take. Default: 2500."""
    optimizer: Literal['sgd', 'adam', 'adamw', 'rmsprop', 'lars', 'soap'] | None
    """Default: adam."""
    lr: float | None
    """The peak learning rate. Default: what suits the optimizer and the model."""
    phases: Sequence[Mapping[str, Any]] | None
    """The tables of [[finetune.phases]]."""
    losses: str | Sequence[str] | Mapping[Literal['distill', 'cross_entropy', 'bce', 'mse'], float] | None
    """distill, cross_entropy, bce or mse. Default: by the job."""
    regularizers: Sequence[Mapping[str, Any]] | None
    """The tables of [[finetune.regularizers]]."""
    augmentation: str | Sequence[Literal['rotate', 'zoom', 'crop', 'flip', 'jitter', 'mixup', 'cutmix', 'none']] | None
    """Of rotate, zoom, crop, flip, jitter, mixup and cutmix, or none."""
    bn_mode: Literal['frozen', 'recalibrate'] | None
    """pth: what becomes of the BN statistics."""
    mixed_precision: bool | None
    """Compute in bfloat16, with float32 weights."""
    accumulate: int | None
    """Batches for each optimizer step."""
    sparsity: float | None
    """Set this share of each layer's weights to zero."""
    sparsity_pattern: Literal['unstructured', '2:4'] | None
    """Which weights may be zero."""

class _Prune(TypedDict, total=False):
    speedup: float | None
    """How many times as fast the result is to be. Default: as fast as --max-drop allows."""
    max_drop: float | None
    """The most accuracy to lose, with or without labels. Default: 1."""
    minutes: float | None
    """The most time to take."""
    steps: int | None
    """How many steps to train for, time allowing. Default: by the amount of data."""
    lr: float | None
    """The peak learning rate, as a share of each layer's weights. Default: 0.004 to 0.016."""
    augmentation: str | Sequence[Literal['rotate', 'zoom', 'crop', 'flip', 'jitter', 'mixup', 'cutmix', 'none']] | None
    """Of rotate, zoom, crop, flip, jitter, mixup and cutmix, or none. Default: by the model."""

class _Verdict(TypedDict, total=False):
    floors: bool | None
    """With --no-floors, a model gets its name however much it loses."""

class _Gating(TypedDict, total=False):
    gates: Mapping[str, Any] | None
    """Further limits, with the keys of a config's [gates]."""

class _Compare(TypedDict, total=False):
    backends: str | Sequence[str] | None
    """Where to run, as torch:cpu,onnxruntime:cuda. A wrong name lists them all."""
    tf32: bool | None
    """Let a GPU round float32 to TF32."""
    device: str | None
    """Only the CPU and this device, which must be present. Default: all present."""
    max_drop: float | None
    """The most accuracy that a quantized model may lose. Default: 1."""
    tolerance: float | None
    """The largest error allowed, as a share of the largest output."""
    min_fidelity: float | None
    """The lowest fidelity allowed."""
    min_agreement: float | None
    """The decisions that must survive. Default: a floor."""
    min_part_fidelity: float | None
    """The lowest fidelity of any part of an output. Default: a floor."""
    max_kl: float | None
    """The largest KL divergence of a generative model. Default: a floor."""

class _Run(TypedDict, total=False):
    output: PathLike | None
    """Default: modeltool-out, beside the config."""
    device: str | None
    """cpu, cuda or cuda:N."""
    thumbnails: bool | None
    """Show samples of your data in report.html."""

class _Bench(TypedDict, total=False):
    backends: str | Sequence[str] | None
    """Where to run, as torch:cpu,onnxruntime:cuda. A wrong name lists them all."""
    tf32: bool | None
    """Let a GPU round float32 to TF32, as applications do. Default: on."""
    device: str | None
    """cpu, cuda or cuda:N."""
    batch_size: int | str | Iterable[int] | None
    """The batch sizes to time. Default: 1."""
    threads: int | str | Iterable[int] | None
    """The thread counts to time. Default: one a core."""
    seconds: float | None
    """Of timing, for each batch size and thread count."""
    operators: bool | None
    """Show the time of each kind of operator, for ONNX Runtime."""

class ModelKeywords(_Model, _ArchOption): ...

class LoadKeywords(_Model): ...

class DataKeywords(_Data): ...

class FilterKeywords(_Filter): ...

class ModelAndDataKeywords(_Model, _Data, _ArchOption): ...

class ParamsKeywords(_Model, _Filter, _ArchOption): ...

class AbsorbKeywords(_Model, _Data, _Filter, _Gating, _ArchOption): ...

class DequantizeKeywords(_Model, _Data, _Verdict, _Gating, _ArchOption): ...

class EvaluateKeywords(_Model, _Data, _Score, _Gating, _ArchOption): ...

class ExportKeywords(_Model, _Data, _Score, _Export, _Gating, _ArchOption): ...

class PredictKeywords(_Model, _Data, _Score, _ArchOption): ...

class RecalibrateKeywords(_Model, _Data, _Score, _Filter, _Recalibrate, _Verdict, _Gating, _ArchOption): ...

class QuantizeKeywords(_Model, _Data, _Score, _Filter, _Export, _Quantize, _Verdict, _Gating, _ArchOption): ...

class FinetuneKeywords(_Model, _Data, _Score, _Filter, _Export, _Quantize, _Verdict, _Gating, _Finetune, _ArchOption): ...

class PruneKeywords(_Model, _Data, _Score, _Export, _Prune, _Verdict, _Gating, _ArchOption): ...

class CompareKeywords(_Model, _Data, _Score, _Export, _Compare, _Gating, _ArchOption): ...

class RunKeywords(_Run, _Verdict): ...

class BenchKeywords(_Model, _Bench, _ArchOption): ...
