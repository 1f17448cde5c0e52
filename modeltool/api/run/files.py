"""The files of a finished run: its models under the names that they earned, and the reports on them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from modeltool.core.files import sha256, sha256_of_all
from modeltool.driver.drive import Outcome
from modeltool.driver.ownership import is_ours, listed_in
from modeltool.driver.recipe import Recipe
from modeltool.driver.run_folder import RunFolder
from modeltool.reports.history import with_row
from modeltool.reports.html import run_html
from modeltool.reports.junit import run_junit
from modeltool.reports.pipeline import run_markdown
from modeltool.reports.run_report import RunReport
from modeltool.training.log import log_csv


def publish_run(
    report: RunReport, outcome: Outcome, recipe: Recipe, folder: RunFolder, facts: dict[str, Any]
) -> RunReport:
    """The models are moved in last, so whenever one has a deployable name, the reports beside it are its own."""
    draft, plan, passed = outcome.draft, outcome.artifact.plan, report.passed
    final = draft.name_of(recipe.final_name, passed)
    plan_file = draft.add_text(folder.path / "plan.json", plan) if plan else None
    if report.finetune:
        draft.add_text(folder.path / "training.csv", log_csv(report.finetune))
    report = replace(
        report,
        output=final,
        export=report.export and replace(report.export, output=draft.name_of(recipe.float_name, passed)),
        quantize=report.quantize and replace(report.quantize, output=final, plan=plan_file),
        generation=report.generation and replace(report.generation, output=final),
    )
    draft.add_text(folder.path / "report.json", json.dumps(report.to_dict(), indent=2) + "\n")
    for name, render in (("report.html", run_html), ("report.md", run_markdown), ("junit.xml", run_junit)):
        draft.add_text(folder.path / name, render(report))
    outputs = dict(sorted((name.name, _digest(file)) for file, name in draft.files(passed).items()))
    draft.add_text(folder.path / "manifest.json", folder.manifest(passed, final.name, **facts, outputs=outputs))
    if plan and (saved := recipe.settings.quantize.save_plan):
        draft.add_text(Path(saved), plan)
    with folder.lock():
        draft.add_text(folder.path / "history.csv", with_row(folder.path / "history.csv", report, outputs[final.name]))
        for stale in (folder.path / name for name in ("plan.json", "training.csv") if name not in outputs):
            if is_ours(stale):
                stale.unlink()
        draft.publish(passed)
    return report


def _digest(output: Path) -> str:
    return sha256_of_all(output, listed_in(output)) if output.is_dir() else sha256(output)
