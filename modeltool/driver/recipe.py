"""A config turned into everything that a run needs to know, checked as far as that takes no work."""

import glob
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modeltool.backends.table import parse_backends
from modeltool.core.devices import parse_device
from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, check_output, existing
from modeltool.core.usercode import names_python_file
from modeltool.driver.config import Config, Gates, RunOptions, is_path
from modeltool.exporter.opsets import chosen_opset
from modeltool.load.paths import stem
from modeltool.options.declare import pick
from modeltool.options.keywords import FinetuneKeywords
from modeltool.options.settings import GROUPS, Settings
from modeltool.quantization.options import check_graph_options, precision_tag, with_plan_settings
from modeltool.stages.finetune import require_trainable_graph

DEFAULT_FOLDER, DEFAULT_CACHE = "modeltool-out", ".modeltool-cache"
_MODEL_SUFFIXES = (".onnx", ".onnx.data", ".rejected.onnx", ".rejected.onnx.data", ".previous.onnx")
_REPORTS = ("plan.json", "report.json", "report.html", "report.md", "junit.xml", "manifest.json", "history.csv",
            "training.csv")  # fmt: skip


@dataclass(frozen=True)
class Recipe:
    config: Config
    settings: Settings  # with the filters of [quantize]
    gates: Gates
    folder: Path
    cache: Path | None
    device: str
    thumbnails: bool

    @property
    def data(self) -> str | None:
        return self.config.options("data").get("data")

    @property
    def calib(self) -> str | None:
        return self.config.options("data").get("calib")

    @property
    def float_name(self) -> str:
        return f"{stem(self.config.model)}.onnx"

    @property
    def final_name(self) -> str:
        tag = f".{precision_tag(self.settings.quantize)}" if self.config.is_enabled("quantize") else ""
        return f"{stem(self.config.model)}{tag}.onnx"

    def earlier_models(self) -> list[Path]:
        """The deployable files of this model that stand in the folder, at any precision."""
        name = re.compile(rf"{re.escape(stem(self.config.model))}(\.(int|fp)\d+)?\.onnx")
        return sorted(path for path in self.folder.glob("*.onnx") if name.fullmatch(path.name))

    def outputs(self) -> list[Path]:
        """Every file that a run may write, move or remove."""
        own = {self.folder / self.float_name, self.folder / self.final_name}
        paths = {model.with_suffix(suffix) for model in own for suffix in _MODEL_SUFFIXES}
        paths |= {source for model in self.earlier_models() for source in (model, model.with_suffix(".previous.onnx"))}
        paths |= {self.folder / name for name in _REPORTS}
        saved = self.settings.quantize.save_plan
        is_usual = not saved or Path(saved).resolve() == (self.folder / "plan.json").resolve()
        return sorted(paths) + ([] if is_usual else [Path(str(saved))])

    @property
    def required_backends(self) -> list[str]:
        of_devices = [f"{runtime}:{device}" for device in self.gates.devices for runtime in ("torch", "onnxruntime")]
        return parse_backends([*self.gates.backends, *of_devices])


def settings_for(config: Config, stage: str) -> Settings:
    options = with_plan_settings(config.options("model", "data", "eval", "export", "finetune", stage))
    return Settings(**{name: pick(GROUPS[name], options) for name in (*FinetuneKeywords.groups, "recalibrate")})  # type: ignore[attr-defined]


def read_recipe(config: Config, output: PathLike | None, device: str | None, use_cache: bool) -> Recipe:
    own, gates = pick(RunOptions, config.options("run")), pick(Gates, config.options("gates"))
    settings = settings_for(config, "quantize")
    if gates.max_metric_loss is None:
        gates = replace(gates, max_metric_loss=settings.quantize.max_metric_loss)
    recipe = Recipe(
        config=config,
        settings=settings,
        gates=gates,
        folder=Path(output or own.output or config.file.parent / DEFAULT_FOLDER),
        cache=Path(own.cache or config.file.parent / DEFAULT_CACHE) if use_cache else None,
        device=device or own.device,
        thumbnails=own.thumbnails,
    )
    for name in (recipe.device, *gates.devices):
        parse_device(name)
    parse_backends(gates.backends)
    chosen_opset(recipe.settings.export)
    data = recipe.settings.data
    has_calib = bool(recipe.calib or data.holdout or data.calib_split)
    if config.is_enabled("quantize"):
        if recipe.settings.quantize.format == "pth":
            raise InputError(f"A run ends in an ONNX file. Remove format from '{config.file}'.")
        try:
            check_graph_options(recipe.settings.quantize, has_calib)
        except InputError as error:
            raise InputError(f"In '{config.file}', where each flag is a key: {error}") from error
    if config.is_enabled("recalibrate") and not has_calib:
        raise InputError(f"'{config.file}' has nothing to recalibrate on. Add calib = \"...\" under [data].")
    if config.is_enabled("finetune") and not has_calib:
        raise InputError(f"'{config.file}' has nothing to train on. Add calib = \"...\" under [data].")
    if config.is_enabled("finetune") and config.is_enabled("quantize"):
        require_trainable_graph(settings, has_calib)
    inputs = {"The model": config.model, "The data": recipe.data, "The calibration data": recipe.calib}
    for what, source in (*inputs.items(), ("The class list", data.classes)):
        _require_source(source, what)
    if names_python_file(recipe.settings.model.arch):
        _require_source(recipe.settings.model.arch, "The file")
    for path in recipe.outputs():
        check_output(path)
    return recipe


def _require_source(source: Any, what: str) -> None:
    if names_python_file(source):
        existing(source.rpartition(":")[0], what)
    elif source and is_path(source) and not glob.has_magic(source) and "{" not in source:
        existing(source, what)
