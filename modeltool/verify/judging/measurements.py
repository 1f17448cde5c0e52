"""All that was measured of a model against its reference. `decide` needs nothing else."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from modeltool.verify.difference import Difference
from modeltool.verify.judging.device import OnDevice
from modeltool.verify.judging.reference import Figures
from modeltool.verify.paired import Paired
from modeltool.verify.verdict import Verdict


class Intent(enum.Enum):
    """How the model is meant to relate to its reference."""

    SAME = "it computes the same"
    NEAR = "it comes near, as a quantized model does"
    REFITTED = "its BN statistics were fitted to new data"
    TRAINED = "it was trained on labels"

    @property
    def is_change(self) -> bool:
        return self in (Intent.REFITTED, Intent.TRAINED)


@dataclass(frozen=True)
class Score:
    """The two models on the labels of one head."""

    outputs: tuple[str, ...]  # that these labels speak for, and no others
    paired: Paired
    samples: int
    counted: str = "samples"  # what those are


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """What could not be measured is None or empty."""

    intent: Intent = Intent.NEAR
    tolerance: float | None = None  # how far a model that computes the same may be off, by its precision
    differences: tuple[Difference, ...] = ()
    figures: Figures = field(default_factory=Figures)
    scores: tuple[Score, ...] = ()  # the main output's first
    metrics: Mapping[str, float] = field(default_factory=dict)  # of the model itself
    kl_divergence: float | None = None
    checks: tuple[Verdict, ...] = ()  # floors whose limit is fixed, such as those on other batch sizes
    faults: tuple[Verdict, ...] = ()  # on the way from a sample to its answer; no limit and no flag excuses these
    fits_data_better: bool = False  # its BN statistics, than the reference's
    size_mb: float | None = None
    speedup: float | None = None
    integer_share: float | None = None
    device: OnDevice | None = None  # of a file for an NPU
    # A model that was changed on purpose and then quantized came in two steps. Each is held to the floors by itself.
    steps: tuple["Measurements", ...] = ()
    remedy: str = ""  # what to try if the model is not near enough

    def of_a_pruned_model(self) -> "Measurements":
        """With the estimates of the loss that suit a model that was pruned, and not only rounded."""
        losses = tuple(loss.after_distillation() for loss in self.figures.losses)
        return replace(self, figures=replace(self.figures, losses=losses))

    @property
    def is_broken(self) -> bool:
        """Whether some output cannot be compared at all: it is missing, has another shape, or holds NaN."""
        return any(output.fault for output in self.differences)
