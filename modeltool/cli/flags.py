"""The flags that commands share. Each defaults to None, so that the config can fill it in."""

from collections.abc import Callable
from typing import Any

import click

from modeltool.core.errors import InputError
from modeltool.core.usercode import parse_arguments

Decorator = Callable[[Any], Any]


def value(name: str, metavar: str, text: str, *target: str, **more: Any) -> Decorator:
    if metavar.startswith(("PATH", "FILE", "FOLDER", "DATA", "MODEL", "OTHER")):
        more["type"] = click.Path(readable=False)  # so that the shell completes file names
    return click.option(*name.split(), *target, metavar=metavar, help=text, default=None, **more)


def several(name: str, metavar: str, text: str, *target: str, **more: Any) -> Decorator:
    return click.option(name, *target, metavar=metavar, help=f"{text} Repeatable.", multiple=True, **more)


def switch(name: str, text: str) -> Decorator:
    return click.option(name, is_flag=True, default=None, help=text)


def setting(name: str, text: str) -> Decorator:
    """A switch that the config can set too, so it has a --no- form."""
    return switch(f"{name}/--no-{name.removeprefix('--')}", text)


def choice(name: str, choices: str, text: str, *target: str) -> Decorator:
    return click.option(name, *target, type=click.Choice(choices.split()), default=None, help=text)


def _arch_args(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any] | None:
    try:
        return parse_arguments(pairs) or None
    except InputError as error:
        raise click.BadParameter(str(error)) from None


MODEL = [
    value(
        "--arch",
        "NAME",
        "timm:NAME, torchvision:NAME, path/file.py:Factory or package.module:Factory. Default: detected.",
    ),
    several("--arch-arg", "KEY=VALUE", "An argument of the architecture.", "arch_args", callback=_arch_args),
    several("--input-shape", "SHAPE", "As 1x3x224x224, or NAME=1x128:int64."),
    value("--key", "KEY", "Where the weights are in a training checkpoint."),
    several("--rename", "OLD=NEW", "Replace whole components of the keys."),
    several("--drop", "GLOB", "Leave out these keys."),
    several("--outputs", "NAME", "Keep only this output of the model."),
    setting("--trust-pickle", "Let the file run its own code, as a pickled module or TorchScript must."),
]
PREPROCESS = [
    value("--resize", "SIZE", "The shorter side, or HEIGHTxWIDTH."),
    value("--crop", "SIZE", "Centre crop: a side, or HEIGHTxWIDTH."),
    setting("--letterbox", "Keep the aspect ratio, and pad with grey."),
    choice("--interpolation", "nearest bilinear bicubic lanczos box", "How to resize."),
    choice("--color", "rgb bgr grey", "The channel order."),
    value("--pixel-max", "N", "Scale pixels to 0..N before --mean and --std. Default: 1.", type=float),
    value("--mean", "A,B,C", "Subtracted from each channel."),
    value("--std", "A,B,C", "Divides each channel."),
    value("--preprocess", "FILE.py:NAME", "Your own function, in place of all the above."),
    value("--tokenizer", "SOURCE", "For text or sound: hf:owner/name or a folder. Default: the model's own."),
    value("--max-tokens", "N", "Cut longer texts. Default: the tokenizer's limit, up to 512.", type=int),
    value("--sample-rate", "HZ", "For sound: the rate that the model takes. Files are resampled to it.", type=int),
    value("--classes", "FILE", "Class names, in the order of the model's outputs."),
]
SAMPLES = [
    value("--labels", "FILE", "The labels of --data, where they are in a file of their own."),
    value("--split", "NAME", "The split of --data."),
    several("--input-key", "NAME", "The array, column or batch key of an input."),
    value("--label-key", "NAME", "The array, column or batch key of the labels."),
    value("--holdout", "N", "Set N samples of --data aside to calibrate on, never to score.", type=int),
    value("--limit", "N", "Use N samples: seeded and class-balanced.", type=int),
    setting("--skip-unreadable", "Count undecodable images and go on."),
    value("--batch-size", "N", "Default: 32.", type=int),
    value("--workers", "N", "Decoding threads. Default: one a core, up to 8.", type=int),
    value("--seed", "N", "Default: 0.", type=int),
]
DATA = [
    value("--data", "DATA", "A folder, label list, array file, tar, Parquet, or FILE.py:factory."),
    *SAMPLES,
    *PREPROCESS,
]
CALIB = [
    value("--calib", "DATA", "Calibration data, in any form that --data takes. Needs no labels."),
    value("--calib-split", "NAME", "The split of --calib, or else of --data, to calibrate on."),
    value("--calib-limit", "N", "--limit for the calibration data alone.", type=int),
]
FILTER = [
    several("--name", "GLOB", "Only these tensors, or those below these modules."),
    value("--regex", "REGEX", "Only names that contain a match."),
    several("--exclude", "GLOB", "Not these."),
    several("--module-type", "TYPE", "Only in modules of this class, such as Conv2d or 'Conv*'."),
    click.option("--bias/--no-bias", default=None, help="Only biases, or none."),
    click.option("--bn/--no-bn", default=None, help="Only tensors of BN layers, or none."),
    several("--ndim", "N", "Only with N dimensions.", type=int),
    value("--min-numel", "N", "Only with at least N elements.", type=int),
    value("--max-numel", "N", "Only with at most N elements.", type=int),
    click.option("--trainable/--frozen", default=None, help="By requires_grad. Needs the architecture."),
    several("--dtype", "DTYPE", "Only of this type, such as float16."),
    several("--preset", "NAME", "decay, no-decay or no-aux."),
]
MEANING = [
    choice(
        "--task",
        "classification binary multilabel segmentation detection regression restoration embedding tokens ctc",
        "Default: from the labels, the architecture and the outputs.",
    ),
    value("--decode", "NAME", "How outputs become decisions: a layout such as yolov8, or FILE.py:FUNCTION."),
    value("--output-key", "NAME", "Which of several outputs to score."),
    choice("--output-kind", "logits probabilities", "Default: from the values."),
    value("--threshold", "P", "The probability from which a label or a box counts. Default: by the kind.", type=float),
]
SCORE = [
    *MEANING,
    several("--top-k", "K", "Another k beside 1 and 5.", type=int),
    value("--label-smoothing", "X", "For the loss.", type=float),
    value("--class-weights", "A,B,...", "For the loss."),
    value("--ignore-index", "N", "A label to leave out. Default for masks: 255.", type=int),
    value("--metric", "FILE.py:NAME", "Your own function of (outputs, targets)."),
    setting("--per-class", "Add per-class figures and the confusion matrix."),
]
EXPORT = [
    value("--opset", "N", "Default: 18.", type=int),
    value("--min-runtime", "VERSION", "The oldest ONNX Runtime that must load the file, as 1.16."),
    choice("--exporter", "torch.export torchscript", "The one to try first. Default: torch.export."),
    setting("--static-batch", "Fix the batch size to that of the input shape."),
    several("--dynamic-axis", "[NAME:]AXIS", "Leave another axis of an input free."),
    several("--output-name", "NAME", "Name the outputs, in order."),
]
PRECISION = [
    value("--bits", "N", "Of the weights: 2 to 8. Default: 8, or as few as a budget allows.", type=int),
    choice("--effort", "fast default best", "Time against fidelity."),
    choice("--target", "portable x86-vnni arm openvino tensorrt fp16", "Where it will run. Default: portable."),
    value("--activation-bits", "8|16", "Default: 8. No CPU kernel takes 16.", type=int),
    setting("--weights-only", "Store integer weights, and compute in float."),
    click.option(
        "--dynamic/--static",
        default=None,
        help="Scale the inputs of Linear layers at run time, or never. Default: where it measures better.",
    ),
    setting("--attention", "Also run products of two activations on integers."),
    several("--override", "FILTER=PRECISION", "As 'layer4.*=int4' or 'module-type:Linear=float'."),
]
BUDGETS = [
    value("--max-drop", "POINTS", "A budget: the most accuracy to lose on --data.", type=float),
    value("--min-fidelity", "DB", "A budget: the lowest fidelity. Needs no labels.", type=float),
    value("--min-agreement", "PERCENT", "A budget: the decisions that must survive. Needs no labels.", type=float),
    value("--min-part-fidelity", "DB", "A budget: the lowest fidelity of any part of an output.", type=float),
    value("--max-metric-loss", "PERCENT", "The floor on labelled metrics. Default: 30.", type=float),
    value("--max-size", "MB", "A budget: the largest file.", type=float),
    setting("--tune", "Time the alternatives on this machine, and keep the fastest. The plan records it."),
    value("--plan", "FILE", "Give each layer the precision that this saved plan names."),
    value("--save-plan", "FILE", "Where to save the plan. Default: beside the output, after a search."),
    setting("--uint8-input", "Take uint8 NHWC images, and normalise inside the model."),
]

OUTPUT = value("-o --output", "PATH", "Default: beside the model.")
DEVICE = value("--device", "DEVICE", "cpu, cuda or cuda:N. Default: cpu.")
BACKENDS = value(
    "--backends",
    "A,B",
    "Of torch:cpu, torch:cuda, onnxruntime:cpu, onnxruntime:cuda, openvino:cpu, onnxruntime:tensorrt.",
)
TF32 = switch("--tf32", "Let a GPU round float32 to TF32.")
JSON = click.option("--json", "as_json", is_flag=True, help="Print one JSON document, and nothing else, on stdout.")


def _keep_log_file(context: click.Context, _option: click.Parameter, path: str | None) -> None:
    context.meta["log_file"] = path


LOG_FILE = value(
    "--log-file", "FILE", "Append every message, with its time.", expose_value=False, callback=_keep_log_file
)


def using(*flags: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for flag in reversed((*flags, JSON, LOG_FILE)):
            function = flag(function)
        return function

    return decorate
