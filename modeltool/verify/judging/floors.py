"""Judging agreement and the worst part: by the user's limits, or else by floors that only a wreck falls through.

Decisions outrank decibels. Where enough decisions of a known kind survive, the parts that they rest on need no more.
"""

from collections.abc import Iterator
from dataclasses import replace

from modeltool.core.messages import warn
from modeltool.verify.judging.agreement import Agreement, Share
from modeltool.verify.judging.parts import PartFidelity
from modeltool.verify.judging.reference import Figures
from modeltool.verify.verdict import Verdict, at_least

PART_FLOOR_DB = 10.0  # a tenth of what varies is noise
_FLOOR_ON_INVENTED_INPUTS_DB = 3.0  # a part that is dead has 0 dB
_CLEAN_DB = 20.0  # above this, lost decisions of a doubtful kind only show that the kind was guessed wrong
_VOUCHES_IN_DOUBT = 95.0
FLOOR = "the floor"


def floors_and_limits(figures: Figures, min_agreement: float | None, min_part_fidelity: float | None) -> list[Verdict]:
    """A verdict on the agreement and one on the worst part. A limit of 0 or less switches its verdict off."""
    return [*_of_agreement(figures, min_agreement), *_of_parts(figures, min_part_fidelity)]


def _of_agreement(figures: Figures, limit: float | None) -> Iterator[Verdict]:
    if limit is not None and limit > 0:
        obstacle = "the reference made too few decisions" if figures.agreements else "the outputs hold no decisions"
        yield from at_least("min_agreement", figures.agreement, limit, f"{obstacle}; see --decode")
    floors = []
    for agreement in figures.agreements if figures.has_real_inputs else ():
        if agreement.overall and (limit is None or limit >= agreement.overall.floor):
            shares = [share for share in (agreement.overall, agreement.rare) if share]
            shares += [share for share in agreement.details if share.is_surely_lost]
            floors += [_against_floor(figures, agreement, share) for share in shares]
    # The rare decisions, the details and the outputs in doubt, only speak up when they fail.
    if failed := [floor for floor in floors if not floor.passed]:
        yield from failed[:1] if limit is None or (figures.agreement or 0) >= limit else ()
    elif limit is None:
        yield from [floor for floor in floors if floor.value == figures.agreement][:1]


def _against_floor(figures: Figures, agreement: Agreement, share: Share) -> Verdict:
    is_certain, note = figures.is_certain(agreement), f"{FLOOR} on {share.measure}"
    is_sure = (is_certain and agreement.is_enough) or share in agreement.details
    has_fallen = (share.value if is_sure else share.interval[1]) < share.floor
    if not is_certain:
        has_fallen &= any(part.fidelity_db < _CLEAN_DB for part in figures.parts if part.outputs == agreement.outputs)
    if not has_fallen and share.value < share.floor:
        note += "; too few decisions to tell" if is_certain else "; the kind of output is in doubt"
    return Verdict("min_agreement", not has_fallen, share.value, share.floor, note)


def _of_parts(figures: Figures, limit: float | None) -> list[Verdict]:
    if limit is not None:
        found = at_least("min_part_fidelity", figures.part_fidelity_db, limit, "no output holds floats")
        return [replace(verdict, note=verdict.note or figures.worst_part) for verdict in found if limit > 0]
    floors = [(part, floor) for part in figures.parts if (floor := _floor(figures, part)) is not None]
    if not floors:
        return []
    part, floor = min(floors, key=lambda pair: pair[0].fidelity_db - pair[1])
    return [Verdict("min_part_fidelity", part.fidelity_db >= floor, part.fidelity_db, floor, f"{FLOOR}; {part.name}")]


def _floor(figures: Figures, part: PartFidelity) -> float | None:
    if not figures.has_real_inputs:
        return _FLOOR_ON_INVENTED_INPUTS_DB
    agreement = next((agreement for agreement in figures.agreements if agreement.outputs == part.outputs), None)
    if agreement is None or part.is_broken:
        return PART_FLOOR_DB
    if not part.is_decided:
        is_kept = agreement.is_enough and agreement.overall and agreement.overall.value > _VOUCHES_IN_DOUBT
        return agreement.part_floor if is_kept and not figures.is_certain(agreement) else PART_FLOOR_DB
    shares = [share for share in (agreement.overall, agreement.rare) if share]
    return None if agreement.is_enough and all(share.value >= share.floor for share in shares) else agreement.part_floor


def warn_about_doubt(figures: Figures, verdicts: list[Verdict] | tuple[Verdict, ...]) -> None:
    """Say what the figures cannot tell: a guessed kind, too few decisions, or a limit inside its figure's interval."""
    if not figures.has_real_inputs:
        return
    for agreement in figures.agreements:
        names = ", ".join(agreement.outputs)
        kind = next(spec.kind for spec in figures.output_spec if spec.outputs == agreement.outputs)
        if not figures.is_certain(agreement):
            warn(f"It is not certain that '{names}' holds {kind}, so its worst part judges it. Say so with --task.")
        elif not agreement.is_enough:
            warn(
                f"On these samples the reference makes too few decisions in '{names}' to judge by "
                f"({agreement.decisions}), or nearly always the same one, so the worst part judges it. Use more "
                "samples, with things to find."
            )
    intervals = {
        "min_agreement": (figures.agreement, figures.agreement_interval),
        "min_part_fidelity": (figures.part_fidelity_db, figures.part_fidelity_interval),
        "min_fidelity": (None, figures.fidelity_interval),
    }
    for verdict in (verdict for verdict in verdicts if verdict.name in intervals and verdict.limit is not None):
        value, interval = intervals[verdict.name]
        is_own = value in (None, verdict.value)
        if interval and is_own and verdict.limit is not None and interval[0] < verdict.limit <= interval[1]:
            warn(
                f"{figures.samples:,} samples are too few to be sure of {verdict.name} = {verdict.limit:g}: the figure "
                f"lies between {interval[0]:.1f} and {interval[1]:.1f} (95 %). Use more samples."
            )
