"""The precision of each layer, and the readable file that holds it."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import onnx_ir as ir
from pydantic import TypeAdapter

from modeltool.core.errors import InputError, brief
from modeltool.core.files import PathLike, existing
from modeltool.core.limits import check_limit
from modeltool.load.onnxfile.graph import LAYER_TYPES, is_op, layer_name
from modeltool.options.declare import pick
from modeltool.options.groups import PLAN_SETTINGS, QuantizeOptions

PLAN_VERSION = 1
STATIC, DYNAMIC, WEIGHTS_ONLY = "static", "dynamic", "weights-only"
_WIDE = "act16"
BUDGET, REPAIR = "budget", "repair"
# Rewrites that are newer than the plans that do not say what was asked.
UNITS_OF_A_TABLE, ONE_TOKEN = "units of a table", "one token"
_ASKED = ("weights_only", "dynamic", "override")
FIXED_WEIGHTS = "its weights come from a formula, such as a basis, a filter or an expectation"


@dataclass(frozen=True)
class Precision:
    bits: int | None  # of the weights; None leaves them in float
    mode: str = WEIGHTS_ONLY  # how the input reaches an integer kernel, if it does
    is_wide: bool = False  # its static activations have 16 bits, on a target that has nothing but integers

    @property
    def on_integers(self) -> bool:
        return self.mode != WEIGHTS_ONLY

    def __str__(self) -> str:
        if self.bits is None:
            return "float"
        if self.is_wide:
            return f"int{self.bits}-{_WIDE}"
        return f"int{self.bits}" if self.mode == STATIC else f"int{self.bits}-{self.mode}"


FLOAT = Precision(None)


def parse_precision(text: object, place: str) -> Precision:
    if text == "float":
        return FLOAT
    if match := re.fullmatch(rf"int([2-8])-{_WIDE}", str(text)):
        return Precision(int(match[1]), STATIC, is_wide=True)
    if match := re.fullmatch(rf"int([2-8])(?:-({STATIC}|{DYNAMIC}|{WEIGHTS_ONLY}))?", str(text)):
        return Precision(int(match[1]), match[2] or STATIC)
    raise InputError(
        f"Unknown precision '{text}' in {place}. Use float, or int2 to int8, alone or with -dynamic, "
        f"-weights-only or -{_WIDE}."
    )


@dataclass(frozen=True)
class Tuning:
    """The forms that were chosen for their speed."""

    cpu: str | None  # on which they were timed; None if the cost model chose them
    without: tuple[str, ...] = ()  # rewrites
    in_float: tuple[str, ...] = ()  # layers


@dataclass(frozen=True)
class Plan:
    layers: dict[str, Precision]
    # What a search chose it for: "time", a REPAIR, or a BUDGET, whose calibration samples the fit must leave out.
    searched_for: str | None = None
    reasons: dict[str, str] = field(default_factory=dict)  # why a layer computes in float
    tuning: Tuning | None = None
    # Of a plan that was read: the options that shaped its first plan, so that a replay calibrates in the same way.
    asked: dict[str, Any] | None = None

    def changed(self, layers: Mapping[str, Precision], reason: str | None = None) -> "Plan":
        reasons = self.reasons | dict.fromkeys(layers, reason) if reason else self.reasons
        return replace(self, layers=self.layers | dict(layers), reasons=reasons)

    def has_fixed_weights(self, node: ir.Node) -> bool:
        return is_op(node, *LAYER_TYPES) and self.reasons.get(layer_name(node)) == FIXED_WEIGHTS

    def computing_in_float(self, names: Iterable[str], reason: str | None = None) -> "Plan":
        """The named layers keep their integer weights, and lose their integer kernels."""
        return self.changed({name: Precision(self.layers[name].bits) for name in names if name in self.layers}, reason)


def plan_text(plan: Plan, options: QuantizeOptions) -> str:
    settings = {name: getattr(options, name) for name in PLAN_SETTINGS}
    layers = {name: str(precision) for name, precision in plan.layers.items()}
    tuning = {"tuning": asdict(plan.tuning)} if plan.tuning else {}
    asked = plan.asked if options.plan else _asked(options)
    document = {"version": PLAN_VERSION, **settings, "asked": asked, "searched_for": plan.searched_for, **tuning}
    return json.dumps(document | {"layers": layers}, indent=2) + "\n"


def _asked(options: QuantizeOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _ASKED}


def read_plan(given: PathLike) -> tuple[Plan, dict[str, Any]]:
    """The plan, and the quantize options that it was made with."""
    path = existing(given, "The plan")
    check_limit(path.stat().st_size, 2**24, "bytes", path)
    try:
        document = json.loads(path.read_bytes())
        if document["version"] != PLAN_VERSION:
            raise InputError(f"'{path}' has plan version {document['version']}, not {PLAN_VERSION}. Upgrade modeltool.")
        layers = {name: parse_precision(text, f"'{path}'") for name, text in document["layers"].items()}
        tuning = TypeAdapter(Tuning).validate_python(document["tuning"]) if "tuning" in document else None
        asked = {name: document["asked"][name] for name in _ASKED} if document.get("asked") else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"'{path}' is not a plan ({brief(error, 120)}). Write one with --save-plan.") from error
    settings = {name: document[name] for name in PLAN_SETTINGS if name in document}
    pick(QuantizeOptions, settings, f" in '{path}'")
    if asked is not None:
        asked = _asked(pick(QuantizeOptions, asked, f" in '{path}'"))
    else:
        tuning = tuning or Tuning(None)
        tuning = replace(tuning, without=(*tuning.without, UNITS_OF_A_TABLE, ONE_TOKEN))
    return Plan(layers, document.get("searched_for"), tuning=tuning, asked=asked), settings
