"""The floors on agreement and on the worst part, which only a wreck falls through.

Decisions outrank decibels. Where enough decisions of a known kind survive, the parts that they rest on need no more.
"""

import math

from modeltool.verify.judging.agreement import Agreement, Share
from modeltool.verify.judging.parts import PartFidelity
from modeltool.verify.judging.reference import Figures
from modeltool.verify.verdict import Verdict

PART_FLOOR_DB = 10.0  # a tenth of what varies is noise
_FLOOR_ON_INVENTED_INPUTS_DB = 3.0  # a part that is dead has 0 dB
_CLEAN_DB = 20.0  # above this, lost decisions of a doubtful kind only show that the kind was guessed wrong
_VOUCHES_IN_DOUBT = 95.0


def floors_of(
    figures: Figures, min_agreement: float | None = None, min_part_fidelity: float | None = None
) -> list[Verdict]:
    """A verdict on the agreement and one on the worst part. A limit of the user's replaces the floor of its name."""
    floors = [_of_agreement(figures, min_agreement), _of_parts(figures) if min_part_fidelity is None else None]
    return [floor for floor in floors if floor is not None]


def _of_agreement(figures: Figures, limit: float | None) -> Verdict | None:
    """The rare decisions, the details and the outputs in doubt only speak up when they fail."""
    if not figures.has_real_inputs or (limit is not None and (figures.agreement or 0) < limit):
        return None
    floors = []
    for agreement in figures.agreements:
        # Only a limit below the main floor also lifts those on the rare decisions and the details.
        if agreement.overall and (limit is None or limit >= agreement.overall.floor):
            shares = [share for share in (agreement.overall, agreement.rare) if share]
            shares += [share for share in agreement.details if share.is_surely_lost]
            floors += [_against_floor(figures, agreement, share) for share in shares]
    if failed := [floor for floor in floors if not floor.passed]:
        return failed[0]
    return next((floor for floor in floors if floor.value == figures.agreement and limit is None), None)


def _against_floor(figures: Figures, agreement: Agreement, share: Share) -> Verdict:
    is_certain, note = figures.is_certain(agreement), f"the floor on {share.measure}"
    is_sure = (is_certain and agreement.is_enough) or share in agreement.details
    has_fallen = (share.value if is_sure else share.interval[1]) < share.floor
    if not is_certain:
        has_fallen &= any(part.fidelity_db < _CLEAN_DB for part in figures.parts if part.outputs == agreement.outputs)
    if not has_fallen and share.value < share.floor:
        note += "; too few decisions to tell" if is_certain else "; the kind of output is in doubt"
    below_all = [other.overall.floor - 1 for other in figures.agreements if other.overall]
    flag = f"--min-agreement {max(0, math.floor(min(share.value, figures.agreement or 0, *below_all)))}"
    return Verdict("min_agreement", not has_fallen, share.value, share.floor, note, is_default=True, passes_with=flag)


def _of_parts(figures: Figures) -> Verdict | None:
    floors = [(part, floor) for part in figures.parts if (floor := _floor(figures, part)) is not None]
    if not floors:
        return None
    part, floor = min(floors, key=lambda pair: pair[0].fidelity_db - pair[1])
    passed, note = part.fidelity_db >= floor, f"the floor; {part.name}"
    flag = f"--min-part-fidelity {max(0, math.floor(figures.part_fidelity_db or 0))}"
    return Verdict("min_part_fidelity", passed, part.fidelity_db, floor, note, is_default=True, passes_with=flag)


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
