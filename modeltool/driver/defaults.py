"""Applying the current folder's config to a single command."""

from pathlib import Path
from typing import Any

from modeltool.core.errors import InputError
from modeltool.core.files import sha256
from modeltool.core.messages import warn
from modeltool.core.targets import TARGETS, USUAL_TARGET
from modeltool.core.usercode import parse_arguments
from modeltool.driver.config import CONFIG_NAME, Config, find_config, read_config
from modeltool.formats.base import Basis
from modeltool.formats.table import (
    format_named,
    named_by,
    own_manifest,
)
from modeltool.options.declare import option_names
from modeltool.options.groups import BUDGETS, CLASHES, GRAPH_ONLY, INTEGER_ONLY, PLAN_SETTINGS, ModelGates
from modeltool.options.regime import ONE_PHASE

_MENDING = ("key", "rename", "drop")
_IMAGE_STEPS = ("resize", "crop", "letterbox", "interpolation", "color", "pixel_max", "mean", "std")
# A flag on the left replaces what the config's settings on the right describe.
_REPLACES = {
    "data": ("split", "labels", "label_key", "input_key"),
    "calib": ("calib_split", "holdout"),
    "calib_split": ("holdout",),
    "holdout": ("calib", "calib_split"),
    "arch": ("arch_args",),
    "plan": (*PLAN_SETTINGS, *BUDGETS),
    "bits": ("plan",),
    **dict.fromkeys(ONE_PHASE, ("phases",)),
    **dict.fromkeys(_IMAGE_STEPS, ("preprocess",)),
}
_CALIBRATION = {"calib", "calib_split", "holdout"}
_RIVALS = (*CLASHES, ("exact", "momentum"), ("granularity", "group_size"), ("epochs", "steps"))


def with_config(model: str | None, flags: dict[str, Any], sections: tuple[str, ...]) -> tuple[str, dict[str, Any]]:
    """The model, and the options: flags first, then the config if it describes this model.

    `flags` names every option that the command takes, with None for those that were not given.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    file = find_config(Path())
    if file is None:
        if model is None:
            raise InputError(f"Name a MODEL, or run this in a folder with a {CONFIG_NAME}.")
        return model, given
    config = read_config(file)
    relation = "same" if model is None else _relation(model, config)
    if relation == "other":
        return model or "", given
    ignored = _beaten(given, config) | set(_MENDING if relation == "derived" else ())
    if "data" in given and "calib" not in flags:  # nothing calibrates here, so all of the new data is scored
        ignored.add("holdout")
    configured = config.options("model", *(section for section in sections if section != "gates"))
    if "floors" in config.options("gates"):
        configured["floors"] = config.options("gates")["floors"]
    defaults = {name: value for name, value in configured.items() if name in flags and name not in ignored}
    if "gates" in sections:
        defaults["gates"] = _gates(config, given)
    if "arch_args" in given:
        given["arch_args"] = defaults.get("arch_args", {}) | parse_arguments(given["arch_args"])
    return model or config.model, defaults | given


def _gates(config: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The gates that a single command applies. A flag replaces the gate of its name."""
    gates, known = config.options("gates"), option_names(ModelGates)
    if others := [name for name in ("backends", "devices", "baseline") if gates.get(name)]:
        warn(f"Only modeltool run checks {' and '.join(others)} under [gates] in '{config.file}'.")
    return {name: limit for name, limit in gates.items() if name in known and name not in given}


def _beaten(given: dict[str, Any], config: Config) -> set[str]:
    """The config's settings that the flags replace or contradict."""
    on = {name for name, value in given.items() if value is not False}
    beaten = {name for flag in on for name in _REPLACES.get(flag, ())}
    beaten |= {second for pair in _RIVALS for first, second in (pair, pair[::-1]) if first in on}
    if on & _CALIBRATION and not config.options("data").keys() & _CALIBRATION:
        beaten.add("weights_only")  # which stood in for the missing calibration data
    target = TARGETS[given.get("target") or config.options("quantize").get("target", USUAL_TARGET)]
    if given.get("bits") == 16 or ("target" in given and not target.is_integer):
        beaten |= {*INTEGER_ONLY, "target"}
    elif not target.is_integer and not on.isdisjoint(INTEGER_ONLY):
        beaten.add("target")
    by_suffix = named_by(given.get("output"))
    kind = format_named(given["format"]) if "format" in given else by_suffix
    if kind is not None and kind.basis is Basis.MODULE:
        beaten |= {*GRAPH_ONLY, "target", "format"}
    return beaten | ({"format"} if by_suffix else set())


def _relation(model: str, config: Config) -> str:

    own = Path(config.model)
    if model == config.model or (own.exists() and Path(model).exists() and own.samefile(model)):
        return "same"
    manifest = own_manifest(model)
    is_derived = manifest is not None and (sha256(own) if own.exists() else config.model) in manifest.origins
    return "derived" if is_derived else "other"
