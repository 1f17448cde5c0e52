"""The table of families."""

from modeltool.checkpoint.families import smp, timm, torchvision, transformers, ultralytics
from modeltool.checkpoint.families.family import Family

FAMILIES = (torchvision.FAMILY, timm.FAMILY, transformers.FAMILY, ultralytics.FAMILY, smp.FAMILY)


def family_of(name: object) -> Family | None:
    """The family that an --arch belongs to. None for the user's own code."""
    return next((one for one in FAMILIES if isinstance(name, str) and name.startswith(f"{one.prefix}:")), None)


def is_library(name: object) -> bool:
    return family_of(name) is not None
