"""A generative model's figures, in the form that `decide` takes."""

import math
from dataclasses import replace

from modeltool.verify.generation.compare import Generation, floors
from modeltool.verify.intervals import Z
from modeltool.verify.judging.measurements import Intent, Measurements, Score
from modeltool.verify.paired import Paired

_REMEDY = "Try --bits 8, or more calibration data."
_ADVICE = {
    "cached_kl_divergence": "The model goes wrong on long texts. Check its cache, its window and its rotary base.",
    "tokenizer_agreement": "onnxruntime-genai cuts text into other tokens. Check the folder's tokenizer files.",
    "scales": "The file is damaged, or was made from another model. Make it again.",
}
_LEAST_SKILL = 0.5  # nats
_WORDS_IN_A_MISTAKE = 2  # one near tie changes a few words at once


def measurements_of(found: Generation) -> Measurements:
    """Without an original, only the model's own metrics are known."""
    if found.kl_divergence is None:
        return Measurements(intent=Intent.SAME, metrics=found.metrics)
    checks = (replace(check, advice=check.advice or _ADVICE.get(check.name)) for check in floors(found, None))
    return Measurements(
        scores=(Score((), _paired(found, found.kl_divergence), found.tokens, "tokens"),),
        metrics=found.metrics,
        kl_divergence=found.kl_divergence,
        checks=tuple(checks),
        remedy=_REMEDY,
    )


def _paired(found: Generation, kl_divergence: float) -> Paired:
    metric, before = next(iter(found.reference_metrics.items()))
    rise = found.metrics[metric] - before
    if metric == "perplexity":
        # A point is a hundredth of the nats by which the original beats the trivial model. One that hardly does has no
        # score to keep, so only the floors are left to judge it.
        skill = math.log(found.vocabulary / before)
        point = before * math.expm1(skill / 100) if skill > _LEAST_SKILL else before
        # The change in one token's log-probability has a variance of twice the KL divergence.
        error = before * math.sqrt(2 * kl_divergence / found.tokens)
    else:
        point, error = 1.0, math.sqrt(100 * _WORDS_IN_A_MISTAKE * abs(rise) / found.tokens)
    return Paired(metric, before, rise, metric, (rise - Z * error, rise + Z * error), goal="min", point=point)
