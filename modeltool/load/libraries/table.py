"""The table of families."""

from modeltool.load.libraries import sentence_transformers, smp, timm, torchvision, transformers, ultralytics
from modeltool.load.libraries.family import Family

FAMILIES = (
    torchvision.FAMILY,
    timm.FAMILY,
    transformers.FAMILY,
    sentence_transformers.FAMILY,
    ultralytics.FAMILY,
    smp.FAMILY,
)


def family_of(name: object) -> Family | None:
    """The family that an --arch belongs to. None for the user's own code."""
    return next((family for family in FAMILIES if isinstance(name, str) and name.startswith(f"{family.prefix}:")), None)


def is_library(name: object) -> bool:
    return family_of(name) is not None
