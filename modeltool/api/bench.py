"""`modeltool bench`. For exported models it imports no torch."""

from dataclasses import dataclass
from typing import Unpack

from modeltool.core.cpu import this_cpu
from modeltool.core.devices import gpu_names
from modeltool.core.model import as_shipped
from modeltool.core.report import Report, with_warnings
from modeltool.options.keywords import BenchKeywords
from modeltool.options.settings import parse_settings
from modeltool.options.sources import ModelSource
from modeltool.stages.examine.timings import Timing, time_calls, time_tokens
from modeltool.stages.source.opening import open_model


@dataclass(frozen=True, kw_only=True)
class BenchReport(Report):
    """A timing for each model, backend, batch size and thread count."""

    cpu: str
    gpu: str | None = None  # where a row ran on one
    tf32: bool
    results: tuple[Timing, ...]


@with_warnings
def bench(model: ModelSource, other: ModelSource | None = None, **options: Unpack[BenchKeywords]) -> BenchReport:
    """Latency, throughput and memory on seeded inputs, for each batch size and thread count."""
    settings = parse_settings(options, BenchKeywords)
    models = [as_shipped(open_model(source, settings)) for source in (model, other) if source is not None]
    if any(opened.generates for opened in models):
        return BenchReport(cpu=str(this_cpu()), tf32=False, results=time_tokens(models, settings.bench))
    results = time_calls(models, settings.bench)
    gpu = gpu_names(row.backend for row in results)
    return BenchReport(cpu=str(this_cpu()), gpu=gpu, tf32=settings.bench.tf32 and gpu is not None, results=results)
