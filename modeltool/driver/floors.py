"""The judge's rules, each a function from measurements to verdicts, and what to try when one fails."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modeltool.core.messages import warn
from modeltool.load.checkpoint.packed import Packed
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.data.dataset import Data
from modeltool.options.settings import Settings
from modeltool.verify import bn_fit
from modeltool.verify.difference import decibels, describe_worst, worst_error
from modeltool.verify.generation import compare as generation
from modeltool.verify.paired import Paired
from modeltool.verify.parity import Comparison
from modeltool.verify.tensors import change
from modeltool.verify.verdict import Verdict, at_least, at_most

_WEIGHTS_DB, _WORST_WEIGHTS_DB = 12.0, 3.0  # as for outputs on noise: in all, and in any part
_TRY = {
    "outputs": "Check the calibration data.",
    "max_parity_error": "Run modeltool compare --layers with this data to find the first layer that diverges.",
    "batch_size": "Export with --static-batch, or try --static.",
    "streaming": "Calibrate on states from a running stream, or try --weights-only.",
    "max_size": "Allow fewer bits, or a larger file.",
    "cached_kl_divergence": "The model goes wrong on long texts. Check its cache, its window and its rotary base.",
    "tokenizer_agreement": "onnxruntime-genai cuts text into other tokens. Check the folder's tokenizer files.",
    "scales": "The file is damaged, or was made from another model. Make it again.",
    "weights": "Try more bits or a smaller --group-size, or pass --data and --arch to judge by the outputs.",
}
_UNMEASURED = "Give the command what this limit needs, or leave the limit out."
_WAY_OUT = "If such a model is what you want, pass --no-floors."


@dataclass(frozen=True)
class Limits:
    """What the user asks of the result. A limit that is given replaces the floor of its name."""

    min_fidelity: float | None = None
    min_agreement: float | None = None
    min_part_fidelity: float | None = None
    max_drop: float | None = None
    max_metric_loss: float | None = None
    max_size: float | None = None
    max_kl: float | None = None
    floors: bool = True
    tolerance: float | None = None  # for a result that must compute the same, as a share of the largest output
    always_runs: bool = False  # measure even a result that its stages have checked


def limits_of(settings: Settings) -> Limits:
    budgets = {name: value for name, value in vars(settings.quantize).items() if name in Limits.__dataclass_fields__}
    return Limits(**budgets, floors=settings.verdict.floors)


def advised(asked: Iterable[Verdict], floors: Iterable[Verdict], limits: Limits, usual: str) -> tuple[Verdict, ...]:
    """All that decides, with its own or the `usual` advice on each failure. Floors that are off only warn."""

    def advice(verdict: Verdict) -> str:
        is_unmeasured = verdict.value is None and verdict.name not in _TRY
        return _UNMEASURED if is_unmeasured else verdict.advice or _TRY.get(verdict.name, usual)

    asked = [verdict if verdict.passed else replace(verdict, advice=advice(verdict)) for verdict in asked]
    floors = [floor if floor.passed else replace(floor, advice=f"{advice(floor)} {_WAY_OUT}") for floor in floors]
    for floor in (floor for floor in floors if not floor.passed and not limits.floors):
        warn(f"The floors are off, and the model falls through {floor.name} ({floor.note}).")
    return (*asked, *floors) if limits.floors else tuple(asked)


def of_outputs(found: Comparison, limits: Limits) -> tuple[list[Verdict], list[Verdict]]:
    """The verdicts of a comparison: those that hold in any case, and the floors."""
    if any(output.fault for output in found.outputs):
        return [Verdict("outputs", False, None, None, describe_worst(found.outputs))], []
    asked = at_most("max_parity_error", worst_error(found.outputs), found.tolerance)
    floors: list[Verdict] = []
    for verdict in found.all_verdicts:
        is_asked = verdict.limit == getattr(limits, verdict.name, np.nan) or found.tolerance is not None
        note = verdict.note or (None if is_asked else "the floor without data")
        (asked if is_asked else floors).append(replace(verdict, note=note))
    return asked, floors


def of_generation(found: generation.Generation, limits: Limits, *asked: Verdict) -> tuple[Verdict, ...]:
    kl = at_most("max_kl", found.kl_divergence, limits.max_kl, "it needs the original model")
    return advised(
        [*kl, *asked], generation.floors(found, limits.max_kl), limits, "Try --bits 8, or more calibration data."
    )


def of_weights(before: Checkpoint, after: Checkpoint) -> list[Verdict]:
    """The floors of a model that cannot be run: on the weights that were rounded, or else on all."""
    pairs = zip(before.tensors.items(), after.tensors.values(), strict=True)
    noise = {
        name: change(old, new).relative_error ** 2
        for (name, old), new in pairs
        if isinstance(old, Packed) != isinstance(new, Packed)
    }
    worst = max(noise, key=noise.__getitem__)
    verdicts = (
        (decibels(1, float(np.mean(list(noise.values())))), _WEIGHTS_DB, "the mean over the tensors"),
        (decibels(1, noise[worst]), _WORST_WEIGHTS_DB, worst),
    )
    return [
        replace(verdict, note=f"the floor in dB; {note}")
        for value, floor, note in verdicts
        for verdict in at_least("weights", value, floor)
    ]


def on_labels(paired: Paired, limits: Limits) -> list[Verdict]:
    """A model that was changed on purpose must not be worse on the labels. --max-metric-loss replaces this floor."""
    if limits.max_metric_loss is not None:
        return []
    note = f"{paired.metric} {paired.baseline:.4g} → {paired.baseline + paired.difference:.4g}"
    note += ", within chance" * (paired.drop > 0 and not paired.is_worse)
    return [Verdict("labels", not paired.is_worse, paired.drop, 0, f"the floor on the drop; {note}")]


def excused_by_labels(paired: Paired, has_learnt_them: bool) -> bool:
    """Whether labels explain why a model differs from its original: it is better, or learnt them and is no worse."""
    return paired.is_better or (has_learnt_them and not paired.is_worse)


def on_statistics(original: Any, changed: Any, data: Data | None, floors: list[Verdict]) -> list[Verdict]:
    """Without labels, new BN statistics may change any decision if they fit the data better than the old ones."""
    failed = [floor for floor in floors if not floor.passed]
    if failed and data is not None:
        inputs = data.first(bn_fit.SAMPLES).inputs
        old, new = (bn_fit.mismatches(model, inputs) for model in (original, changed))
        if not old or np.mean(new or np.inf) < np.mean(old):
            warn(
                "The model's decisions changed much, and without labels nothing shows whether for the better. It "
                "passes because its new statistics fit the data better. Pass labelled --data to let that decide."
            )
            return []
    return floors
