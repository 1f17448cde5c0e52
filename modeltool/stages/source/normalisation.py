"""Testing a normalisation that had to be assumed against the BN statistics and the labels.

Evidence only refuses. It never picks a setting, since the samples that it comes from may be the scored ones.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.errors import InputError, VerificationError
from modeltool.core.formats import PROGRAMS
from modeltool.core.messages import warn
from modeltool.core.spec import Preprocess
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.edits import batch_norms
from modeltool.load.data.dataset import Data
from modeltool.load.data.settings import is_channels_last
from modeltool.options.groups import ScoreOptions
from modeltool.verify.bn_fit import SAMPLES, mismatches
from modeltool.verify.tasks.base import Context

_USUAL = (  # mean and standard deviation, of pixels in 0..1
    ((0.0,), (1.0,)),
    ((0.5,), (0.5,)),
    ((0.0,), (1 / 255,)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ((0.485, 0.458, 0.408), (1 / 255,)),
)
# Divergences from the stored BN statistics. Photos give a ResNet 0.01 to 0.2 at its first layer, and a wrong
# normalisation 0.5 to 7. So does another domain, which is why a refusal needs a normalisation that does fit.
_SUSPICIOUS, _FITS, _FITS_THROUGHOUT = 0.25, 0.15, 0.04
_LABELLED = 96


def check_normalisation(model: Any, runner: Callable[[], Runner], data: Data, recalibrates: bool) -> None:
    """Refuse a guessed normalisation if the BN statistics or the labels clearly favour another one."""
    guess, is_raw = data.spec.preprocess or Preprocess(), any(spec.dtype == "uint8" for spec in data.spec.tensors[:1])
    is_guessed = guess.assumed and not is_raw and data.is_preprocessed()
    own, baseline = _divergences(model, data), functools.cache(lambda: _predictions(runner, data.at_most(_LABELLED)))
    if own and own[0] <= _SUSPICIOUS:
        return
    for flags, other, is_weak in _alternatives(data) if is_guessed else ():
        found = _divergences(model, other, first_only=not is_weak) if own else []
        fits = bool(found) and own[0] > 4 * found[0] and np.mean(found) < (_FITS_THROUGHOUT if is_weak else _FITS)
        if is_weak and (recalibrates or not fits):
            continue
        if fits and not (is_weak and len(baseline()[0])):
            raise _contradicted(guess, f"the BN statistics (divergence {own[0]:.2f}, and {found[0]:.2f})", flags)
        if evidence := _gain(runner, other.at_most(_LABELLED), *baseline()):
            raise _contradicted(guess, evidence, flags)
    if own:
        warn(
            f"The inputs from '{data.label}' disagree with the first BN layer's stored statistics (divergence "
            f"{own[0]:.2f}; healthy is below {_SUSPICIOUS}). They come from another domain, or the normalisation "
            "is not that of training: check --mean, --std and --pixel-max."
        )


def _gain(runner: Callable[[], Runner], other: Data, labels: np.ndarray, predictions: np.ndarray) -> str | None:
    """Describe the gain in accuracy under another normalisation, if it is beyond chance (McNemar's test, at 3 σ)."""
    if (~(before := predictions == labels)).sum() <= 9:
        return None
    after = np.equal(*_predictions(runner, other))
    if len(after) != len(before):
        return None
    gained, lost = (after & ~before).sum(), (before & ~after).sum()
    commonest = np.unique(labels, return_counts=True)[1].max() / len(labels)
    is_clear = gained - lost > 3 * np.sqrt(gained + lost) and after.mean() > commonest + 0.3 * (1 - commonest)
    return f"the labels ({before.mean():.0%} right, and {after.mean():.0%})" if is_clear else None


def _alternatives(data: Data) -> Iterator[tuple[str, Data, bool]]:
    """Each usual normalisation as flags, the data under it, and whether a good fit under it proves little.

    Standardised by its own statistics, any domain fits the first layer of a model that was trained on such inputs.
    """
    guess = data.spec.preprocess or Preprocess()

    def under(mean: Any, std: Any) -> Data:
        return replace(data, spec=replace(data.spec, preprocess=replace(guess, pixel_max=1.0, mean=mean, std=std)))

    pixels = next(iter(under(None, None).first(SAMPLES).inputs.values()))
    axis = -1 if data.spec.tensors and is_channels_last(data.spec.tensors[0]) else 1
    channels = np.moveaxis(pixels, axis, 0).reshape(pixels.shape[axis] if pixels.ndim == 4 else 1, -1)
    standard = tuple(channels.mean(1).tolist()), tuple(channels.std(1).clip(1e-3).tolist())
    for mean, std in (*_USUAL, standard):
        if len(mean) in (1, len(channels)):
            yield _flags(mean, std), under(mean, std), (mean, std) == standard and guess.mean is not None


def _flags(mean: Any, std: Any) -> str:
    return f"--mean {','.join(f'{value:.4g}' for value in mean)} --std {','.join(f'{value:.4g}' for value in std)}"


def _contradicted(guess: Preprocess, evidence: str, flags: str) -> InputError:
    return InputError(
        f"The model does not record its normalisation, and {evidence} speak against the assumed one and for {flags}. "
        "Pass the --mean and --std of training. If the assumed one is right, and these pictures just differ from "
        f"those of training, pass {_flags(guess.mean or [0], guess.std or [1])}"
    )


def _divergences(model: Any, data: Data, first_only: bool = True) -> list[float]:
    if (
        not isinstance(model, TorchModel)
        or model.manifest.edits
        or model.checkpoint.format in PROGRAMS
        or not batch_norms(model.module)
    ):
        return []
    batch = data.first(SAMPLES)
    return mismatches(model, batch.inputs, first_only) if len(batch.ids) >= 8 else []


def _predictions(runner: Callable[[], Runner], data: Data) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's class and the predicted one. Both are empty unless this is single-label classification."""
    context, pairs = Context(data, ScoreOptions()), [np.empty((0, 2), int)]
    try:
        for batch in replace(data, skipped=set()).batches() if getattr(data.source, "coco", None) is None else ():
            if batch.targets is None or np.size(batch.targets[0]) != 1:
                break
            scores = context.output(runner()(batch.inputs), batch)
            if scores.ndim != 2 or scores.shape[1] < 2:
                break
            pairs.append(np.c_[context.labels(batch, scores.shape[1]), scores.argmax(1)])
    except (InputError, VerificationError):  # a command that needs these labels reports the fault itself
        del pairs[1:]
    labels, predictions = np.concatenate(pairs).T
    return labels, predictions
