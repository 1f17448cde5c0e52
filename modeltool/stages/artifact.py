"""What stages take and give. A command is a list of stages, and the driver runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from modeltool.core.errors import InputError
from modeltool.core.model import Model, narrowed
from modeltool.core.report import Report
from modeltool.core.spec import Preprocess
from modeltool.load.checkpoint.assemble import TorchModel, Weights
from modeltool.load.checkpoint.example import example_arrays, runs_on
from modeltool.load.checkpoint.open import labelled_module
from modeltool.load.data.dataset import Data
from modeltool.load.data.roles import USUALLY_HELD, Samples
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.verify.verdict import Verdict


def can_run(model: Model) -> bool:
    """Whether the model runs on invented inputs. A checkpoint needs its architecture and its input shape for that."""
    if isinstance(model, TorchModel):
        return bool(model.inputs.tensors) and runs_on(model.module, example_arrays(model, None, 0))
    return not isinstance(model, Weights)


def require_plain(model: Model) -> None:
    """The stages would work on the graph between the steps, and lose those."""
    if model.whole:
        raise InputError(f"'{model.label}' is an end-to-end file. Start from the model that it was made from.")


def module_of(model: Model) -> torch.nn.Module | None:
    """The module that a report hands to its caller, where the model has one."""
    return labelled_module(model) if isinstance(model, TorchModel) else None


@dataclass(frozen=True)
class Artifact:
    """A model on its way through the stages. The model carries its input and output specs in its manifest."""

    original: Model  # the user's model, which the result is judged against; the driver lets no stage replace it
    model: Model
    samples: Samples | None = None
    data: Data | None = None  # the user's data to judge on, which no stage fits to
    floating: Model | None = None  # the float model that the quantized one is timed against, and ships beside
    scratch: Path | None = None  # the driver's folder on the output's disk, for models that live in files
    stored_integers: dict[str, torch.Tensor] = field(default_factory=dict)  # of an integer checkpoint, by layer
    plan: str | None = None  # the quantizer's, as text
    quantized: Any = None  # the quantizer's working state, for a stage that goes on from it

    @property
    def graph(self) -> OnnxModel:
        """The model, for a stage that comes after the export."""
        return narrowed(self.model, OnnxModel)

    @property
    def sets(self) -> list[Data]:
        """The data that may show what the model takes and gives."""
        calibration = self.samples.calibrate if self.samples else None
        return [data for data in (calibration, self.data) if data is not None]

    @property
    def judged(self) -> Data | None:
        return self.data or (self.samples.judge if self.samples else None)

    @property
    def normalisations(self) -> tuple[Preprocess, ...]:
        """Those that the model was made for, where it is not known which it has."""
        return self.samples.calibrate.normalisations if self.samples else ()

    def under(self, preprocess: Preprocess) -> "Artifact":
        """The artifact with all of its pictures prepared in this way."""
        samples = self.samples and self.samples.under(preprocess)
        return replace(self, samples=samples, data=self.data and self.data.under(preprocess))


@dataclass(frozen=True)
class Stage:
    name: str
    run: Callable[[Artifact], tuple[Artifact, Any]]
    report_type: Any = None
    settings: object = None  # all that the result depends on, beside the model and the samples
    reads_samples: bool = False
    holds_back: bool = False  # it could learn the samples by heart, so the verdict needs others
    chooses_on: float | None = None  # the share of the samples that it needs to decide between results
    most_held: int = USUALLY_HELD
    can_spare: bool = False  # it gains little from more than a few hundred samples
    approximates: bool = False  # its result only comes near its input, so the floors apply
    changes: bool = False  # it exists to change what the model computes, so labels decide
    refits_statistics: bool = False  # it changes only BN statistics, whose fit to the data can stand in for labels
    advice: str | None = None  # what to try if its result is rejected
    gives_floating: bool = False  # its result is the artifact's `floating`
    is_cached: bool = True
    cached_with: str | None = None  # the stage next to it whose entry in the cache it shares


@dataclass(frozen=True, kw_only=True)
class Judged(Report):
    """What every command that writes a model reports."""

    output: Path | None = None  # named STEM.rejected.SUFFIX unless it passed
    passed: bool = True
    judged_on: str | None = None
    budgets: tuple[Verdict, ...] = ()  # and the floors
    doubt: str | None = None  # why a pass is not sure
