"""Results of stages, kept by a key of everything that they depend on.

An entry is a folder of files and an index of their digests. It appears by one rename, and is checked when it is
read, so neither a kill, a full disk nor a second run can make a wrong one count.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ConfigDict, TypeAdapter

from modeltool.core.files import scratch_folder, sha256
from modeltool.core.messages import collect_warnings, logger, warn
from modeltool.core.model import Model, digest
from modeltool.core.report import plain
from modeltool.driver import keys
from modeltool.load.data.dataset import Data
from modeltool.options.settings import Settings
from modeltool.stages.artifact import Artifact, Stage
from modeltool.stages.score import EvalReport, eval_report, evaluation_from, stored_columns
from modeltool.stages.source.job import Job
from modeltool.stages.source.saving import restored
from modeltool.verify.evaluate import Evaluation

_INDEX, _MODEL, _REST = "index.json", "model", "rest"
_ENTRIES_A_STAGE = 4


class StageCache:
    """The cache of one run. Without a `folder` it keeps nothing, and only knows the digests of the inputs."""

    def __init__(self, folder: Path | None, job: Job, settings: Settings, code: keys.UserCode, near: Path, device: str):
        self.folder, self.settings, self.code, self.near = folder, settings, code, near
        self.work, self.reused = Path(), list[str]()  # the driver names a scratch folder to work in
        self.data_digest, self.calib_digest = keys.data_digest(job.data), keys.data_digest(job.calib)
        model, tokenizer = settings.model, job.model.inputs.tokenizer_folder
        self._common = digest(keys.environment(), code.digest(), device, model.arch_args, model.outputs)
        # What reaches the model depends on the options, and on the model's own record of its inputs.
        files = sha256(Path(tokenizer)) if tokenizer and Path(tokenizer).exists() else None
        normalisations = job.calib.normalisations if job.calib else ()
        self._reading = digest(replace(settings.data, workers=None), job.model.inputs, files, normalisations)

    def stages(
        self, name: str, artifact: Artifact, stages: Sequence[Stage], run: Callable[..., tuple[Artifact, list[Any]]]
    ) -> tuple[Artifact, list[Any]]:
        """What `run` makes of the artifact with these stages. It is read from files, whether they are new or kept."""
        if self.folder is None or not all(stage.is_cached for stage in stages):
            return run(artifact, stages)
        roles = [part.indices for part in vars(artifact.samples).values()] if artifact.samples else None
        samples = (self.calib_digest, self._reading, roles) if any(stage.reads_samples for stage in stages) else None

        def compute(files: Path) -> list[Any]:
            made, reports = run(artifact, stages)
            if made.model is not artifact.model:
                made.model.save(files / _MODEL)
            torch.save({"stored_integers": made.stored_integers, "plan": made.plan}, files / _REST)
            return reports

        depends = artifact.model.digest(), samples, [(stage.name, stage.settings) for stage in stages]
        reports, files = self.entry(name, depends, [stage.report_type for stage in stages], compute)
        model = restored(files / _MODEL, artifact.model) if (files / _MODEL).exists() else artifact.model
        return replace(artifact, model=model, **torch.load(files / _REST)), reports

    def score(self, role: str, model: Model, data: Data, evaluate: Callable[[], Evaluation]) -> Evaluation:
        if self.folder is None:
            return evaluate()

        def compute(files: Path) -> list[EvalReport]:
            result = evaluate()
            np.savez(files / "columns.npz", allow_pickle=False, **stored_columns(result))
            return [eval_report(model, "", result)]

        samples = self.data_digest or self.calib_digest, data.label, data.indices, data.spec.preprocess, self._reading
        depends = model.digest(), samples, self.settings.score
        (report,), files = self.entry(f"score-{role}", depends, [EvalReport], compute)
        with np.load(files / "columns.npz") as stored:
            return evaluation_from(report, dict(stored), data, self.settings.score)

    def entry(
        self, name: str, depends: object, types: list[Any], compute: Callable[[Path], list[Any]]
    ) -> tuple[list[Any], Path]:
        """Fetch or compute values of these types, and the folder into which `compute` wrote their files."""
        files = self.work / name
        entry = self.folder and self.folder / f"{name}-{digest(self._common, depends)[:32]}"
        if entry is not None and (found := _fetch(entry, files, types, self.near)) is not None:
            logger.info("Reusing the stage '%s'", name)
            self.reused.append(name)
            return found, files
        logger.info("Running the stage '%s'", name)
        files.mkdir()
        with collect_warnings() as warnings:
            values = compute(files)
        if entry is not None:
            try:  # a stage may have imported more of the user's files than its key knew
                code = {os.path.relpath(path, self.near): sha256(path) for path in self.code.imported()}
                _store(entry, files, {"values": plain(values, keep_nan=True), "warnings": warnings, "code": code})
                _evict(entry.parent, name)
            except OSError as error:
                warn(f"The cache in '{entry.parent}' cannot be written ({error.strerror}), so nothing is kept.")
        return values, files


def _fetch(entry: Path, files: Path, types: list[Any], near: Path) -> list[Any] | None:
    if not entry.is_dir():
        return None
    try:
        # The copy is what gets checked, so another run may remove the entry at any time.
        shutil.copytree(entry, files)
        digests = json.loads((files / _INDEX).read_bytes())
        (files / _INDEX).unlink()
        if digests != _digests(files):
            raise ValueError("damaged")
        document = json.loads((files / "value.json").read_bytes())
        if any(sha256(near / name) != known for name, known in document["code"].items()):
            raise ValueError("outdated")
        config = ConfigDict(arbitrary_types_allowed=True)
        reader = TypeAdapter[Any](tuple[*(kind and kind | None for kind in types)], config=config)  # type: ignore[arg-type, misc]
        values = list(reader.validate_python(document["values"]))
        os.utime(entry)
    except (OSError, ValueError, KeyError, TypeError):
        for folder in (entry, files):
            shutil.rmtree(folder, ignore_errors=True)
        return None
    for text in document["warnings"]:
        warn(text)
    return values


def _digests(folder: Path) -> dict[str, str]:
    return {path.name: sha256(path) for path in sorted(folder.iterdir())}


def _store(entry: Path, files: Path, document: dict[str, Any]) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    if not any(entry.parent.iterdir()):  # only in a folder of our own
        (entry.parent / ".gitignore").write_text("*\n")
    with scratch_folder(entry.parent) as scratch:
        draft = shutil.copytree(files, scratch / "entry")
        (draft / "value.json").write_text(json.dumps(document))
        (draft / _INDEX).write_text(json.dumps(_digests(draft)))
        with contextlib.suppress(OSError):  # another run was quicker
            draft.rename(entry)


def _evict(folder: Path, stage: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        entries = sorted(folder.glob(f"{stage}-{'[0-9a-f]' * 32}"), key=lambda entry: entry.stat().st_mtime)
        for entry in entries[:-_ENTRIES_A_STAGE]:
            shutil.rmtree(entry, ignore_errors=True)
