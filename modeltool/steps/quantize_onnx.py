"""Making a quantized ONNX model. It gets its name only after it has been measured."""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from modeltool.checkpoint.assemble import TorchModel
from modeltool.checkpoint.packed import Packed
from modeltool.core.devices import torch_device
from modeltool.core.errors import InputError
from modeltool.core.examples import seeded_inputs
from modeltool.core.files import write_text
from modeltool.core.messages import warn
from modeltool.core.options import Filter
from modeltool.core.settings import Settings
from modeltool.exporter.export import export_model
from modeltool.exporter.opsets import require_loadable
from modeltool.models.job import Job
from modeltool.models.saving import save_model
from modeltool.onnxfile.graph import layer_name
from modeltool.onnxfile.model import OnnxModel
from modeltool.onnxfile.read import read_onnx
from modeltool.quantization.engine import FloatLayer, Quantized, QuantizeRequest, quantize_graph, samples_for
from modeltool.quantization.fp16 import halve
from modeltool.quantization.plan import plan_text, read_plan
from modeltool.quantization.rewrites.simplify import simplified
from modeltool.quantization.rewrites.uint8_input import require_image_input, with_uint8_input
from modeltool.quantization.samples import Samples, finite_inputs
from modeltool.runners.onnx_runner import OnnxRunner
from modeltool.steps.fold import fold_batch_norms
from modeltool.steps.verify_quantized import GraphReport, check_result

_FP16_SAMPLES = 64


def integer_weights(model: TorchModel) -> dict[str, torch.Tensor]:
    tensors = model.checkpoint.tensors.items()
    return {name.removesuffix(".weight"): one.integers() for name, one in tensors if isinstance(one, Packed)}


def float_graph(job: Job, settings: Settings) -> tuple[Job, OnnxModel, dict[str, torch.Tensor]]:
    """The job with a folded ONNX model, the model to measure against, and an integer checkpoint's weights."""
    model = job.model
    if isinstance(model, OnnxModel) and model.is_quantized:
        raise InputError(f"'{model.label}' is quantized already. Start from the float model.")
    folded, _ = fold_batch_norms(model, Filter())
    if isinstance(model, OnnxModel):
        return replace(job, model=folded), model, {}
    assert isinstance(folded, TorchModel)
    exported = export_model(folded, settings.export).model
    return replace(job, model=exported), exported, integer_weights(folded)


def quantize_job(job: Job, settings: Settings, path: Path, device: str) -> GraphReport:
    job, reference, stored_integers = float_graph(job, settings)
    return quantize_onnx(job, reference, stored_integers, settings, path, device)


def quantize_onnx(
    job: Job,
    reference: OnnxModel,
    stored_integers: dict[str, torch.Tensor],
    settings: Settings,
    path: Path,
    device: str,
    timed: bool = True,
) -> GraphReport:
    """`job.model` is quantized, and `reference` is the float model that the result is measured against."""
    assert isinstance(job.model, OnnxModel)
    options = settings.quantize
    if options.uint8_input and job.calib:
        require_image_input(job.model)
        if not job.calib.is_preprocessed():
            raise InputError("--uint8-input needs images or uint8 arrays to calibrate on, not floats.")
    saved = read_plan(options.plan)[0] if options.plan else None
    request = QuantizeRequest(options, settings.filter, stored_integers, torch_device(device), saved)
    original = OnnxRunner(reference)
    samples = None
    if job.calib is not None:
        original(job.calib.first().inputs)  # data that does not fit is named before any rewriting hides why
        samples = samples_for(job.calib, options)
    if not options.deployment.is_integer:
        done = _in_half(job.model, samples, settings)
    else:
        done = quantize_graph(job.model, samples, request, job.data.size if job.data else None)
    if options.uint8_input:
        done = replace(
            done, model=with_uint8_input(done.model), stand_in=done.stand_in and with_uint8_input(done.stand_in)
        )
    facts = {
        "bits": options.weight_bits,
        "effort": options.effort,
        "target": options.target,
    }
    require_loadable(done.model.ir_model.opset_imports.get("", 0), settings.export)
    manifest = done.model.manifest.after("quantize", reference.origin, **facts, seed=settings.data.seed)
    result = replace(done.model, manifest=manifest)
    with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch:
        save_model(result, trial := Path(scratch, path.name))
        written = replace(done, model=replace(read_onnx(trial), label=str(path)))
        report = check_result(written, reference, original, samples, job.data, settings, device, timed)
    output = path if report.passed else path.with_suffix(".rejected.onnx")
    save_model(result, output)
    plan_file = None
    if done.plan and (options.save_plan or (options.has_budget and not options.plan)):
        plan_file = Path(options.save_plan or output.with_suffix(".plan.json"))
        write_text(plan_file, plan_text(done.plan, options))
    return replace(report, output=output, plan=plan_file)


def _in_half(model: OnnxModel, samples: Samples | None, settings: Settings) -> Quantized:
    if samples is None:
        warn("Without --calib, only random inputs show which layers would overflow. Pass real samples to be sure.")
    batches = (
        finite_inputs(samples.fit.at_most(_FP16_SAMPLES), "Measuring ranges")
        if samples
        else [seeded_inputs(model.inputs.tensors, None, 0)]
    )
    halved = halve(replace(model, ir_model=simplified(model), path=None), batches, settings.filter)
    kept = {layer_name(node): reason for node, reason in halved.reasons.items()}
    return Quantized(halved.model, tuple(FloatLayer(*pair) for pair in kept.items()), stand_in=halved.stand_in)
