"""A measured value against its limit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    name: str
    passed: bool
    value: float | None
    limit: float | None
    note: str | None = None
    advice: str | None = None  # what to do about a failure


def judged(name: str, value: float | None, limit: float, obstacle: str = "") -> Verdict:
    """A name that starts with `min` is a floor, and any other a ceiling. What was not measured fails."""
    if value is None:
        return Verdict(name, False, None, limit, f"not measured: {obstacle}")
    return Verdict(name, bool(value >= limit - 1e-9 if name.startswith("min") else value <= limit + 1e-9), value, limit)
