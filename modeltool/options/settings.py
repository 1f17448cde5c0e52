"""Sorting a command's keyword arguments into their groups."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from modeltool.options import groups
from modeltool.options.declare import check_names, pick
from modeltool.options.regime import FinetuneOptions, PruneOptions


@dataclass(frozen=True)
class Settings:
    model: groups.ModelOptions = field(default_factory=groups.ModelOptions)
    data: groups.DataOptions = field(default_factory=groups.DataOptions)
    filter: groups.Filter = field(default_factory=groups.Filter)
    score: groups.ScoreOptions = field(default_factory=groups.ScoreOptions)
    recalibrate: groups.RecalibrateOptions = field(default_factory=groups.RecalibrateOptions)
    export: groups.ExportOptions = field(default_factory=groups.ExportOptions)
    quantize: groups.QuantizeOptions = field(default_factory=groups.QuantizeOptions)
    finetune: FinetuneOptions = field(default_factory=FinetuneOptions)
    prune: PruneOptions = field(default_factory=PruneOptions)
    verdict: groups.FloorOptions = field(default_factory=groups.FloorOptions)
    gating: groups.GateOptions = field(default_factory=groups.GateOptions)
    compare: groups.CompareOptions = field(default_factory=groups.CompareOptions)
    run: groups.RunOptions = field(default_factory=groups.RunOptions)
    bench: groups.BenchOptions = field(default_factory=groups.BenchOptions)


GROUPS: dict[str, Any] = {group.name: group.type for group in fields(Settings)}


def parse_settings(options: Mapping[str, Any], keywords: Any) -> Settings:
    """Check the options against a class of `keywords`. The groups that it does not have keep their defaults."""
    check_names(options, *(GROUPS[name] for name in keywords.groups))
    return Settings(**{name: pick(GROUPS[name], options) for name in keywords.groups})
