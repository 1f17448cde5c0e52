"""A measured value against its limit."""

from dataclasses import dataclass, field

from modeltool.core.report import NOT_IN_JSON

_SLACK = 1e-9


@dataclass(frozen=True)
class Verdict:
    name: str
    passed: bool
    value: float | None
    limit: float | None
    note: str | None = None
    advice: str | None = None  # what to do about a failure
    is_of_device: bool = False  # it asks for a device, and says nothing of the model
    is_default: bool = False  # nobody asked for it: it is a floor or the promise of one point, which --no-floors lifts
    passes_with: str | None = None  # the flag under which a failure would pass
    doubt: str | None = None  # why a pass is not sure, as a sentence
    # What a report needs to put the value into words.
    kind: str | None = field(default=None, metadata=NOT_IN_JSON)  # the limit that it is a case of, if not `name`
    metric: str | None = field(default=None, metadata=NOT_IN_JSON)  # in whose units a loss is
    scores: tuple[float, float] | None = field(default=None, metadata=NOT_IN_JSON)  # before and after, on labels
    is_estimate: bool = field(default=False, metadata=NOT_IN_JSON)  # the value rests on the decisions that changed

    def __str__(self) -> str:
        text = self.name
        if self.value is not None:
            text += f": {self.value:.4g} against a limit of {self.limit:.4g}"
        return f"{text} ({self.note})" if self.note else text


def at_least(name: str, value: float | None, limit: float | None, obstacle: str = "") -> list[Verdict]:
    """One verdict, or none where there is no limit. A value that was not measured fails."""
    return _judged(name, value, limit, obstacle, sign=1)


def at_most(name: str, value: float | None, limit: float | None, obstacle: str = "") -> list[Verdict]:
    return _judged(name, value, limit, obstacle, sign=-1)


def is_within(value: float, most: float) -> bool:
    return value <= most + _SLACK


def _judged(name: str, value: float | None, limit: float | None, obstacle: str, sign: int) -> list[Verdict]:
    if limit is None:
        return []
    if value is None:
        return [Verdict(name, False, None, limit, f"not measured: {obstacle}")]
    return [Verdict(name, bool(is_within(sign * limit, sign * value)), value, limit)]
