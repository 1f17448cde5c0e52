"""How far a generative model is from its original, and the floors on that."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from modeltool.backends.genai.runner import GenaiGenerator
from modeltool.core.errors import InputError, some
from modeltool.core.messages import progress
from modeltool.load.data.passages import PASSAGE_TOKENS, Passage
from modeltool.verify.generation.application import answer_divergence, differences, tokenizer_agreement
from modeltool.verify.generation.constants import Generator, inspect_integers, rotary_error
from modeltool.verify.tasks.transcription import edits
from modeltool.verify.verdict import Verdict, at_least, at_most

_LONG_TEXT, _DECODED = 4 * PASSAGE_TOKENS, 192  # tokens, and how many at each end come one by one
# On SmolLM2-135M, the builder's plain int4 has a KL of 0.33, a ruined file over 1, and its int8 0.005.
_MOST_KL = {4: 0.5, 8: 0.05}  # by the fewest bits in the file
_CACHED_OVER_PLAIN, _CACHED_SLACK = 2.5, 0.005
_LEAST_TOKENIZER_AGREEMENT = 95.0
_MOST_WORDS_LOST = 5.0  # points of WER
_MOST_ROTARY_ERROR = 2.0  # percent; a table in bfloat16 is off by up to 0.8


@dataclass(frozen=True, kw_only=True)
class Generation:
    """A generative model against its original, over the next tokens of passages. KL is in nats, shares in percent."""

    tokens: int = 0
    kl_divergence: float | None = None
    kl_standard_error: float | None = None
    vocabulary: int = 0  # the perplexity of a model that gives every token the same chance
    top_token_agreement: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # perplexity; for sound, wer and cer
    reference_metrics: dict[str, float] = field(default_factory=dict)
    cached_kl_divergence: float | None = None  # while decoding both ends of a long text
    cached_length: int | None = None
    tokenizer_agreement: float | None = None
    answer_kl_divergence: float | None = None  # along the folder's own answers, from raw text
    differences: tuple[str, ...] = ()  # in how a text is started, continued or ended
    bits: int = 32  # the fewest that any matrix has
    wrong_scales: tuple[str, ...] = ()  # layers whose integers stand for a multiple of the original's weights
    rotary_error: float | None = None  # of the worst rotary frequency, in percent

    @property
    def drop(self) -> float | None:
        """How much worse than the original's the first metric is."""
        return next((self.metrics[name] - before for name, before in self.reference_metrics.items()), None)

    def generation(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Generation.__dataclass_fields__}


def _log_probabilities(model: Generator, passage: Passage, last: int | None) -> tuple[torch.Tensor, float]:
    """Of every token after each position but the last; and the loss on the tokens that do follow."""
    scores = torch.from_numpy(model.logits(passage, last)[:-1]).log_softmax(-1)
    return scores, -float(scores.gather(1, torch.tensor(passage.tokens[-len(scores) :])[:, None]).sum())


def divergence(
    reference: Generator, other: Generator, passages: Sequence[Passage], last: int | None = None
) -> Generation:
    rows = []
    for passage in progress(passages, "Comparing"):
        (p, p_loss), (q, q_loss) = (_log_probabilities(model, passage, last) for model in (reference, other))
        if p.shape != q.shape:
            raise InputError(f"'{reference.model.label}' and '{other.model.label}' have different vocabularies.")
        kl = (p.exp() * (p - q)).sum().nan_to_num(torch.inf, torch.inf)
        rows.append([len(p), kl, (p.argmax(1) == q.argmax(1)).sum(), p_loss, q_loss, p.shape[1]])
    counts, kls, same, reference_losses, losses, sizes = np.array(rows, np.float64).T
    total, mean = counts.sum(), kls.sum() / counts.sum()
    # Tokens of one passage are alike, so the passages are the independent samples.
    variance = np.square(kls - mean * counts).sum() * len(rows) / max(1, len(rows) - 1)
    return Generation(
        tokens=int(total),
        kl_divergence=max(float(mean), 0.0),
        kl_standard_error=float(np.sqrt(variance) / total),
        vocabulary=int(sizes[0]),
        top_token_agreement=float(100 * same.sum() / total),
        metrics={"perplexity": float(np.exp(losses.sum() / total))},
        reference_metrics={"perplexity": float(np.exp(reference_losses.sum() / total))},
    )


def _error_rates(model: Generator, passages: Sequence[Passage], heard: Sequence[Passage]) -> dict[str, float]:
    """Of what the model `heard`, against the transcripts, or where there are none, against the passages' tokens."""
    truth = [passage.transcript or model.decode(passage.tokens) for passage in passages]
    found = edits(truth, [model.decode(passage.tokens) for passage in heard])
    return {name: float(100 * found[name][:, 0].sum() / max(1, found[name][:, 1].sum())) for name in ("wer", "cer")}


def heard_by(model: Generator, passages: Sequence[Passage]) -> list[Passage]:
    """Give each clip the tokens that the model hears in it. Text has its tokens already."""
    if not model.model.takes_sound:
        return list(passages)
    return [replace(passage, tokens=model.hear(passage)) for passage in progress(passages, "Transcribing")]


def score_generation(model: Generator, passages: Sequence[Passage]) -> Generation:
    """What can be said with no original."""
    if not model.model.takes_sound:
        loss = sum(_log_probabilities(model, passage, None)[1] for passage in progress(passages, "Scoring"))
        tokens = sum(len(passage.tokens) - 1 for passage in passages)
        return Generation(tokens=tokens, metrics={"perplexity": float(np.exp(loss / tokens))})
    if passages[0].transcript is None:
        raise InputError("A word error rate needs transcripts. Give --data a table with the columns path and text.")
    return Generation(metrics=_error_rates(model, passages, heard_by(model, passages)))


def compare_generation(reference: Generator, other: Generator, passages: Sequence[Passage]) -> Generation:
    passages = heard_by(reference, passages)
    bits, wrong_scales = inspect_integers(reference, other)
    constants: dict[str, Any] = {"wrong_scales": wrong_scales, "rotary_error": rotary_error(reference, other)}
    found = replace(divergence(reference, other, passages), bits=bits, **constants)
    if other.model.takes_sound:  # all its tokens went through the cache
        rates = _error_rates(reference, passages, heard_by(other, passages))
        return replace(found, metrics=rates, reference_metrics=_error_rates(reference, passages, passages))
    length = min(_LONG_TEXT, reference.context_length - 1, other.context_length - 1)
    joined = [token for passage in passages for token in passage.tokens[1:]]
    long = Passage((passages[0].tokens[0], *np.resize(joined, length - 1).tolist()))
    decoded = min(_DECODED, length - 1)
    cached = divergence(reference, other, [Passage(long.tokens[: decoded + 1]), long], decoded).kl_divergence
    found = replace(found, cached_kl_divergence=cached, cached_length=length)
    found = replace(found, tokenizer_agreement=tokenizer_agreement(reference, other, passages))
    if not isinstance(other, GenaiGenerator):
        return found
    return replace(
        found,
        answer_kl_divergence=answer_divergence(reference, other, passages),
        differences=tuple(differences(reference, other.model)),
    )


def floors(found: Generation, max_kl: float | None) -> list[Verdict]:
    """A `max_kl` that the user gives replaces the floor on KL."""
    if found.kl_divergence is None:
        return []
    usual = _MOST_KL[8 if found.bits >= 8 else 4]
    verdicts = at_most("kl_divergence", found.kl_divergence, usual if max_kl is None else None)
    if found.cached_kl_divergence is not None:
        limit = _CACHED_OVER_PLAIN * found.kl_divergence + _CACHED_SLACK
        verdicts += at_most("cached_kl_divergence", found.cached_kl_divergence, limit)
        verdicts += at_least("tokenizer_agreement", found.tokenizer_agreement, _LEAST_TOKENIZER_AGREEMENT)
    if found.answer_kl_divergence is not None:  # a few dozen tokens, so only a wreck can be told
        limit = max(usual, _CACHED_OVER_PLAIN * found.kl_divergence)
        verdicts += at_most("answer_kl_divergence", found.answer_kl_divergence, limit)
    if found.differences:
        advice = "Make the folder again with modeltool quantize."
        verdicts.append(Verdict("application", False, None, None, "; ".join(found.differences), advice=advice))
    if "wer" in found.metrics:
        chance = 100 / np.sqrt(found.tokens)  # on a few clips, one near tie changes several words
        verdicts += at_most(
            "wer", found.metrics["wer"], float(found.reference_metrics["wer"] + _MOST_WORDS_LOST + chance)
        )
    if found.wrong_scales:
        verdicts.append(Verdict("scales", False, None, None, f"wrong in {some(found.wrong_scales)}"))
    if (found.rotary_error or 0) > _MOST_ROTARY_ERROR:
        note = "positions turn at other rates than in the original; check rope_theta and the RoPE scaling"
        verdicts.append(Verdict("rotary_error", False, found.rotary_error, _MOST_ROTARY_ERROR, note))
    return verdicts
