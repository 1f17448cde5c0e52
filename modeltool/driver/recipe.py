"""A config turned into everything that a run needs to know, checked as far as that takes no work."""

import glob
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modeltool.backends.table import parse_backends
from modeltool.core.devices import parse_device
from modeltool.core.errors import InputError
from modeltool.core.files import check_output, existing, note_inputs
from modeltool.core.usercode import names_python_file
from modeltool.driver.config import Config, Gates, find_config, is_path, read_config
from modeltool.driver.ownership import require_ours
from modeltool.driver.publish import DESCRIPTION, companion, output_folder
from modeltool.driver.run_folder import RECORDS, REPORTS, RunFolder
from modeltool.exporter.opsets import chosen_opset
from modeltool.load.generative import GENAI_CONFIG, becomes_folder, is_genai
from modeltool.load.paths import stem
from modeltool.options.declare import pick
from modeltool.options.groups import GateOptions, QuantizeOptions
from modeltool.options.settings import GROUPS, Settings
from modeltool.quantization.options import check_graph_options, ending, with_plan_settings
from modeltool.stages.artifact import Stage
from modeltool.stages.end_to_end import end_to_end
from modeltool.stages.export import export
from modeltool.stages.fold import fold
from modeltool.stages.litert import write_litert
from modeltool.stages.package import package
from modeltool.stages.quantize_onnx import quantize
from modeltool.stages.recalibrate import recalibrate
from modeltool.stages.train import require_trainable_graph, train_checkpoint, train_graph, training_context
from modeltool.verify.judging.limits import Limits, limits_of

DEFAULT_FOLDER, DEFAULT_CACHE = "modeltool-out", ".modeltool-cache"
_GROUPS = ("model", "data", "score", "filter", "recalibrate", "export", "quantize", "finetune", "verdict", "run")


@dataclass(frozen=True)
class Recipe:
    config: Config
    settings: Settings  # with the filters of [quantize]
    gates: Gates
    folder: Path
    cache: Path | None
    is_generative: bool = False  # the result is a folder for onnxruntime-genai

    @property
    def data(self) -> str | None:
        return self.config.options("data").get("data")

    @property
    def calib(self) -> str | None:
        return self.config.options("data").get("calib")

    @property
    def device(self) -> str:
        return self.settings.run.device

    @property
    def float_name(self) -> Path:
        return self.folder / f"{stem(self.config.model)}.onnx"

    @property
    def final_name(self) -> Path:
        if self.is_generative:
            tag = "genai" if is_genai(self.config.model) else f"int{self.settings.quantize.weight_bits}"
            return self.folder / f"{stem(self.config.model)}.{tag}"
        is_quantized = self.config.is_enabled("quantize")
        return (
            self.folder / f"{stem(self.config.model)}{ending(self.settings.quantize)}"
            if is_quantized
            else self.float_name
        )

    @property
    def state_file(self) -> Path | None:
        """Where a killed run's training resumes from."""
        return self.cache and self.cache / f"{self.final_name.name}.training.state"

    @property
    def required_backends(self) -> list[str]:
        of_devices = [f"{runtime}:{device}" for device in self.gates.devices for runtime in ("torch", "onnxruntime")]
        return parse_backends([*self.gates.backends, *of_devices])

    def limits(self) -> Limits:
        """The budgets and the gates that the judge knows. Where both set a limit, the stricter counts."""
        budgets = self.settings.quantize if self.config.is_enabled("quantize") else QuantizeOptions()
        settings = replace(self.settings, quantize=budgets, gating=GateOptions(self.gates))
        return replace(limits_of(settings), in_config=True)

    def stages(self) -> list[Stage]:
        config, settings, device = self.config, self.settings, self.device
        trains, quantizes = config.is_enabled("finetune"), config.is_enabled("quantize")
        context = training_context(settings, device, self.state_file) if trains else None
        stages = [
            config.is_enabled("recalibrate") and recalibrate(settings_for(config, "recalibrate"), device),
            context and not quantizes and train_checkpoint(settings, context),
            config.is_enabled("absorb") and replace(fold(settings_for(config, "absorb").filter), cached_with="export"),
            export(settings.export),
            quantizes and quantize(settings, device, trains),
            context and quantizes and train_graph(settings, context),
            quantizes and package(settings),
            quantizes and settings.quantize.deployment.model_format == "tflite" and write_litert(),
            *end_to_end(settings),
        ]
        return [stage for stage in stages if isinstance(stage, Stage)]


def settings_for(config: Config, stage: str, **flags: Any) -> Settings:
    options = with_plan_settings(config.options("model", "data", "eval", "export", "finetune", "run", stage))
    options |= {"floors": config.options("gates").get("floors")}
    options |= {name: flag for name, flag in flags.items() if flag is not None}
    return Settings(**{name: pick(GROUPS[name], options) for name in _GROUPS})


def folder_of(given: Any, output: Any) -> RunFolder:
    """The folder of a run, as far as it can be told. A config that cannot be read still has one."""
    try:
        config = read_config(given, is_checked=False)
    except InputError:
        file = Path(given or ".")
        file = (find_config(file) or file / "modeltool.toml") if file.is_dir() else file
        return RunFolder(Path(output or file.parent / DEFAULT_FOLDER), file.name, None)
    values = (value for section in config.sections.values() for value in section.values())
    note_inputs(
        value for value in values if isinstance(value, str) and value != config.options("quantize").get("save_plan")
    )
    folder = output or str(config.options("run").get("output") or config.file.parent / DEFAULT_FOLDER)
    model = config.sections.get("model", {}).get("path")
    return RunFolder(Path(folder), config.file.name, stem(model) if isinstance(model, str) else None)


def read_recipe(config: Config, folder: Path, use_cache: bool, **flags: Any) -> Recipe:
    gates, settings = pick(Gates, config.options("gates")), settings_for(config, "quantize", **flags)
    cache = Path(config.options("run").get("cache") or config.file.parent / DEFAULT_CACHE)
    recipe = Recipe(config, settings, gates, folder, cache if use_cache else None)
    for name in (recipe.device, *gates.devices):
        parse_device(name)
    parse_backends(gates.backends)
    chosen_opset(settings.export)
    end_to_end(settings)
    has_calib = bool(recipe.calib or settings.data.holdout or settings.data.calib_split)
    quantizes = config.is_enabled("quantize")
    if is_genai(config.model) or (quantizes and has_calib and becomes_folder(config.model, settings.quantize.format)):
        unfit = [f"[{stage}]" for stage in ("recalibrate", "finetune") if config.is_enabled(stage)]
        unfit += ["end_to_end"] * settings.export.end_to_end
        unfit += ["A baseline that is no report.json"] * bool(gates.baseline and not gates.baseline.endswith(".json"))
        if unfit := unfit + [gate for gate in ("backends", "devices", "max_parity_error") if getattr(gates, gate)]:
            raise InputError(
                f"{unfit[0]} does not apply to a model in onnxruntime-genai. Remove it from '{config.file}'."
            )
        recipe = replace(recipe, cache=None, is_generative=True)
    elif quantizes:
        if settings.quantize.format not in (None, "onnx"):
            raise InputError(f"A run ends in an ONNX file. Remove format from '{config.file}'.")
        try:
            check_graph_options(settings.quantize, has_calib)
        except InputError as error:
            raise InputError(f"In '{config.file}', where each flag is a key: {error}") from error
    for stage, verb in (("recalibrate", "recalibrate"), ("finetune", "train")):
        if config.is_enabled(stage) and not has_calib:
            raise InputError(f"'{config.file}' has nothing to {verb} on. Add calib = \"...\" under [data].")
    if config.is_enabled("finetune") and config.is_enabled("quantize"):
        require_trainable_graph(settings)
    inputs = {"The model": config.model, "The data": recipe.data, "The calibration data": recipe.calib}
    for what, source in (*inputs.items(), ("The class list", settings.data.classes)):
        _require_source(source, what)
    if names_python_file(settings.model.arch):
        _require_source(settings.model.arch, "The file")
    _claim_outputs(recipe)
    return recipe


def _claim_outputs(recipe: Recipe) -> None:
    """Refuse, before any work, a folder in which the run would have to replace an input or somebody else's file."""
    models, saved = {recipe.float_name, recipe.final_name}, recipe.settings.quantize.save_plan
    if recipe.is_generative:
        output_folder(recipe.final_name, [GENAI_CONFIG])
        models = set()
    unused = {
        "plan.json": not recipe.config.is_enabled("quantize"),
        "training.csv": not recipe.config.is_enabled("finetune"),
    }
    for path in (*models, *(recipe.folder / name for name in (*REPORTS, *RECORDS) if not unused.get(name))):
        require_ours(check_output(path))
    for model in models:
        companion(model, DESCRIPTION)
        check_output(model.with_suffix(f".rejected{model.suffix}"))
    if saved and Path(saved).resolve() != (recipe.folder / "plan.json").resolve():
        check_output(Path(saved))


def _require_source(source: Any, what: str) -> None:
    if names_python_file(source):
        existing(source.rpartition(":")[0], what)
    elif source and is_path(source) and not glob.has_magic(source) and "{" not in source:
        existing(source, what)
