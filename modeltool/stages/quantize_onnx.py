"""Quantizing a float ONNX graph."""

import functools
import itertools
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from modeltool.core.devices import torch_device
from modeltool.core.errors import InputError
from modeltool.core.examples import seeded_inputs
from modeltool.core.files import sha256
from modeltool.core.messages import warn
from modeltool.core.model import narrowed
from modeltool.exporter.opsets import loads_int2, loads_int4, newest_allowed, require_int4
from modeltool.load.data.roles import SHARE_FOR_A_SEARCH, Samples
from modeltool.load.onnxfile.graph import layer_name
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import FloorOptions
from modeltool.options.settings import Settings
from modeltool.processing.layouts import layouts_of
from modeltool.quantization.engine import FloatLayer, Quantized, QuantizeRequest, quantize_graph, samples_for
from modeltool.quantization.fp16 import RANGE_SAMPLES, halve
from modeltool.quantization.gpu_forms import with_fused_operators
from modeltool.quantization.merged import quantize_merged
from modeltool.quantization.plan import BUDGET, plan_text, read_plan
from modeltool.quantization.rewrites.rewrite import RewriteRecord
from modeltool.quantization.samples import finite_inputs
from modeltool.quantization.search.repair import Repair
from modeltool.quantization.simplification.branches import find_switch, with_taken_branches
from modeltool.quantization.simplification.simplify import simplified
from modeltool.quantization.uint8_input import require_image_input
from modeltool.stages.artifact import Artifact, Stage
from modeltool.stages.inspect_calibration import inspect_calibration, with_output_spec
from modeltool.training.loop import Training
from modeltool.verify.judging.limits import limits_in

_FUSING_SAMPLES = 2
_ADVICE = (
    "modeltool analyze shows the layers at fault. Try more calibration samples, more bits, --effort best, a budget "
    "such as --min-agreement, or finetune."
)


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
    repairs: tuple[Repair, ...] = ()  # of a first plan that lost too much, or was slow
    training: Training | None = None


def quantize(settings: Settings, device: str, is_trained_next: bool = False) -> Stage:
    if is_trained_next:  # the floors speak of the trained model, so they must not steer this one
        settings = replace(settings, verdict=FloorOptions(floors=False))
    options = replace(settings.quantize, save_plan=None)
    depends = (
        options,
        options.plan and sha256(Path(options.plan)),
        settings.filter,
        settings.export,
        settings.score,
        settings.verdict,
    )
    run = functools.partial(_quantize, settings=settings, device=device)
    # A replayed plan splits the samples as its search did, and so gives the same model.
    saved = read_plan(options.plan)[0] if options.plan else None
    searches = saved.searched_for == BUDGET if saved else options.has_budget
    return Stage(
        "quantize",
        run,
        Quantization,
        depends,
        reads_samples=True,
        holds_back=True,
        chooses_on=SHARE_FOR_A_SEARCH if searches and options.deployment.is_integer else None,
        can_spare=saved is None or saved.asked is not None,
        approximates=True,
        advice=_ADVICE,
    )


def _quantize(artifact: Artifact, settings: Settings, device: str) -> tuple[Artifact, Quantization]:
    model, options = narrowed(artifact.model, OnnxModel), settings.quantize
    samples = artifact.samples and samples_for(artifact.samples, options)
    if options.weight_bits <= 4 and options.deployment.is_onnxruntime:
        require_int4(settings.export)
    if options.has_budget and options.deployment.is_integer and not loads_int4(settings.export):
        options = replace(options, bits=options.bits or 8)  # the search would start from 4
    if options.uint8_input and samples:
        require_image_input(model)
        if not samples.calibrate.is_preprocessed():
            raise InputError("--uint8-input needs images or uint8 arrays to calibrate on, not floats.")
    for _ in finite_inputs(samples.judge) if samples else ():  # or a bad sample would only show in the verdict
        pass
    # First of all, so that data that does not fit is named before any rewriting hides why.
    scored = None if options.max_drop is None else artifact.data  # only its size and its task are looked at
    meaning = inspect_calibration(model, samples.calibrate if samples else None, settings.score, scored)
    if samples:
        model = with_taken_branches(model, samples.calibrate.first().inputs)
    if options.deployment.is_integer:
        saved = read_plan(options.plan)[0] if options.plan else None
        packs = options.deployment.is_onnxruntime and loads_int2(settings.export)
        if options.weight_bits == 2 and options.deployment.is_onnxruntime and not packs:
            warn("Before ONNX Runtime 1.24, weights of 2 bits take as much room as those of 4.")
        request = QuantizeRequest(
            options,
            settings.filter,
            artifact.stored_integers,
            torch_device(device),
            saved=saved,
            meaning=meaning,
            loads_int2=packs,
            limits=limits_in(options, settings.verdict.floors),
            scored=scored.size if scored else None,
        )
        if find_switch(model.ir_model):
            done = quantize_merged(model, request)
        else:
            done = quantize_graph(model, samples, request)
    else:
        done = _in_half(model, samples, settings)
    report = Quantization(
        bits=options.weight_bits,
        effort=options.effort,
        target=options.target,
        calibration_samples=samples.calibrate.size if samples else 0,
        precisions=dict(Counter(map(str, done.plan.layers.values())).most_common()) if done.plan else {},
        smoothed_tensors=done.smoothed,
        rewrites=done.rewrites,
        integer_share=done.integer_share,
        integer_layers=done.integer_layers,
        float_layers=done.float_layers,
        repairs=done.repairs,
    )
    facts = {"bits": report.bits, "effort": report.effort, "target": report.target, "seed": settings.data.seed}
    manifest = done.model.manifest.after("quantize", model.origin, **facts)
    manifest = replace(manifest, layouts={**layouts_of(model)})  # the rewrites may have hidden them
    result = with_output_spec(replace(done.model, manifest=manifest), meaning)
    return replace(
        artifact, model=result, plan=plan_text(done.plan, options) if done.plan else None, quantized=done
    ), report


def _in_half(model: OnnxModel, samples: Samples | None, settings: Settings) -> Quantized:
    if samples is None:
        warn("Without --calib, only random inputs show which layers would overflow. Pass real samples to be sure.")
        batches = iter([seeded_inputs(model.inputs.tensors, None, 0)])
    else:
        batches = finite_inputs(samples.calibrate.at_most(RANGE_SAMPLES), "Measuring ranges")
    first, simple = next(batches), replace(model, ir_model=simplified(model), path=None)
    few = {name: array[:_FUSING_SAMPLES] for name, array in first.items()} if samples else first
    fused = with_fused_operators(simple, few, newest_allowed(settings.export))
    halved, reasons = halve(fused, itertools.chain([first], batches), settings.filter)
    kept = {layer_name(node): reason for node, reason in reasons.items()}
    return Quantized(halved, tuple(FloatLayer(*pair) for pair in kept.items()))
