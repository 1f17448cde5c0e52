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
from modeltool.driver.publish import DESCRIPTION, claim_folder, companion
from modeltool.driver.run_folder import RECORDS, REPORTS, RunFolder
from modeltool.exporter.opsets import chosen_opset
from modeltool.formats.base import Basis, Format, Request
from modeltool.formats.table import (
    PLAIN,
    any_generates,
    format_for,
    format_named,
    request_for,
)
from modeltool.load.paths import stem
from modeltool.options.declare import pick
from modeltool.options.groups import GateOptions, QuantizeOptions
from modeltool.options.regime import PruneOptions
from modeltool.options.settings import GROUPS, Settings
from modeltool.quantization.options import precision_tag, with_plan_settings
from modeltool.stages.pipeline import Pipeline, quantized_format
from modeltool.stages.train import timed_context, training_context
from modeltool.verify.judging.limits import Limits, limits_of

DEFAULT_FOLDER, DEFAULT_CACHE = "modeltool-out", ".modeltool-cache"
_GROUPS = ("model", "data", "score", "filter", "recalibrate", "export", "quantize", "finetune", "verdict", "run")


@dataclass(frozen=True)
class Recipe:
    config: Config
    settings: Settings  # with the filters of [quantize], and the gates
    gates: Gates
    folder: Path
    cache: Path | None
    format: Format  # of the model that ships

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
        return self.folder / f"{stem(self.config.model)}{PLAIN[Basis.GRAPH].suffix}"

    @property
    def final_name(self) -> Path:
        name = stem(self.config.model)
        if any_generates(self.config.model):  # it is only judged, so its bits are not known
            name += f".{self.format.name}"
        elif self.config.is_enabled("quantize"):
            name += f".{precision_tag(self.settings.quantize)}"
        elif self.config.is_enabled("prune"):
            name += ".pruned"
        return self.folder / f"{name}{self.format.suffix}"

    @property
    def state_file(self) -> Path | None:
        """Where a killed run's training resumes from."""
        return self.cache and self.cache / f"{self.final_name.name}.training.state"

    @property
    def pruning_state_file(self) -> Path | None:
        return self.cache and self.cache / f"{self.final_name.name}.pruning.state"

    @property
    def required_backends(self) -> list[str]:
        of_devices = [f"{runtime}:{device}" for device in self.gates.devices for runtime in ("torch", "onnxruntime")]
        return parse_backends([*self.gates.backends, *of_devices])

    def limits(self) -> Limits:
        """The budgets and the gates that the judge knows. Where both set a limit, the stricter counts."""
        return replace(limits_of(self.settings), in_config=True, standing=())

    def pipeline(self) -> Pipeline:
        """The time limit of any training counts from this call."""
        config, settings, device = self.config, self.settings, self.device
        pruning = training = None
        if config.is_enabled("prune"):
            pruning = timed_context(settings.prune.minutes, device, self.pruning_state_file)
        if config.is_enabled("finetune"):
            training = training_context(settings, device, self.state_file)
        if pruning and training and training.deadline is not None:  # each of the two has its own minutes
            training = replace(training, deadline=training.deadline + 60 * settings.prune.minutes)
        return Pipeline(
            settings,
            self.format,
            device,
            recalibration=settings_for(config, "recalibrate") if config.is_enabled("recalibrate") else None,
            folding=settings_for(config, "absorb").filter if config.is_enabled("absorb") else None,
            quantizes=config.is_enabled("quantize"),
            pruning=pruning,
            training=training,
        )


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
    settings = replace(settings, gating=GateOptions(gates))
    if config.is_enabled("prune"):
        settings = replace(settings, prune=pick(PruneOptions, config.options("prune")))
    if not config.is_enabled("quantize"):
        settings = replace(settings, quantize=QuantizeOptions())
    for name in (settings.run.device, *gates.devices):
        parse_device(name)
    parse_backends(gates.backends)
    chosen_opset(settings.export)
    data, calib = (config.options("data").get(key) for key in ("data", "calib"))
    request = request_for(config.model, settings, calib=calib, data=data)
    for stage, verb in (("recalibrate", "recalibrate"), ("prune", "prune"), ("finetune", "train")):
        if config.is_enabled(stage) and not request.has_calib:
            raise InputError(f"'{config.file}' has nothing to {verb} on. Add calib = \"...\" under [data].")
    kind = _format_of(config, request)
    if kind.generates:
        _require_generative_config(config, gates, kind)
    for what, source in (
        ("The data", data),
        ("The calibration data", calib),
        ("The class list", settings.data.classes),
    ):
        _require_source(source, what)
    if names_python_file(settings.model.arch):
        _require_source(settings.model.arch, "The file")
    cache = Path(config.options("run").get("cache") or config.file.parent / DEFAULT_CACHE)
    recipe = Recipe(config, settings, gates, folder, cache if use_cache else None, kind)
    _claim_outputs(recipe)
    return recipe


def _format_of(config: Config, request: Request) -> Format:
    """A run ends in an exported model. One that generates text, and is exported already, is judged as it is."""
    if request.named and format_named(request.named).basis is Basis.MODULE:
        raise InputError(f"A run ends in an exported model. Remove format from '{config.file}'.")
    try:
        if config.is_enabled("quantize"):
            return quantized_format(request, (Basis.GRAPH, Basis.DECODER), config.is_enabled("finetune"))
        return format_for(request, [Basis.DECODER if request.starts_from is Basis.DECODER else Basis.GRAPH])
    except InputError as error:
        raise InputError(f"In '{config.file}', where each flag is a key: {error}") from error


def _require_generative_config(config: Config, gates: Gates, kind: Format) -> None:
    unfit = [f"[{stage}]" for stage in ("recalibrate", "prune", "finetune") if config.is_enabled(stage)]
    if gates.baseline and not gates.baseline.endswith(".json"):
        unfit.append("A baseline that is no report.json")
    unfit += [gate for gate in ("backends", "devices", "max_parity_error") if getattr(gates, gate)]
    if unfit:
        raise InputError(f"{unfit[0]} does not apply to {kind.title}. Remove it from '{config.file}'.")


def _claim_outputs(recipe: Recipe) -> None:
    """Refuse, before any work, a folder in which the run would have to replace an input or somebody else's file."""
    models = set() if recipe.format.generates else {recipe.float_name}
    if recipe.format.is_folder:
        claim_folder(recipe.final_name, recipe.format.files)
    else:
        models.add(recipe.final_name)
    saved = recipe.settings.quantize.save_plan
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
