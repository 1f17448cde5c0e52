"""The training loop. Every random choice follows from the seed and the step, so ranks and resumed runs agree."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modeltool.backends.base import Runner
from modeltool.core.devices import float32_precision
from modeltool.core.messages import logger, progress, warn
from modeltool.core.ranks import ALONE, Ranks
from modeltool.load.checkpoint.student import Student
from modeltool.load.data.dataset import Data
from modeltool.options.regime import FinetuneOptions
from modeltool.training.batches import Batch, Batches
from modeltool.training.phases import Stepper, phases_of
from modeltool.training.pruning import apply_masks, masks_for
from modeltool.training.regularizers import Regularizers
from modeltool.training.shuffling import shuffled
from modeltool.training.state import TrainingState, key_of, read_state, save_state

_ROWS, _ROWS_A_CHECK = 100, 8  # of the log
_SECONDS_BETWEEN_SAVES = 30
_STEPS_TO_TIME = 10
_FULL_STEP = 32  # samples; the usual rates are made for this many


@dataclass(frozen=True)
class LogRow:
    step: int
    epoch: int
    phase: int
    seconds: float
    lr: float | None
    loss: float | None  # the mean since the row before
    held_loss: float | None


@dataclass(frozen=True, kw_only=True)
class Training:
    """What training did. Losses are on the samples that were held back to choose the best state."""

    steps: int
    planned_steps: int  # more than `steps` where the time ran short
    resumed_at: int | None
    seconds: float
    samples: int
    held_samples: int
    losses: dict[str, float]
    augmentation: tuple[str, ...]
    first_loss: float
    best_loss: float
    best_step: int  # 0: training did not help, and the model is the one that it started from
    sparsity: float | None  # of the pruned layers
    log: tuple[LogRow, ...]


@dataclass(frozen=True)
class TrainingContext:
    """Where training runs, and until when."""

    device: torch.device
    ranks: Ranks = ALONE
    deadline: float | None = None  # on the clock of time.monotonic
    state_file: Path | None = None
    search: dict[str, Any] | None = None  # what a caller that trains several times needs to come back to this one


def mean_loss(batches: Batches, held: Data, run: Callable[[Batch], list[torch.Tensor]]) -> float:
    losses, counts = [], []
    for batch in batches.held(held):
        with torch.no_grad():
            losses.append(float(batches.loss(run(batch), batch)))
        counts.append(len(batch))
        if not math.isfinite(losses[-1]):
            batches.blame(batch)
    return float(np.average(losses, weights=counts))


def loss_of(runner: Runner, batches: Batches, held: Data) -> float:
    return mean_loss(batches, held, lambda batch: [torch.tensor(array) for array in runner(batch.inputs).values()])


def train(
    student: Student, batches: Batches, data: Data, held: Data, options: FinetuneOptions, context: TrainingContext
) -> Training:
    """Train the student in place, and leave it in the state that did best on `held`."""
    # The noise that training leaves in the parameters goes with the rate divided by the samples of a step.
    share = min(1.0, data.batch_size * options.accumulate / _FULL_STEP)
    student = replace(student, usual_rate=share * student.usual_rate)
    with float32_precision(), torch.enable_grad():
        return _Run(student, batches, data, held, options, context).finish()


class _Run:
    def __init__(
        self,
        student: Student,
        batches: Batches,
        data: Data,
        held: Data,
        options: FinetuneOptions,
        context: TrainingContext,
    ) -> None:
        self.student, self.batches, self.data, self.held = student, batches, data, held
        self.options, self.context, self.state = options, context, TrainingState()
        self.parameters = [tensor.parameter for tensor in student.tensors]
        sizes = None if data.size else [len(batch.ids) for batch in data.batches()]
        self.samples, count = (sum(sizes), len(sizes)) if sizes else (data.size or 0, data.batch_count or 0)
        self.phases = phases_of(options, count / options.accumulate)
        self.lengths = [phase.steps or 1 for phase in self.phases]
        self.stepper, *_ = [Stepper(phase, student) for phase in self.phases]  # all, to refuse a bad one at once
        self.regularizers = Regularizers(options.regularizers, student.tensors)
        self.masks = masks_for(student.tensors, options)
        apply_masks(self.masks)
        self.module = _shared(student.module, context)
        settings = replace(options, minutes=None), data.options.seed, data.batch_size, batches.objective.weights
        scoring = replace(batches.context.options, metric=None, decode=None)  # a function's text holds its address
        arrays = (parameter.detach().cpu().numpy() for parameter in self.parameters)
        self.key = key_of((settings, scoring), arrays, (data, held)) if context.state_file else ""

    def finish(self) -> Training:
        resumed_at, total = self._resume(), sum(self.lengths)
        state, stream = self.state, self._stream()
        started, saved, first_step = time.monotonic(), time.monotonic(), state.step
        origin, rate = started - state.seconds, None
        if not state.log:
            self._record(None, checks=True)
        for row in progress(range(int(_ROWS * self._done() / total), _ROWS), "Training"):
            while self._done() < total * (row + 1) / _ROWS:
                rate = self.stepper.go_to(state.position)
                state.losses.append(self._step(list(itertools.islice(stream, self.options.accumulate))))
                state.step, state.seconds = state.step + 1, time.monotonic() - origin
                self._advance(time.monotonic() - started, state.step - first_step)
            if state.losses:
                is_checked = (row + 1) % _ROWS_A_CHECK == 0 or state.phase == len(self.phases)
                self._record(rate, is_checked)
            if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                self._save()
                saved = time.monotonic()
        self._load(state.best)
        zeros = sum(int((~mask).sum()) for mask in self.masks.values())
        return Training(
            steps=state.step,
            planned_steps=total,
            resumed_at=resumed_at,
            seconds=state.seconds,
            samples=self.samples,
            held_samples=self.held.size,
            losses=dict(self.batches.objective.weights),
            augmentation=self.batches.augmentation,
            first_loss=state.log[0]["held_loss"],
            best_loss=state.best_loss,
            best_step=state.best_step,
            sparsity=zeros / sum(mask.numel() for mask in self.masks.values()) if self.masks else None,
            log=tuple(LogRow(**row) for row in state.log),
        )

    def _done(self) -> float:
        return sum(self.lengths[: self.state.phase]) + self.state.position

    def _advance(self, seconds: float, steps: int) -> None:
        """Move on by one planned step, or by as many as it takes to end the regime in time."""
        state, left, stride = self.state, sum(self.lengths) - self._done(), 1.0
        if self.context.deadline is not None:
            affordable = max(0.0, self.context.deadline - time.monotonic()) * steps / seconds
            is_early = steps < _STEPS_TO_TIME < affordable  # the first steps are slow, and say little
            stride = self.context.ranks.gather(1.0 if is_early else max(1.0, left / (affordable + 1)))[0]
        if not math.isfinite(state.losses[-1]):
            warn(f"The loss diverged at step {state.step}, so the best state before it is the result. Lower --lr.")
            stride = left
        state.position, before = state.position + stride, state.phase
        while state.phase < len(self.phases) and state.position >= self.lengths[state.phase] - 1e-9:
            state.position, state.phase = max(0.0, state.position - self.lengths[state.phase]), state.phase + 1
        if before < state.phase < len(self.phases):
            self.stepper = Stepper(self.phases[state.phase], self.student)

    def _stream(self) -> Iterator[Batch]:
        state, seed = self.state, self.data.options.seed
        while True:
            for batch in itertools.islice(shuffled(self.data, state.epoch), state.batch, None):
                state.batch += 1
                yield self.batches.of(batch, [seed, state.epoch, state.batch])
            state.epoch, state.batch = state.epoch + 1, 0

    def _outputs(self, module: torch.nn.Module, batch: Batch) -> list[torch.Tensor]:
        return module({name: torch.tensor(array, device=self.context.device) for name, array in batch.inputs.items()})

    def _step(self, group: list[Batch]) -> float:
        ranks, count, total = self.context.ranks, sum(map(len, group)), 0.0
        self.student.module.zero_grad()
        with self.regularizers.dropping([self.data.options.seed, self.state.step]):
            for batch in group:
                own = batch.part(slice(ranks.index, None, ranks.count))
                share, own = len(own) / count, own if len(own) else batch.part(slice(1))  # every rank must take part
                waits = batch is not group[-1] and ranks.count > 1
                with self.module.no_sync() if waits else contextlib.nullcontext():
                    with torch.autocast(self.context.device.type, torch.bfloat16, self.options.mixed_precision):
                        outputs = self._outputs(self.module, own)
                    loss = share * self.batches.loss(outputs, own)
                    (ranks.count * loss).backward()  # the ranks' gradients are averaged, and these must add up
                total += float(loss.detach())
        if not math.isfinite(total := sum(ranks.gather(total))):
            for batch in group:
                self.batches.blame(batch)
        self.regularizers.before_step()
        self.stepper.optimizer.step()
        self.regularizers.after_step()
        self.student.constrain()
        apply_masks(self.masks)
        return total

    def _record(self, rate: float | None, checks: bool) -> None:
        state, held = self.state, None
        if checks:
            held = mean_loss(self.batches, self.held, lambda batch: self._outputs(self.student.module, batch))
            held = self.context.ranks.gather(held)[0]
            self.stepper.hear(held)
            if held < state.best_loss or not state.best:
                state.best_loss, state.best_step, state.best = held, state.step, self._values()
        loss, phase = float(np.mean(state.losses)) if state.losses else None, min(state.phase + 1, len(self.phases))
        state.log.append(vars(LogRow(state.step, state.epoch + 1, phase, round(state.seconds, 2), rate, loss, held)))
        state.losses = []

    def _values(self) -> list[torch.Tensor]:
        return [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]

    def _load(self, values: list[torch.Tensor]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.data.copy_(value)

    def _save(self) -> None:
        if self.context.state_file is not None and self.context.ranks.writes and self.state.phase < len(self.phases):
            parts = {"values": self._values(), "stepper": self.stepper.state(), "norms": self.regularizers.norms}
            content = {"key": self.key, "state": vars(self.state), "search": self.context.search, **parts}
            save_state(self.context.state_file, content)

    def _resume(self) -> int | None:
        ranks = self.context.ranks
        saved = ranks.gather(read_state(self.context.state_file) if ranks.writes else None)[0]
        if saved is None or saved["key"] != self.key:
            return None
        self.state, self.regularizers.norms = TrainingState(**saved["state"]), saved["norms"]
        self._load(saved["values"])
        self.stepper = Stepper(self.phases[self.state.phase], self.student)
        self.stepper.restore(saved["stepper"])
        logger.info("Resuming at step %s", self.state.step)
        return self.state.step


def _shared(module: torch.nn.Module, context: TrainingContext) -> Any:
    if context.ranks.count == 1:
        return module
    has_nccl = context.device.type == "cuda" and torch.distributed.is_nccl_available()
    group = torch.distributed.new_group(backend="nccl") if has_nccl else None
    return torch.nn.parallel.DistributedDataParallel(
        module, process_group=group, broadcast_buffers=False, find_unused_parameters=True
    )
