"""`modeltool init`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import tomlkit

from modeltool.core.errors import InputError
from modeltool.core.files import PathLike, check_output, write_text
from modeltool.core.report import Report, plain, with_warnings
from modeltool.core.targets import TARGETS, USUAL_TARGET
from modeltool.core.usercode import names_python_file, parse_arguments
from modeltool.driver.config import CONFIG_NAME, CONFIG_VERSION, is_path
from modeltool.load.paths import is_named
from modeltool.options.declare import option_names, pick
from modeltool.options.groups import DataOptions, ModelOptions, PrecisionOptions
from modeltool.options.keywords import ModelAndDataKeywords
from modeltool.options.settings import parse_settings
from modeltool.stages.export import require_float
from modeltool.stages.source.job import Job, open_job

_PATH_KEYS = ("path", "data", "calib", "classes", "labels", "tokenizer")
_MOST_HELD_OUT = 250


@dataclass(frozen=True, kw_only=True)
class InitReport(Report):
    """The config that `init` wrote."""

    output: Path
    text: str


@with_warnings
def init(
    model: PathLike,
    *,
    data: PathLike | None = None,
    calib: PathLike | None = None,
    output: PathLike | None = None,
    force: bool = False,
    target: str | None = None,
    **options: Unpack[ModelAndDataKeywords],
) -> InitReport:
    """Write a modeltool.toml for the model, after checking that it and the data load.

    `target` is where the model will run, as for `quantize`.
    """
    path = check_output(Path(output or CONFIG_NAME), [model, data, calib])
    if path.exists() and not force:
        raise InputError(f"'{path}' exists already. Pass --force to replace it.")
    if not all(is_named(source) for source in (model, data, calib) if source is not None) or any(
        map(callable, options.values())
    ):
        raise InputError("A config can only name files. Pass paths, and code as file.py:name.")
    settings = parse_settings(options, ModelAndDataKeywords)
    deployment = pick(PrecisionOptions, {"target": target})
    job = open_job(model, settings, data, calib)
    require_float(job.model)
    if not job.model.inputs.tensors:
        raise InputError(f"The input shape of '{model}' is not known. Pass --input-shape 1x3x224x224, or --data.")
    given = {name: value for name, value in options.items() if value is not None}
    about_model = {"path": model} | {
        name: settings.model.arch_args if name == "arch_args" else given[name]
        for name in option_names(ModelOptions)
        if name in given
    }
    about_data = {"data": data, "calib": calib} | {
        name: plain(getattr(settings.data, name)) for name in option_names(DataOptions) if name in given
    }
    is_labelled = job.data is not None and job.data.first().targets is not None
    if job.data is not None and job.calib is None and not is_labelled:
        about_data |= {"data": None, "calib": data}
    elif job.data is not None and job.calib is None and (split := getattr(job.data.source, "calib_split", None)):
        about_data |= {"calib_split": split, "calib_limit": settings.data.calib_limit or _MOST_HELD_OUT}
    elif job.data is not None and job.calib is None and (job.data.size or 0) >= 10:
        about_data["holdout"] = min(_MOST_HELD_OUT, (job.data.size or 0) // 4)
    calibrates = job.calib is not None or any(map(about_data.get, ("calib", "calib_split", "holdout")))
    sections = _lines(about_model, path.parent), _lines(about_data, path.parent)
    text = _text(job, *sections, _quantize_lines(deployment.target, calibrates), calibrates, is_labelled)
    write_text(path, text)
    return InitReport(output=path, text=text)


def _quantize_lines(target: str, calibrates: bool) -> list[str]:
    lines = [f'target = "{target}"  # where the model will run'] if target != USUAL_TARGET else []
    if calibrates or not TARGETS[target].is_integer:
        return lines
    if TARGETS[target].has_only_integers:
        raise InputError(f"--target {target} calibrates every tensor. Pass --calib, which needs no labels.")
    return [*lines, "weights_only = true  # smaller, but no faster; remove this line once calib is set"]


def _text(job: Job, model: list[str], data: list[str], quantize: list[str], calibrates: bool, is_labelled: bool) -> str:
    inputs = job.model.inputs
    facts = [
        ", ".join(architecture.name for architecture in job.model.manifest.architectures),
        ", ".join(map(str, inputs.tensors)),
    ]
    lines = [
        "# Run it with: modeltool run. Paths are relative to this file.",
        f"version = {CONFIG_VERSION}",
        "",
        f"[model]  # {' '.join('; '.join(filter(None, facts)).split())}",
        *model,
        "",
        "[data]" + (f"  # {' '.join(str(inputs.preprocess).split())}" if inputs.preprocess else ""),
        *data,
        *(() if is_labelled else ['# data = "val"  # labelled samples to score']),
        *(() if calibrates else ['# calib = "calib"  # 100 to 500 other samples, which need no labels']),
        "",
        "[quantize]",
        *quantize,
        '# effort = "best"  # slower to make, and more faithful',
        "# min_agreement = 98  # search for the cheapest mix of precisions that keeps this share of the decisions",
        "",
        "[gates]  # a run exits 1 if the model loses more than a point on its task, or if one of these fails",
        "# max_drop = 2  # allow another loss, in the units of the metric",
        "# min_speedup = 1.2",
        "# max_size_mb = 25",
    ]
    return "\n".join(lines) + "\n"


def _lines(settings: dict[str, Any], folder: Path) -> list[str]:
    lines = []
    for key, value in settings.items():
        if value is not None:
            is_file = (key in _PATH_KEYS and is_path(os.fspath(value))) or names_python_file(value)
            value = _as_seen_from(folder, Path(value).expanduser()) if is_file else value
            try:
                lines += tomlkit.dumps({key: _inline(value)}).splitlines()
            except ValueError as error:  # TOML has no null
                pairs = [f"{name}={item!r}" for name, item in settings[key].items()] if key == "arch_args" else []
                if not pairs or parse_arguments(pairs) != value:
                    raise InputError(f"A config cannot hold this {key}. Use a factory.") from error
                lines += tomlkit.dumps({key: pairs}).splitlines()
    return lines


def _inline(value: Any) -> Any:
    table = tomlkit.inline_table()
    table.update(value if isinstance(value, dict) else {})
    return table if isinstance(value, dict) else value


def _as_seen_from(folder: Path, path: Path) -> str:
    is_elsewhere = path.is_absolute() and not path.is_relative_to(folder.absolute())
    return (path if is_elsewhere else Path(os.path.relpath(path, folder))).as_posix()
