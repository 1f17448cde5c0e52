"""Testing the pooling that is assumed for a timm model, which no tensor of a state dict shows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from modeltool.backends.torch.runner import TorchRunner
from modeltool.core.errors import InputError, VerificationError
from modeltool.core.messages import warn
from modeltool.core.model import Model
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.data.dataset import Data
from modeltool.options.groups import ScoreOptions
from modeltool.stages.source.evidence import clear_gain, divergences
from modeltool.verify.tasks.base import Context

_SHARES_OF_MAX = {"avg": 0.0, "max": 1.0, "avgmax": 0.5}
_OTHERS = ("max", "avgmax")
_LABELLED, _FEWEST = 128, 24
_SIGMAS = 3
_MISFIT, _MARGIN = 0.25, 4  # a BN layer's divergence, and how many times smaller it must be under another pooling
_SHARPNESSES = 2.0 ** np.arange(-2, 7, 0.5)  # of scores with a standard deviation of 1
_LEAST_GAIN = 0.05  # of cross-entropy


def check_pooling(model: Model, sets: Sequence[Data]) -> None:
    """Refuse the architecture's average pooling if the BN statistics or the labels clearly favour another."""
    if not isinstance(model, TorchModel) or (pool := _assumed_pool(model)) is None:
        return
    is_shown = False
    for data in sets:
        is_shown = _statistics_show_it(model, pool, data) or _labels_show_it(model, pool, data) or is_shown
    if not is_shown and not model.manifest.steps:
        warn("timm's global_pool and output_stride are assumed to be the defaults. Pass others as --arch-arg.")


def _assumed_pool(model: TorchModel) -> nn.Module | None:
    architecture = next(iter(model.manifest.architectures), None)
    if architecture is None or not architecture.has_assumed_pooling:
        return None
    pools = [
        part for part in model.module.modules() if getattr(part, "pool_type", "") == "avg" and hasattr(part, "pool")
    ]
    return pools[-1] if pools else None


@contextmanager
def _pooling_by(pool: nn.Module, kinds: Sequence[str]) -> Iterator[None]:
    """Make the layer pool in each of these ways, one after the other along the batch."""

    def pooled(_: nn.Module, inputs: tuple[torch.Tensor, ...], mean: torch.Tensor) -> torch.Tensor:
        most = inputs[0].amax(getattr(pool.pool, "dim", (2, 3))).reshape(mean.shape)
        return torch.cat([mean.lerp(most, _SHARES_OF_MAX[kind]) for kind in kinds])

    with pool.register_forward_hook(pooled):
        yield


def _statistics_show_it(model: TorchModel, pool: nn.Module, data: Data) -> bool:
    """A BN layer after the pooling has recorded what that gave in training."""
    parts = list(model.module.modules())
    if not any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in parts[parts.index(pool) :]):
        return False
    fits = {}
    for kind in _SHARES_OF_MAX:
        with _pooling_by(pool, [kind]):
            fits[kind] = (divergences(model, data, first_only=False) or [np.nan])[-1]
    best = min(_OTHERS, key=fits.__getitem__)
    if fits["avg"] > max(_MISFIT, _MARGIN * fits[best]) and fits[best] < _MISFIT:
        raise _contradicted(model, best, f"the BN statistics (divergence {fits['avg']:.2f}, and {fits[best]:.2f})")
    return _MARGIN * fits["avg"] < fits[best]


def _labels_show_it(model: TorchModel, pool: nn.Module, data: Data) -> bool:
    if (found := _scores_and_labels(model, pool, data)) is None:
        return False
    scores, labels = found
    best = min(_OTHERS, key=lambda kind: _losses(scores[kind], labels).mean())
    if evidence := _gain(scores["avg"], scores[best], labels):
        raise _contradicted(model, best, evidence)
    return _gain(scores[best], scores["avg"], labels) is not None


def _scores_and_labels(
    model: TorchModel, pool: nn.Module, data: Data
) -> tuple[dict[str, np.ndarray], np.ndarray] | None:
    """The class scores under each pooling, from one pass through the layers before it."""
    data = replace(data.at_most(_LABELLED), skipped=set())
    context, runner, scores, labels = Context(data, ScoreOptions()), TorchRunner(model), [], []
    try:
        for batch in data.batches():
            if batch.targets is None or np.size(batch.targets[0]) != 1:
                return None
            with _pooling_by(pool, list(_SHARES_OF_MAX)):
                output, *others = runner(batch.inputs).values()
            if others or output.ndim != 2 or len(output) != len(_SHARES_OF_MAX) * len(batch.ids):
                return None
            rows = output if output.shape[1] > 1 else np.c_[np.zeros(len(output)), output]  # a lone logit
            scores.append(rows.reshape(len(_SHARES_OF_MAX), len(batch.ids), -1))
            labels.append(context.labels(batch, rows.shape[1]).ravel())
    except (InputError, VerificationError):  # a command that needs these labels reports the fault itself
        return None
    every, truth = np.concatenate(scores, axis=1), np.concatenate(labels)
    if len(truth) < _FEWEST or not np.isin(truth, np.arange(every.shape[2])).all() or not np.isfinite(every).all():
        return None
    return dict(zip(_SHARES_OF_MAX, every.astype(np.float64), strict=True)), truth.astype(int)


def _losses(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each sample's cross-entropy at the best temperature. The maximum makes scores larger, which proves nothing."""
    scores = scores - scores.max(1, keepdims=True)
    scores = scores / (scores.std() or 1)
    own = scores[np.arange(len(labels)), labels]
    return min((np.log(np.exp(k * scores).sum(1)) - k * own for k in _SHARPNESSES), key=np.mean)


def _gain(worse: np.ndarray, better: np.ndarray, labels: np.ndarray) -> str | None:
    """Describe the gain in accuracy or in cross-entropy, if it is beyond chance."""
    if evidence := clear_gain((labels, worse.argmax(1)), (labels, better.argmax(1))):
        return evidence
    before, after = _losses(worse, labels), _losses(better, labels)
    gains, shares = before - after, np.unique(labels, return_counts=True)[1] / len(labels)
    has_skill = after.mean() < -0.7 * (shares * np.log(shares)).sum()
    if has_skill and gains.mean() > max(_LEAST_GAIN, _SIGMAS * gains.std(ddof=1) / np.sqrt(len(gains))):
        return f"the labels (cross-entropy {before.mean():.2f}, and {after.mean():.2f})"
    return None


def _contradicted(model: Model, kind: str, evidence: str) -> InputError:
    return InputError(
        f"'{model.label}' does not record its pooling, and {evidence} speak against timm's average and for '{kind}'. "
        f"Pass that of training, as in --arch-arg global_pool={kind} or global_pool=avg."
    )
