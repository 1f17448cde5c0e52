"""What the user asks of a model: the limits of a command's flags and of a config's gates, as one value."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from modeltool.options.settings import Settings

PROMISED_POINTS = 1.0
# Whoever sets one of these has said what quality means for this model, so the promise of one point makes way.
_OF_QUALITY = ("tolerance", "min_fidelity", "min_agreement", "min_part_fidelity", "max_metric_loss", "max_kl")
_OF_THE_FILE = ("max_size", "max_size_mb", "max_cpu_operators", "max_arena_kb", "max_flash_kb", "max_npu_ms")


@dataclass(frozen=True)
class Limits:
    """None stands for no limit. A limit that is given replaces the floor of its name."""

    max_drop: float | None = None  # in the units of the main output's metric
    min_fidelity: float | None = None
    min_agreement: float | None = None
    min_part_fidelity: float | None = None
    max_metric_loss: float | None = None
    max_kl: float | None = None
    tolerance: float | None = None  # on the largest error of any model, as a share of the largest output
    max_parity_error: float | None = None  # the same, but only of a model that must compute the same
    min_top1: float | None = None
    min_metrics: Mapping[str, float] = field(default_factory=dict)
    max_metrics: Mapping[str, float] = field(default_factory=dict)
    max_size: float | None = None
    max_size_mb: float | None = None  # the same, under its name as a gate
    min_speedup: float | None = None
    min_integer_share: float | None = None
    max_cpu_operators: int | None = None
    max_arena_kb: float | None = None
    max_flash_kb: float | None = None
    max_npu_ms: float | None = None
    floors: bool = True  # whether the floors and the promise apply
    in_config: bool = False  # advice names keys of the config, and not flags
    standing: tuple[str, ...] = ()  # the names of those that a config sets for all commands, not asked of this one
    never_scores: bool = False  # the command takes no labels, so no standing limit fails it for the lack of them

    @property
    def has_own_quality(self) -> bool:
        """Whether some limit other than `max_drop` says how near the model must come."""
        return any(getattr(self, name) is not None for name in _OF_QUALITY)

    @property
    def needs_labels(self) -> bool:
        return self.min_top1 is not None or bool(self.min_metrics or self.max_metrics)

    def without(self, names: Iterable[str]) -> "Limits":
        return replace(self, **{name: getattr(Limits(), name) for name in names})

    def without_speed(self) -> "Limits":
        return replace(self, min_speedup=None, min_integer_share=None)

    def on_outputs(self) -> "Limits":
        """Those that hold for any model on the way. The size and the speed are asked only of the one that ships."""
        return self.without_speed().without(_OF_THE_FILE)

    def without_labels(self) -> "Limits":
        """Those that the outputs alone can be held to. A limit below the promise takes labels to measure."""
        max_drop = None if self.max_drop is None or self.max_drop < PROMISED_POINTS else self.max_drop
        return replace(self.on_outputs(), max_drop=max_drop, min_top1=None, min_metrics={}, max_metrics={})

    def without_outputs(self) -> "Limits":
        """Those that remain for a model that is proved to compute the same, and is not run."""
        return Limits(max_size=self.max_size, max_size_mb=self.max_size_mb)

    def promised_points(self, point: float = 1.0) -> float | None:
        """The points that any output may lose. `point` is the size of one in the units of the main output's metric."""
        if self.max_drop is not None:
            return self.max_drop / point
        return PROMISED_POINTS if self.floors and not self.has_own_quality else None


def _limits_set_in(options: object) -> dict[str, Any]:
    values = {limit.name: getattr(options, limit.name, None) for limit in fields(Limits) if limit.name != "floors"}
    return {name: value for name, value in values.items() if value not in (None, {})}


def limits_in(options: object, floors: bool = True) -> Limits:
    """The limits that one group of options holds. Those of the quantizer's options are what its search aims at."""
    return Limits(**_limits_set_in(options), floors=floors)


def limits_of(settings: Settings) -> Limits:
    """All that a command's flags and gates ask. Where both set a limit, the stricter one counts."""
    limits = _limits_set_in(settings.gating.gates)
    flags: set[str] = set()
    for options in (settings.prune, settings.quantize, settings.compare):
        for name, value in _limits_set_in(options).items():
            stricter = max if name.startswith("min_") else min
            limits[name] = stricter(value, limits.get(name, value))
            flags.add(name)
    gates = tuple(name for name in limits if name not in flags)
    return Limits(**limits, floors=settings.verdict.floors, standing=gates)
