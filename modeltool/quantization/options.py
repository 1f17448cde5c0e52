"""Which options of `quantize` go together for an ONNX model. All of this is checked before any work."""

from typing import Any

from modeltool.backends.deployed import can_be_timed
from modeltool.core.errors import InputError
from modeltool.options.declare import flag_of, pick
from modeltool.options.groups import CLASHES, INTEGER_ONLY, QuantizeOptions
from modeltool.quantization.plan import read_plan
from modeltool.quantization.policy import parse_override


def with_plan_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Fill in the options from the saved plan, if one is named, and turn `bits=16` into the fp16 target."""
    given = {name: value for name, value in options.items() if value is not None}
    if given.get("bits") == 16:
        given = {"target": "fp16"} | given | {"bits": None}
        if pick(QuantizeOptions, {"target": given["target"]}).deployment.is_integer:
            raise InputError(f"--bits 16 means float16, and --target {given['target']} is for integers. Leave one out.")
    return read_plan(given["plan"])[1] | given if "plan" in given else given


def precision_tag(options: QuantizeOptions) -> str:
    return f"{'int' if options.deployment.is_integer else 'fp'}{options.weight_bits}"


def _check_for_integers_alone(options: QuantizeOptions, has_calib: bool) -> None:
    for name in ("weights_only", "dynamic", "attention", "tune", "uint8_input"):
        if getattr(options, name):
            raise InputError(f"{flag_of(name)} does not go with --target {options.target}. Leave it out.")
    if not has_calib:
        raise InputError(f"--target {options.target} calibrates every tensor. Pass --calib, which needs no labels.")


def check_graph_options(options: QuantizeOptions, has_calib: bool) -> None:
    if options.max_kl:
        raise InputError(
            "--max-kl is for a generative model that becomes a folder for onnxruntime-genai. Leave it out."
        )
    if options.asymmetric or options.group_size or options.granularity not in (None, "channel"):
        raise InputError("Integer kernels need symmetric weights by channel. For other grids, pass --format pth.")
    for first, second in CLASHES:
        if getattr(options, first) and getattr(options, second):
            raise InputError(f"{flag_of(first)} does not go with {flag_of(second)}. Leave one out.")
    for text in options.override:
        parse_override(text)
    if not options.deployment.is_integer:
        if name := next((name for name in INTEGER_ONLY if getattr(options, name)), None):
            raise InputError(f"{flag_of(name)} is for integer models, not for --target fp16. Leave one out.")
    elif options.deployment.has_only_integers:
        _check_for_integers_alone(options, has_calib)
    elif options.activation_bits == 16 and (options.dynamic or not options.deployment.is_onnxruntime):
        raise InputError(
            "--activation-bits 16 is for static activations, with --target portable, x86-vnni, arm, litert-int8 or qnn."
        )
    if options.tune and (options.activation_bits == 16 or not can_be_timed(options.deployment)):
        raise InputError(
            f"--tune times int8 kernels on this machine, which has none for --target {options.target} at "
            f"{options.activation_bits} bits. Run it where the model will run, or leave it out."
        )
    if has_calib:
        return
    if options.has_budget or options.attention or options.uint8_input or options.tune:
        raise InputError(
            "A budget, --tune, --attention and --uint8-input need samples. Pass --calib; it needs no labels."
        )
    if not (options.weights_only or options.dynamic or options.plan or not options.deployment.is_integer):
        raise InputError(
            "An int8 model needs data to calibrate its activations. Pass --calib, which needs no labels, "
            "or do without it through --weights-only or --dynamic."
        )
