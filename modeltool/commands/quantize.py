"""`modeltool quantize`: to an integer checkpoint, or with calibration data to QDQ ONNX."""

from pathlib import Path
from typing import Any

from modeltool.core.devices import torch_device
from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, check_output
from modeltool.core.report import with_warnings
from modeltool.core.settings import parse_settings
from modeltool.models.job import open_job
from modeltool.models.paths import is_onnx, output_path, require_output
from modeltool.quantization.options import check_graph_options, precision_tag, with_plan_settings
from modeltool.steps.quantize_checkpoint import WeightsReport, quantize_weights
from modeltool.steps.quantize_onnx import quantize_job
from modeltool.steps.verify_quantized import GraphReport

_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".safetensors", ".ckpt")


@with_warnings
def quantize(
    model: Any,
    calib: Any = None,
    *,
    data: Any = None,
    output: PathLike | None = None,
    device: str = "cpu",
    **options: Any,
) -> WeightsReport | GraphReport:
    """Quantize a model's weights, and with `calib` its activations too.

    Without `calib`, the result is an integer checkpoint, which needs no data and no architecture. With it, the
    result is an ONNX model that runs on integer kernels. With `data`, the result is scored against the source.
    A result that misses a budget never gets the output's name, and the report's `passed` is False.
    """
    settings = parse_settings(with_plan_settings(options), "data", "filter", "quantize", "export", "score")
    chosen, suffix = settings.quantize, Path(output or "").suffix
    torch_device(device)
    has_calib = calib is not None or bool(settings.data.holdout or settings.data.calib_split)
    by_suffix = "onnx" if suffix == ".onnx" else "pth" if suffix in _CHECKPOINT_SUFFIXES else None
    needs_graph = chosen.weights_only or chosen.dynamic or chosen.plan or chosen.target != "portable"
    kind = chosen.format or by_suffix or ("onnx" if has_calib or needs_graph or is_onnx(model) else "pth")
    if chosen.max_drop is not None and data is None:
        raise InputError("--max-drop needs labelled data to measure the drop on. Pass --data.")
    inputs = [model, calib, data, chosen.plan]
    path = output_path(model, output, f".{precision_tag(chosen)}.{kind}", inputs)
    if kind == "pth":
        if is_onnx(model):
            raise InputError(f"'{model}' is an ONNX file, so the result must be one too. Leave out --format pth.")
        if not chosen.deployment.is_integer:
            raise InputError("--target fp16 gives an ONNX file. Leave out --format pth.")
        return quantize_weights(model, data, settings, path, device)
    check_graph_options(chosen, has_calib)
    if chosen.save_plan:
        check_output(Path(chosen.save_plan), inputs)
    return quantize_job(open_job(model, settings, data, calib), settings, require_output(path), device)
