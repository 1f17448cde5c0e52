"""From a float ONNX model and the options to a quantized one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from modeltool.backends.deployed import can_be_timed
from modeltool.backends.litert.convert import to_litert
from modeltool.backends.litert.runner import LiteRtRunner
from modeltool.load.data.roles import Samples
from modeltool.load.onnxfile.graph import layer_name
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import Filter, QuantizeOptions, ScoreOptions
from modeltool.quantization.calibrated import Calibrated, calibrate
from modeltool.quantization.efforts import COARSE_CENTRING_SAMPLES, EFFORTS, INT2_OPSET, INT4_AND_INT16_OPSET
from modeltool.quantization.plan import REPAIR, Plan, Tuning
from modeltool.quantization.policy import Choices, first_plan, replayed, require_possible, tuned
from modeltool.quantization.qdq import recurrent
from modeltool.quantization.qdq.cost import integer_share
from modeltool.quantization.qdq.recentre import recentre
from modeltool.quantization.rewrites.rewrite import RewriteRecord
from modeltool.quantization.search.budget import within_budget, within_spare_time
from modeltool.quantization.search.goals import Trials
from modeltool.quantization.search.repair import Repair, repair
from modeltool.quantization.search.tuning import Stopwatch, all_in_float, fall_back, tune
from modeltool.quantization.simplification.computed_weights import store_computed_weights
from modeltool.quantization.simplification.gemm import make_gemms_plain
from modeltool.quantization.simplification.simplify import at_opset, simplified
from modeltool.verify.judging.meaning import Meaning


@dataclass(frozen=True)
class FloatLayer:
    name: str
    reason: str


@dataclass(frozen=True)
class Quantized:
    model: OnnxModel
    float_layers: tuple[FloatLayer, ...]
    integer_layers: tuple[str, ...] = ()
    integer_share: float | None = None
    smoothed: int = 0
    rewrites: tuple[RewriteRecord, ...] = ()  # those that had a candidate, in the order in which they ran
    plan: Plan | None = None
    calibrated: Calibrated | None = None
    source: OnnxModel | None = None  # the float graph that it was made from
    repairs: tuple[Repair, ...] = ()


@dataclass(frozen=True)
class QuantizeRequest:
    options: QuantizeOptions
    chosen: Filter
    stored_integers: Mapping[str, torch.Tensor]
    device: torch.device
    saved: Plan | None = None
    meaning: Meaning | None = None  # of the outputs; a search needs it
    loads_int2: bool = False  # of the runtime that the file is for
    scoring: ScoreOptions | None = None  # set to repair a result that is ruined or slow
    tuning: Tuning | None = None  # what an earlier attempt found to be slow


def samples_for(samples: Samples, options: QuantizeOptions) -> Samples:
    """A low effort fits on only some of the samples."""
    most = EFFORTS[options.effort].samples
    return replace(samples, calibrate=samples.calibrate.at_most(most)) if most else samples


def calibrated_for(model: OnnxModel, samples: Samples | None, request: QuantizeRequest) -> tuple[Calibrated, Choices]:
    options, ir_model, has_data = request.options, simplified(model), samples is not None
    if options.deployment.model_format == "tflite":  # what it cannot take is refused before the long work
        LiteRtRunner(to_litert(model, ir_model))
    optional = store_computed_weights(ir_model, model.label) | make_gemms_plain(ir_model)
    optional |= set(map(layer_name, recurrent.cells(ir_model.graph)))
    usual = first_plan(ir_model.graph, options, request.chosen, request.stored_integers, has_data)
    usual = tuned(usual, request.saved.tuning if request.saved else request.tuning)
    wanted = usual if request.saved is None else replayed(request.saved, usual, optional)
    require_possible(wanted.plan, ir_model.graph, options, has_data)
    if options.tune and samples is not None:
        simple = replace(model, ir_model=ir_model, path=None)
        wanted = tuned(usual, tune(model, simple, usual, samples.calibrate, options, request.stored_integers))
    has_int4 = any(precision.bits and precision.bits <= 4 for precision in wanted.plan.layers.values())
    has_int4 = has_int4 or (options.has_budget and options.bits is None and request.saved is None)
    if options.activation_bits > 8 or (has_int4 and options.deployment.is_onnxruntime):
        ir_model = at_opset(ir_model, INT4_AND_INT16_OPSET, model.label)
    if request.loads_int2 and any(precision.bits == 2 for precision in wanted.plan.layers.values()):
        ir_model = at_opset(ir_model, INT2_OPSET, model.label)
    widest = wanted
    if request.saved is not None and request.saved.searched_for:  # calibrate as the search did, before it chose float
        integer = {name: precision for name, precision in wanted.plan.layers.items() if precision.on_integers}
        if request.saved.searched_for == REPAIR:  # which chose run-time ranges, too, only after calibration
            integer = {name: precision for name, precision in integer.items() if name not in usual.open_modes}
        kept = {name: replace(precision, bits=usual.plan.layers[name].bits or 8) for name, precision in integer.items()}
        plan = replace(usual.plan.changed(kept), searched_for=request.saved.searched_for)
        widest = replace(usual, plan=plan, open_modes=usual.open_modes - kept.keys())
    simple, fit = replace(model, ir_model=ir_model, path=None), samples.calibrate if samples else None
    return calibrate(simple, widest, fit, options, request.stored_integers, request.device), wanted


def quantize_graph(
    model: OnnxModel, samples: Samples | None, request: QuantizeRequest, scored: int | None
) -> Quantized:
    """Calibrate, choose a plan and build it. `scored` counts the samples on which a drop in accuracy will be judged."""
    calibrated, wanted = calibrated_for(model, samples, request)
    if request.saved is not None:
        plan = wanted.plan
    elif samples is not None and request.options.has_budget and request.meaning:
        plan = within_budget(calibrated, samples.choose, request.meaning, wanted.pinned, scored)
    elif samples is not None and EFFORTS[request.options.effort].spare_time and request.meaning:
        plan = within_spare_time(calibrated, samples.calibrate, request.meaning, wanted.pinned)  # it only ranks
    else:
        plan = calibrated.plan
    done = _built(model, calibrated, plan, samples, request)
    is_settled = request.saved or request.options.has_budget or not request.scoring
    return done if is_settled or not samples else _repaired(done, samples, request, wanted.pinned)


def _repaired(done: Quantized, samples: Samples, request: QuantizeRequest, pinned: frozenset[str]) -> Quantized:
    """Repair first what the plan ruins, and then what it slows down."""
    source, calibrated, plan, options = done.source, done.calibrated, done.plan, request.options
    assert source and calibrated and plan and request.meaning
    trials = Trials(calibrated, samples.choose, request.meaning, request.scoring)
    if found := repair(done.model, plan, trials, pinned.difference(plan.tuning.in_float if plan.tuning else ())):
        plan, note = found
        done = replace(_built(source, calibrated, plan, samples, request), repairs=(note,))
    asks_for_kernels = options.dynamic or options.attention or options.activation_bits > 8
    if plan.tuning or asks_for_kernels or not (options.deployment.is_onnxruntime and can_be_timed(options.deployment)):
        return done
    if slow := fall_back(done.model, calibrated, plan, pinned, Stopwatch(source, samples.choose, options.deployment)):
        faster, note = slow
        if faster is not None:
            return replace(_built(source, calibrated, faster, samples, request), repairs=(*done.repairs, note))
        done = quantize_graph(source, samples, replace(request, tuning=all_in_float(plan, pinned)), None)
        return replace(done, repairs=(note, *done.repairs))
    return done


def _built(
    model: OnnxModel, calibrated: Calibrated, plan: Plan, samples: Samples | None, request: QuantizeRequest
) -> Quantized:
    placement, graph = calibrated.place(plan), calibrated.model.graph
    result = calibrated.build(plan)
    is_coarse = any(precision.bits and precision.bits < 8 for precision in plan.layers.values())
    count = max(EFFORTS[request.options.effort].centring_samples, COARSE_CENTRING_SAMPLES * is_coarse)
    if samples is not None and count:
        recentre(result, calibrated.model, samples.calibrate.at_most(count), request.options.deployment)
    on_integers = [layer.node for layer in placement.layers if layer.node in placement.on_integers]
    reasons, target = dict(placement.reasons), request.options.deployment
    for node, name in ((node, layer_name(node)) for node in recurrent.cells(graph)):
        if recurrent.runs_on_integers(node, plan.layers[name], target):
            on_integers.append(node)
        else:
            reasons[node] = plan.reasons.get(name) or recurrent.missing_kernel(node, target) or "the plan says so"
    return Quantized(
        model=result,
        float_layers=tuple(FloatLayer(layer_name(node), reason) for node, reason in reasons.items()),
        integer_layers=tuple(map(layer_name, on_integers)),
        integer_share=integer_share(graph, placement, calibrated.shape),
        smoothed=calibrated.smoothed,
        rewrites=calibrated.rewrites,
        plan=plan,
        calibrated=calibrated,
        source=model,
    )
