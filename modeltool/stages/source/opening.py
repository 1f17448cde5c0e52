"""Opening a model without data. torch is imported only for a checkpoint."""

from modeltool.core.model import Model
from modeltool.formats.base import Basis
from modeltool.formats.table import format_at, read_model
from modeltool.options.settings import Settings
from modeltool.options.sources import ModelSource


def open_model(source: ModelSource, settings: Settings) -> Model:
    kind = format_at(source)
    if kind.basis is not Basis.MODULE:
        return kind.with_options(read_model(source), settings)
    from modeltool.stages.source.job import open_job

    return open_job(source, settings).model
