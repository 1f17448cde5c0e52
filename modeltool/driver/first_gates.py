"""The gates that `init` writes: real ones, in the units of the model's own task."""

import numpy as np

from modeltool.load.data.dataset import Data
from modeltool.options.groups import ScoreOptions
from modeltool.stages.source.job import Job, runner_for
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.evaluate import task_of
from modeltool.verify.judging.meaning import meaning_of, observe
from modeltool.verify.judging.reference import Reference

_SAMPLES, _FEWEST_DECISIONS = 16, 10
_LABELS_READ = 256
_SHARE_OF_SPREAD = 0.02
_DROPS = {
    "segmentation": (2.0, "points of mIoU"),
    "ctc": (1.0, "points of word error rate"),
    "similarity": (1.0, "points of Spearman correlation"),
    "retrieval": (1.0, "points of mean reciprocal rank"),
    "detection": (2.0, "points of mAP"),
    "restoration": (0.5, "dB of PSNR"),
}


def first_gates(job: Job, is_labelled: bool) -> list[str]:
    """Lines for the [gates] section."""
    data = job.calib or job.data
    if data is None:
        return ["min_fidelity = 15  # dB, against the checkpoint"]
    if is_labelled and job.data is not None:
        task = task_of(runner_for(job.model, "cpu"), job.data, ScoreOptions())
        drop, unit = (
            _for_regression(job.data) if task == "regression" else _DROPS.get(task, (1.0, "points of accuracy"))
        )
        return [f"max_drop = {drop}  # {unit}, against the checkpoint"]
    facts = facts_of(job.model)
    batches = observe(runner_for(job.model, "cpu"), (batch.inputs for batch in data.at_most(_SAMPLES).batches()), facts)
    reference = Reference(batches, meaning_of(batches, facts, ScoreOptions()))
    figures = reference.measure([seen.outputs for seen in batches])[1]
    for agreement in figures.agreements[:1]:
        if agreement.overall and figures.is_certain(agreement) and agreement.decisions >= _FEWEST_DECISIONS:
            halfway = round((agreement.overall.floor + 100) / 2)
            return [f"min_agreement = {halfway}  # percent: {agreement.overall.measure}, against the checkpoint"]
    if not figures.parts or figures.agreements:
        return ["min_fidelity = 15  # dB, against the checkpoint"]
    return ["min_part_fidelity = 15  # dB, in the worst part of any output"]


def _for_regression(data: Data) -> tuple[float, str]:
    targets = [np.ravel(target) for batch in data.at_most(_LABELS_READ).batches() for target in batch.targets or ()]
    shortest = min(map(len, targets))
    spread = float(np.std([target[: shortest : 1 + shortest // 4096] for target in targets], axis=0).mean())
    return float(f"{_SHARE_OF_SPREAD * spread:.2g}"), "of mean absolute error: 2 % of the labels' standard deviation"
