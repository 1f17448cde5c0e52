"""Sorting a command's keyword arguments into their groups."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from modeltool.options.groups import (
    DataOptions,
    ExportOptions,
    Filter,
    ModelOptions,
    QuantizeOptions,
    RecalibrateOptions,
    ScoreOptions,
    check_names,
    pick,
)
from modeltool.options.regime import FinetuneOptions


@dataclass(frozen=True)
class Settings:
    model: ModelOptions = field(default_factory=ModelOptions)
    data: DataOptions = field(default_factory=DataOptions)
    filter: Filter = field(default_factory=Filter)
    score: ScoreOptions = field(default_factory=ScoreOptions)
    recalibrate: RecalibrateOptions = field(default_factory=RecalibrateOptions)
    export: ExportOptions = field(default_factory=ExportOptions)
    quantize: QuantizeOptions = field(default_factory=QuantizeOptions)
    finetune: FinetuneOptions = field(default_factory=FinetuneOptions)


GROUPS: dict[str, Any] = {
    "model": ModelOptions,
    "data": DataOptions,
    "filter": Filter,
    "score": ScoreOptions,
    "recalibrate": RecalibrateOptions,
    "export": ExportOptions,
    "quantize": QuantizeOptions,
    "finetune": FinetuneOptions,
}


def parse_settings(options: Mapping[str, Any], *groups: str) -> Settings:
    """Every command takes the model options. `groups` names the others that it takes."""
    taken = {name: GROUPS[name] for name in ("model", *groups)}
    check_names(options, *taken.values())
    return Settings(**{name: pick(group, options) for name, group in taken.items()})
