"""modeltool.toml: reading it, and checking all of it before any work."""

import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modeltool.core.errors import InputError, nearest
from modeltool.core.files import PathLike, existing, read_text
from modeltool.core.usercode import names_module, names_python_file, parse_arguments
from modeltool.options.declare import Finite, Names, check_names, option_names, pick
from modeltool.options.groups import (
    DataOptions,
    ExportOptions,
    Filter,
    FloorOptions,
    ModelGates,
    ModelOptions,
    QuantizeOptions,
    RecalibrateOptions,
    RunOptions,
    ScoreOptions,
)
from modeltool.options.regime import FinetuneOptions, PruneOptions

CONFIG_VERSION = 1
CONFIG_NAME = "modeltool.toml"


@dataclass(frozen=True)
class Gates(ModelGates, FloorOptions):
    """All of [gates]. Those that are declared here need the other backends and the baseline, which only `run` has."""

    backends: Names = ()
    devices: Names = ()
    baseline: str | None = None
    max_accuracy_regression: Finite = 0.5
    max_class_regression: Finite | None = None
    max_fidelity_regression: Finite = 1.0
    max_size_regression: Finite = 5.0


@dataclass(frozen=True)
class _ModelSource:
    path: str | None = None


@dataclass(frozen=True)
class _DataSources:
    data: str | None = None
    calib: str | None = None


@dataclass(frozen=True)
class _Switch:
    enabled: bool = True


@dataclass(frozen=True)
class _Cache:
    cache: str | None = None


SECTIONS: dict[str, tuple[Any, ...]] = {
    "model": (_ModelSource, ModelOptions),
    "data": (_DataSources, DataOptions),
    "eval": (ScoreOptions,),
    "recalibrate": (_Switch, RecalibrateOptions, Filter),
    "absorb": (_Switch, Filter),
    "export": (ExportOptions,),
    "quantize": (_Switch, QuantizeOptions, Filter),
    "finetune": (_Switch, FinetuneOptions),
    "prune": (_Switch, PruneOptions),
    "gates": (Gates,),
    "run": (RunOptions, _Cache),
}
_HOMES = {key: home for home, groups in reversed(SECTIONS.items()) for group in groups for key in option_names(group)}
_PATHS = {
    "model": ("path",),
    "data": ("data", "calib", "classes", "labels", "tokenizer"),
    "quantize": ("plan", "save_plan"),
    "gates": ("baseline",),
    "run": ("output", "cache"),
}
_CODE = {"model": ("arch",), "data": ("preprocess",), "eval": ("metric", "decode")}


@dataclass(frozen=True)
class Config:
    """A checked config: only what the file sets, with its paths made relative to the current folder."""

    file: Path
    sections: dict[str, dict[str, Any]]

    @property
    def model(self) -> str:
        return self.sections["model"]["path"]

    def options(self, *sections: str) -> dict[str, Any]:
        merged = {key: value for name in sections for key, value in self.sections.get(name, {}).items()}
        return {key: value for key, value in merged.items() if key not in ("path", "enabled")}

    def is_enabled(self, stage: str) -> bool:
        """Whether a stage runs. Those that fit the weights need a section, and the others run unless switched off."""
        return self.sections.get(stage, {"enabled": stage not in ("recalibrate", "prune", "finetune")}).get(
            "enabled", True
        )


def find_config(folder: Path) -> Path | None:
    if (folder / CONFIG_NAME).is_file():
        return folder / CONFIG_NAME
    project = folder / "pyproject.toml"
    return project if project.is_file() and "[tool.modeltool" in read_text(project) else None


def read_config(given: PathLike | None, is_checked: bool = True) -> Config:
    path = existing(given or ".", "The config")
    if path.is_dir() and (path := find_config(path)) is None:  # type: ignore[assignment]
        raise InputError(f"There is no {CONFIG_NAME} in '{given or '.'}'. Write one with: modeltool init MODEL")
    document = _parse(path)
    for table in ("tool", "modeltool") if path.name == "pyproject.toml" else ():
        document = document.get(table, {}) if isinstance(document, dict) else document
    if not isinstance(document, dict):
        raise InputError(f"'{path}' needs sections such as [tool.modeltool.model].")
    if (version := document.pop("version", CONFIG_VERSION)) not in (CONFIG_VERSION, str(CONFIG_VERSION)):
        raise InputError(f"'{path}' has version {version!r}, and this modeltool reads {CONFIG_VERSION}. Upgrade it.")
    for name, section in document.items():
        if is_checked or not isinstance(section, dict):
            _check_section(name, section, path)
    if is_checked and "path" not in document.get("model", {}):
        raise InputError(f"'{path}' names no model. Add path = \"model.pth\" under [model].")
    for keys, applies in ((_PATHS, is_path), (_CODE, names_python_file)):
        for name, section in document.items():
            for key in keys.get(name, ()):
                if isinstance(value := section.get(key), str) and applies(value):
                    section[key] = str(path.parent / os.path.expanduser(value.replace("\\", "/")))
    return Config(path, document)


def is_path(value: str) -> bool:
    return not value.startswith("hf:") and not names_module(value)


def _parse(path: Path) -> dict[str, Any]:
    text = read_text(path, 2**20)
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = " In a path, write / for \\." if "\\" in text else ""
        raise InputError(f"'{path}' is not valid TOML: {error}.{hint}") from error


def _check_section(name: str, section: Any, path: Path) -> None:
    if not isinstance(section, dict):
        home = _HOMES.get(name, "a section")
        fix = 'Write [model], then path = "...".' if name == "model" else f"Put it under [{home}]."
        raise InputError(f"'{name}' in '{path}' stands outside of any section. {fix}")
    if name not in SECTIONS:
        raise InputError(f"Unknown section [{name}] in '{path}'.{nearest(name, SECTIONS)}")
    place = f" under [{name}] in '{path}'"
    for key in section.keys() - {key for group in SECTIONS[name] for key in option_names(group)}:
        if key in _HOMES:
            raise InputError(f"'{key}'{place} belongs under [{_HOMES[key]}].")
    check_names(section, *SECTIONS[name], place=place)
    if isinstance(section.get("arch_args"), list):  # as on the command line, since TOML has no null
        section["arch_args"] = parse_arguments(section["arch_args"])
    for group in SECTIONS[name]:
        pick(group, section, place)
    if not isinstance(section.get("enabled", True), bool):
        raise InputError(f"'enabled'{place} must be true or false, without quotes.")
