"""The form that every report of a result has: a sentence, what changed, a few facts, and tables on request."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from modeltool.core.text import printable
from modeltool.reports.tables import blocks, facts
from modeltool.reports.verdicts import Failure, failures_of, verdicts_table

if TYPE_CHECKING:  # it needs torch, which compare does without
    from modeltool.stages.artifact import Judged

Facts = Sequence[tuple[str, object]]
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")


@dataclass(frozen=True)
class Change:
    """One thing that the user cares about, before and after."""

    name: str  # such as "speed"
    figures: str  # "1.20 ms → 0.57 ms"
    basis: str = ""  # how they were measured: "on a Xeon"
    effect: str = ""  # what the model now does, to follow its name in a sentence: "runs 2.1× as fast"

    def __str__(self) -> str:
        return f"{self.figures} {self.basis}".strip()


@dataclass(frozen=True, kw_only=True)
class Summary:
    """`success` is the first sentence if nothing failed. A fact without a value is left out."""

    success: str
    failures: Sequence[Failure] = ()
    changes: Sequence[Change] = ()
    facts: Facts = ()
    tables: Sequence[str] = ()  # that a flag of their own asked for
    details: Sequence[str] = ()  # shown with --verbose
    doubt: str | None = None

    @property
    def headline(self) -> str:
        return f"FAILED: {self.failures[0].sentence}" if self.failures else self.success

    @property
    def explanation(self) -> list[str]:
        """The other failures, and then their advice, with each sentence once."""
        others = [f"Also, {failure.sentence}" for failure in self.failures[1:]]
        sentences = [part for failure in self.failures for part in _SENTENCE_END.split(failure.advice or "")]
        advice = " ".join(dict.fromkeys(filter(None, sentences)))
        return [*others, advice] if advice else others

    def text(self, verbose: bool = False) -> str:
        return blocks(
            "\n".join(printable(line) for line in (self.headline, *self.explanation)),
            facts(*((change.name, str(change)) for change in self.changes), *self.facts),
            *self.tables,
            *(self.details if verbose else ()),
            printable(self.doubt or ""),
        )


def in_a_row(clauses: Sequence[str]) -> str:
    """As in "a, b and c"."""
    if len(clauses) < 2:
        return "".join(clauses)
    return f"{', '.join(clauses[:-1])} and {clauses[-1]}"


def success_sentence(subject: str, changes: Sequence[Change], first: str = "") -> str:
    effects = [effect for effect in (first, *(change.effect for change in changes)) if effect]
    return f"PASSED: {subject} {in_a_row(effects) or 'keeps every limit'}."


def quantize_it(path: Path) -> str:
    return f"modeltool quantize {shlex.quote(str(path))} --calib DATA"


def try_it(path: Path) -> str:
    command = f"modeltool predict {shlex.quote(str(path))} INPUT"
    description = path.with_name(f"{path.stem}.model.json") if path.name else path
    return f"{command}, or load it as {description.name} describes" if description.is_file() else command


def file_facts(output: Path | None, passed: bool, next_step: Callable[[Path], str]) -> Facts:
    if output is None:
        return []
    if not passed:
        return [("left as", f"{output}, to examine and not to deploy")]
    return [("wrote", output), ("next", next_step(output))]


def of_model(
    report: "Judged",
    changes: Sequence[Change],
    own_facts: Facts,
    details: Sequence[str],
    next_step: Callable[[Path], str],
    effect: str = "",
) -> Summary:
    """The summary of a command that writes a model. `effect` leads those of the changes."""
    return Summary(
        success=success_sentence(report.output.name if report.output else "the model", changes, effect),
        failures=failures_of(report.budgets),
        changes=changes,
        facts=[*own_facts, *file_facts(report.output, report.passed, next_step)],
        details=[verdicts_table("limit", report.budgets), *details, facts(("judged on", report.judged_on))],
        doubt=report.doubt,
    )
