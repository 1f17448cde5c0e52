"""Quantizing a float ONNX graph. `verify_quantized` then measures the result."""

from collections import Counter
from dataclasses import dataclass, replace

from modeltool.core.devices import torch_device
from modeltool.core.errors import InputError
from modeltool.core.examples import seeded_inputs
from modeltool.core.messages import warn
from modeltool.exporter.opsets import fit_to_runtime, loads_int2, loads_int4, require_int4
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import layer_name
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import Filter
from modeltool.options.settings import Settings
from modeltool.quantization.engine import FloatLayer, Quantized, QuantizeRequest, quantize_graph
from modeltool.quantization.fp16 import halve
from modeltool.quantization.plan import plan_text, read_plan
from modeltool.quantization.rewrites.branches import with_taken_branches
from modeltool.quantization.rewrites.rewrite import RewriteRecord
from modeltool.quantization.rewrites.simplify import simplified
from modeltool.quantization.rewrites.uint8_input import require_image_input, with_uint8_input
from modeltool.quantization.samples import Samples, finite_inputs
from modeltool.stages.export import FloatGraph
from modeltool.stages.finetune import GraphTrainer, training_parts
from modeltool.stages.inspect_calibration import inspect_calibration, with_output_spec
from modeltool.training.loop import Training, TrainingContext

_FP16_SAMPLES = 64


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """What the quantizer did, as far as that is known without running the result."""

    bits: int
    effort: str
    target: str
    calibration_samples: int | None
    precisions: dict[str, int]  # how many layers have each
    smoothed_tensors: int
    rewrites: tuple[RewriteRecord, ...]
    integer_share: float | None  # percent of the multiply-accumulates
    integer_layers: tuple[str, ...]
    float_layers: tuple[FloatLayer, ...]
    training: Training | None = None


def quantize_onnx(
    source: FloatGraph,
    samples: Samples | None,
    settings: Settings,
    device: str,
    scored: Data | None,
    room: TrainingContext | None = None,
) -> tuple[OnnxModel, Quantization, str | None]:
    """The quantized model, its report, and its plan as text.

    `scored` is where a drop in accuracy will be judged. Given a `room`, the one-pass model is then trained there.
    """
    model, options = source.model, settings.quantize
    if options.weight_bits <= 4 and options.deployment.is_onnxruntime:
        require_int4(settings.export)
    if options.has_budget and options.deployment.is_integer and not loads_int4(settings.export):
        options = replace(options, bits=options.bits or 8)  # the search would start from 4
    if options.uint8_input and samples:
        require_image_input(model)
        if not samples.fit.is_preprocessed():
            raise InputError("--uint8-input needs images or uint8 arrays to calibrate on, not floats.")
    for _ in finite_inputs(samples.held) if samples else ():  # or a bad sample would only show in the verdict
        pass
    # First of all, so that data that does not fit is named before any rewriting hides why.
    scored = None if options.max_drop is None else scored
    meaning = inspect_calibration(model, samples.fit if samples else None, settings.score, scored)
    if samples:
        model = with_taken_branches(model, samples.fit.first().inputs)
    trainer = None
    if samples and room:
        fit, held = training_parts(samples.fit)
        samples, trainer = replace(samples, fit=fit), GraphTrainer(model, fit, held, settings, room)
    if options.deployment.is_integer:
        saved = read_plan(options.plan)[0] if options.plan else None
        packs = options.deployment.is_onnxruntime and loads_int2(settings.export)
        if options.weight_bits == 2 and options.deployment.is_onnxruntime and not packs:
            warn("Before ONNX Runtime 1.24, weights of 2 bits take as much room as those of 4.")
        request = QuantizeRequest(
            options, settings.filter, source.stored_integers, torch_device(device), saved, meaning, trainer, packs
        )
        done = quantize_graph(model, samples, request, scored.size if scored else None)
    else:
        done = _in_half(model, samples, settings.filter)
    result = with_uint8_input(done.model, options.deployment) if options.uint8_input else done.model
    fit_to_runtime(result.ir_model, settings.export)
    report = Quantization(
        bits=options.weight_bits,
        effort=options.effort,
        target=options.target,
        calibration_samples=samples.fit.size if samples else 0,
        precisions=dict(Counter(map(str, done.plan.layers.values())).most_common()) if done.plan else {},
        smoothed_tensors=done.smoothed,
        rewrites=done.rewrites,
        integer_share=done.integer_share,
        integer_layers=done.integer_layers,
        float_layers=done.float_layers,
        training=trainer.report if trainer else None,
    )
    facts = {"bits": report.bits, "effort": report.effort, "target": report.target, "seed": settings.data.seed}
    manifest = result.manifest.after("quantize", model.origin, **facts)
    if training := report.training:
        manifest = manifest.after("finetune", model.origin, steps=training.steps, sparsity=training.sparsity)
    result = with_output_spec(replace(result, manifest=manifest), meaning)
    return result, report, plan_text(done.plan, options) if done.plan else None


def _in_half(model: OnnxModel, samples: Samples | None, chosen: Filter) -> Quantized:
    if samples is None:
        warn("Without --calib, only random inputs show which layers would overflow. Pass real samples to be sure.")
        batches = iter([seeded_inputs(model.inputs.tensors, None, 0)])
    else:
        batches = finite_inputs(samples.fit.at_most(_FP16_SAMPLES), "Measuring ranges")
    halved, reasons = halve(replace(model, ir_model=simplified(model), path=None), batches, chosen)
    kept = {layer_name(node): reason for node, reason in reasons.items()}
    return Quantized(halved, tuple(FloatLayer(*pair) for pair in kept.items()))
