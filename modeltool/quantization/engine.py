"""From a float ONNX model and the options to a quantized one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from modeltool.backends.litert.convert import to_litert
from modeltool.backends.litert.runner import LiteRtRunner
from modeltool.backends.table import emulator_of
from modeltool.load.data.roles import Samples
from modeltool.load.onnxfile.graph import layer_name
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import Filter, QuantizeOptions
from modeltool.quantization.calibrated import Calibrated, calibrate
from modeltool.quantization.efforts import COARSE_CENTRING_SAMPLES, EFFORTS, INT2_OPSET, INT4_AND_INT16_OPSET
from modeltool.quantization.plan import BUDGET, Plan, Tuning
from modeltool.quantization.policy import (
    Choices,
    before_its_search,
    first_plan,
    is_upgrade_of,
    replayed,
    require_possible,
    tuned,
)
from modeltool.quantization.qdq import recurrent
from modeltool.quantization.qdq.cost import integer_share
from modeltool.quantization.qdq.recentre import recentre
from modeltool.quantization.refit import refitted_if_better
from modeltool.quantization.rewrites.rewrite import RewriteRecord
from modeltool.quantization.search.planner import Planner
from modeltool.quantization.search.repair import Repair, of_leaving_integers
from modeltool.quantization.search.space import Prices
from modeltool.quantization.search.trials import Trials
from modeltool.quantization.search.tuning import all_in_float, tune
from modeltool.quantization.simplification.computed_weights import store_computed_weights
from modeltool.quantization.simplification.gemm import make_gemms_plain
from modeltool.quantization.simplification.integer_forms import at_fixed_shapes, bring_into_integer_forms
from modeltool.quantization.simplification.simplify import at_opset, simplified
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.meaning import Meaning

_DOUBT_ABOUT_UPGRADES = 1.1  # a plan that goes back and forth between float and integers runs slower than estimated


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
    limits: Limits = field(default_factory=lambda: Limits(floors=False))
    scored: int | None = None  # how many labelled samples will judge --max-drop
    tuning: Tuning | None = None  # what an earlier attempt found to be slow


def samples_for(samples: Samples, options: QuantizeOptions) -> Samples:
    """A low effort fits on only some of the samples."""
    most = EFFORTS[options.effort].samples
    return replace(samples, calibrate=samples.calibrate.at_most(most)) if most else samples


def calibrated_for(model: OnnxModel, samples: Samples | None, request: QuantizeRequest) -> tuple[Calibrated, Choices]:
    options, saved, has_data = request.options, request.saved, samples is not None
    emulator = options.deployment.emulator
    model = at_fixed_shapes(model) if emulator else model
    ir_model = simplified(model)
    if saved and saved.asked:
        options = replace(options, **saved.asked)
    if options.deployment.model_format == "tflite":  # what it cannot take is refused before the long work
        LiteRtRunner(to_litert(model, ir_model))
    optional = store_computed_weights(ir_model, model.label) | make_gemms_plain(ir_model)
    if emulator:
        ir_model = at_opset(ir_model, INT4_AND_INT16_OPSET, model.label)
        bring_into_integer_forms(ir_model, emulator_of(emulator).operators, model.label)
    optional |= set(map(layer_name, recurrent.cells(ir_model.graph)))
    usual = first_plan(ir_model.graph, options, request.chosen, request.stored_integers, has_data)
    usual = tuned(usual, saved.tuning if saved else request.tuning)
    wanted = usual if saved is None else replayed(saved, usual, optional)
    require_possible(wanted.plan, ir_model.graph, options, has_data)
    if options.tune and samples is not None:
        simple = replace(model, ir_model=ir_model, path=None)
        wanted = tuned(usual, tune(model, simple, usual, samples.calibrate, options, request.stored_integers))
    has_int4 = any(precision.bits and precision.bits <= 4 for precision in wanted.plan.layers.values())
    is_for_a_budget = options.has_budget if saved is None else saved.searched_for == BUDGET
    has_int4 = has_int4 or (is_for_a_budget and options.bits is None)
    if emulator:  # from here on, the plan says which layers have 16 bits
        options = replace(options, activation_bits=8)
    if options.activation_bits > 8 or (has_int4 and options.deployment.is_onnxruntime):
        ir_model = at_opset(ir_model, INT4_AND_INT16_OPSET, model.label)
    if request.loads_int2 and any(precision.bits == 2 for precision in wanted.plan.layers.values()):
        ir_model = at_opset(ir_model, INT2_OPSET, model.label)
    widest = before_its_search(wanted.plan, usual) if saved and (saved.asked or saved.searched_for) else wanted
    simple, fit = replace(model, ir_model=ir_model, path=None), samples.calibrate if samples else None
    calibrated = calibrate(simple, widest, fit, options, request.stored_integers, request.device)
    if saved and widest is not wanted and not is_upgrade_of(wanted.plan, calibrated.plan):  # it was edited
        return calibrated_for(model, samples, replace(request, saved=replace(saved, asked=None, searched_for=None)))
    return calibrated, wanted


def quantize_graph(model: OnnxModel, samples: Samples | None, request: QuantizeRequest) -> Quantized:
    """Calibrate, choose a plan and build it."""
    calibrated, wanted = calibrated_for(model, samples, request)
    if request.saved is not None or samples is None or request.meaning is None:
        return _built(model, calibrated, wanted.plan if request.saved else calibrated.plan, samples, request)
    options, limits, first, prices = request.options, request.limits, calibrated.plan, Prices(calibrated)

    def in_float(plan: Plan) -> Quantized:
        """Start anew, since the rewrites for integer kernels would slow the float ones down."""
        repair = of_leaving_integers(prices.speed_up(plan), is_upgraded=plan is not first)
        done = quantize_graph(model, samples, replace(request, tuning=all_in_float(first, wanted.pinned, None)))
        return replace(done, repairs=(repair, *done.repairs))

    if _is_too_slow(first, prices, wanted, request):
        return in_float(first)
    trials = Trials(calibrated, samples.choose, request.meaning, limits, request.scored)
    planner, plan, done, upgraded = Planner(trials, samples, wanted, prices), first, None, None
    if options.has_budget:
        plan = planner.for_a_budget()
    elif limits.floors:
        done = _built(model, calibrated, first, samples, request)  # most models need no other
        plan, upgraded = planner.for_the_promise(done.model)
    if _is_too_slow(plan, prices, wanted, request):
        return in_float(plan)
    if EFFORTS[options.effort].spare_time and not options.has_budget:
        plan = planner.within_spare_time(plan)
    if done is None or plan is not first:
        done = _built(model, calibrated, plan, samples, request)
    return replace(done, repairs=(upgraded,) if upgraded else ())


def _is_too_slow(plan: Plan, prices: Prices, choices: Choices, request: QuantizeRequest) -> bool:
    """Whether integer kernels do not pay, by the cost model. Those that the user asked for, or timed, stay."""
    options, least = request.options, prices.costs.least_speed_up
    asks_for_kernels = options.dynamic or options.attention or options.activation_bits > 8
    if least is None or asks_for_kernels or plan.tuning or not request.limits.floors:
        return False
    has_choice = any(
        precision.on_integers for name, precision in choices.plan.layers.items() if name not in choices.pinned
    )
    if prices.time(plan) > prices.first_time:
        least *= _DOUBT_ABOUT_UPGRADES
    return has_choice and prices.speed_up(plan) < least


def _built(
    model: OnnxModel, calibrated: Calibrated, plan: Plan, samples: Samples | None, request: QuantizeRequest
) -> Quantized:
    placement, graph = calibrated.place(plan), calibrated.model.graph
    is_coarse = any(precision.bits and precision.bits < 8 for precision in plan.layers.values())
    if is_coarse and samples is not None and EFFORTS[request.options.effort].patches:
        calibrated = refitted_if_better(calibrated, plan, samples)
    result = calibrated.build(plan)
    count = max(EFFORTS[request.options.effort].centring_samples, COARSE_CENTRING_SAMPLES if is_coarse else 0)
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
