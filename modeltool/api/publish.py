"""Moving a finished run into its folder."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from modeltool.core.files import move_into_place, sha256, write_text
from modeltool.driver.recipe import Recipe
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.onnxfile.read import external_files
from modeltool.reports.history import with_row
from modeltool.reports.html import run_html
from modeltool.reports.junit import run_junit
from modeltool.reports.pipeline import run_markdown
from modeltool.reports.run_report import RunReport
from modeltool.training.log import log_csv

RUN_MANIFEST_VERSION = 1


def publish(
    report: RunReport, recipe: Recipe, floating: OnnxModel, final: OnnxModel, facts: dict[str, Any], draft: Path
) -> RunReport:
    """Move the models and reports into the run's folder. They are written to `draft` first, to leave only renames.

    The deployable names are cleared first and filled last. So whenever one exists, the reports beside it are its
    own. A model that failed is named *.rejected.onnx, and those of earlier runs, at any precision, step aside as
    *.previous.onnx.
    """
    folder, names = recipe.folder, {model.label: _name(model.label, report.passed) for model in (floating, final)}
    for model in {floating, final}:
        assert model.path is not None
        if external_files(model.ir_model):  # the file refers to its data by name
            model.save(draft / names[model.label])
        else:
            model.path.replace(draft / names[model.label])
    assert final.path is not None
    plan = final.path.with_name("plan.json")
    plan_text = plan.read_text() if plan.exists() else None
    if plan_text:
        write_text(draft / "plan.json", plan_text)
    if report.finetune:
        write_text(draft / "training.csv", log_csv(report.finetune))
    report = replace(
        report,
        folder=folder,
        output=folder / names[final.label],
        export=report.export and replace(report.export, output=folder / names[floating.label]),
        quantize=report.quantize
        and replace(
            report.quantize, output=folder / names[final.label], plan=folder / "plan.json" if plan_text else None
        ),
    )
    write_text(draft / "report.json", json.dumps(report.to_dict(), indent=2) + "\n")
    for name, render in (("report.html", run_html), ("report.md", run_markdown), ("junit.xml", run_junit)):
        write_text(draft / name, render(report))
    outputs = {path.name: sha256(path) for path in sorted(draft.iterdir())}
    manifest = {
        "version": RUN_MANIFEST_VERSION,
        "passed": report.passed,
        "model": report.output.name,
        **facts,
        "outputs": outputs,
    }
    write_text(draft / "manifest.json", json.dumps(manifest, indent=2, default=str) + "\n")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        write_text(draft / "history.csv", with_row(folder / "history.csv", report, outputs[report.output.name]))
        _clear(folder, list(names), report.passed)
        for earlier in [] if report.passed else recipe.earlier_models():
            earlier.replace(earlier.with_suffix(".previous.onnx"))
        for path in sorted(draft.iterdir(), key=lambda path: (path.suffix == ".onnx", path.name == report.output.name)):
            move_into_place(path, folder / path.name)
    if plan_text and recipe.settings.quantize.save_plan:
        write_text(Path(recipe.settings.quantize.save_plan), plan_text)
    return report


def _name(deployable: str, passed: bool) -> str:
    return deployable if passed else str(Path(deployable).with_suffix(".rejected.onnx"))


def _clear(folder: Path, deployable: list[str], passed: bool) -> None:
    for path in (folder / name for name in deployable):
        previous = path.with_suffix(".previous.onnx")
        if path.exists():
            path.replace(previous)
        for stale in (
            path.with_suffix(".rejected.onnx"),
            path.with_suffix(".rejected.onnx.data"),
            *[previous] * passed,
        ):
            stale.unlink(missing_ok=True)
    for name in ("plan.json", "training.csv"):
        (folder / name).unlink(missing_ok=True)
