"""A measured value against its limit."""

from dataclasses import dataclass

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

    def __str__(self) -> str:
        figures = "" if self.value is None else f": {self.value:.4g} against a limit of {self.limit:g}"
        return f"{self.name}{figures}{f' ({self.note})' * bool(self.note)}"


def at_least(name: str, value: float | None, limit: float | None, obstacle: str = "") -> list[Verdict]:
    """One verdict, or none where there is no limit. A value that was not measured fails."""
    return _judged(name, value, limit, obstacle, sign=1)


def at_most(name: str, value: float | None, limit: float | None, obstacle: str = "") -> list[Verdict]:
    return _judged(name, value, limit, obstacle, sign=-1)


def _judged(name: str, value: float | None, limit: float | None, obstacle: str, sign: int) -> list[Verdict]:
    if limit is None:
        return []
    if value is None:
        return [Verdict(name, False, None, limit, f"not measured: {obstacle}")]
    return [Verdict(name, bool(sign * (value - limit) >= -_SLACK), value, limit)]
