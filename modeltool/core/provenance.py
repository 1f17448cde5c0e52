"""Where a fact about a model comes from, which decides what it may be used for."""

import enum
from dataclasses import dataclass
from typing import Generic, TypeVar

from modeltool.core.errors import InputError

Value = TypeVar("Value")


class Source(enum.StrEnum):
    """The strongest comes first."""

    STATED = "stated"  # by a flag, the manifest, the checkpoint's own entries, or the model's library or config
    SHOWN = "shown"  # by the labels, the graph, an output's name, or BN statistics that fit one normalisation
    ASSUMED = "assumed"  # the default of a library's architecture, which nothing speaks against
    GUESSED = "guessed"  # from an output's shape or values, or for want of anything else

    @property
    def is_known(self) -> bool:
        return self in (Source.STATED, Source.SHOWN)

    @property
    def is_usable(self) -> bool:
        """Whether the fact may be built into a file or decode an answer. A guess may only help to judge a model."""
        return self is not Source.GUESSED

    @property
    def strength(self) -> int:
        return -list(Source).index(self)


@dataclass(frozen=True)
class Fact(Generic[Value]):
    value: Value
    source: Source
    evidence: str  # for messages and reports, such as "--classes" or "the checkpoint's img_size"


def settled(subject: str, advice: str, *facts: Fact[Value] | None) -> Fact[Value] | None:
    """The fact with the strongest source, or None if there is none. Two known facts that differ stop the command.

    `subject` and `advice` make the message: "The number of classes is 4 by --classes, and 3 by the output. <advice>"
    """
    ranked = sorted((fact for fact in facts if fact is not None), key=lambda fact: -fact.source.strength)
    if not ranked:
        return None
    best = ranked[0]
    for other in ranked[1:]:
        if other.source.is_known and other.value != best.value:
            raise InputError(
                f"{subject} is {best.value} by {best.evidence}, and {other.value} by {other.evidence}. {advice}"
            )
    return best
