"""`modeltool inspect`."""

from typing import Unpack

from modeltool.core.report import with_warnings
from modeltool.options.keywords import ModelKeywords
from modeltool.options.settings import parse_settings
from modeltool.options.sources import ModelSource
from modeltool.stages.examine.inspection import InspectReport, inspect_source


@with_warnings
def inspect(model: ModelSource, **options: Unpack[ModelKeywords]) -> InspectReport:
    """What a model file holds, which architecture it matches, and what was done to it."""
    return inspect_source(model, parse_settings(options, ModelKeywords))
