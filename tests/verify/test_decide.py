"""The one decision, by table and by property, on measurements that no model made."""

import copy
import dataclasses
import itertools
import re

import numpy as np
import pytest

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.difference import Difference
from modeltool.verify.intervals import paired_shares
from modeltool.verify.judging.agreement import Agreement, Share
from modeltool.verify.judging.decide import decide
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.loss import Loss
from modeltool.verify.judging.measurements import Intent, Measurements, Score
from modeltool.verify.judging.parts import PartFidelity
from modeltool.verify.judging.reference import Figures
from modeltool.verify.paired import Collapse, Paired
from modeltool.verify.verdict import Verdict


def head(name="y", changed=1.0, decibels=35.0, samples=256):
    """A classifier's output, of whose decisions so many percent changed."""
    outputs, error = (name,), np.sqrt(changed * 100 / samples) / 2
    share = Share("the same class", 100 - changed, (100 - changed - 2 * error, 100 - changed + 2 * error), 70)
    return (
        OutputSpec("class scores", "classes", outputs, "a test"),
        Difference(name, 0.1, 10 ** (-decibels / 20), 1, decibels, None),
        Agreement(outputs, samples, True, share, None, 4),
        PartFidelity(name, decibels, None, outputs, is_decided=True),
        Loss(outputs, 0, 0, "top1", changed, error, 0, 0, samples).given(10),
    )


def measured(*heads, **more):
    specs, differences, agreements, parts, losses = zip(*heads or [head()], strict=True)
    figures = Figures(
        output_spec=specs,
        agreement=min(agreement.overall.value for agreement in agreements),
        part_fidelity_db=min(part.fidelity_db for part in parts),
        samples=losses[0].samples,
        has_real_inputs=True,
        agreements=agreements,
        parts=parts,
        losses=losses,
    )
    return Measurements(differences=differences, figures=figures, **more)


def score(lost, gained, samples=256, name="y", before=90.0):
    change = 100 * (gained - lost) / samples
    collapse = Collapse("top1", before, before + change, -change, abs(change) >= 5)
    paired = Paired("top1", before, change, "top1", paired_shares(gained, lost, samples), collapse=collapse)
    return Score((name,), dataclasses.replace(paired, own_error=100 - before), samples)


def failed(found, **limits):
    return [verdict.name for verdict in decide(found, Limits(**limits)).verdicts if not verdict.passed]


LOSSY, WRECK = head(changed=14, decibels=14), head(changed=60, decibels=1)
ON_NOISE = Measurements(differences=(head(decibels=8)[1],), figures=Figures(parts=(head(decibels=8)[3],)))
BROKEN = Measurements(differences=(Difference("y", *[np.nan] * 4, None, fault="it holds NaN"),))
STREAM = (Verdict("streaming", False, None, None),)
SAME = {"intent": Intent.SAME, "tolerance": 1e-3}
TRAINED, REFITTED = {"intent": Intent.TRAINED}, {"intent": Intent.REFITTED}
EXACT = head(changed=0, decibels=90)
STANDING = {"min_top1": 85, "max_drop": 1, "standing": ("min_top1", "max_drop")}
TABLE = {
    "a sound model": (measured(), {}, []),
    "an estimated loss": (measured(LOSSY), {}, ["max_drop"]),
    "a loss that was allowed": (measured(LOSSY), {"max_drop": 10}, []),
    "a loss under another limit on quality": (measured(LOSSY), {"min_agreement": 80}, []),
    "a loss under a limit on size": (measured(LOSSY, size_mb=1), {"max_size": 2}, ["max_drop"]),
    "a loss without floors": (measured(LOSSY), {"floors": False}, []),
    "a limit without floors": (measured(LOSSY), {"floors": False, "max_drop": 2}, ["max_drop"]),
    "a wreck whose loss was allowed": (measured(WRECK), {"max_drop": 100}, ["min_agreement", "min_part_fidelity"]),
    "a clear drop that the estimate missed": (measured(scores=(score(50, 2, 1000),)), {}, ["max_drop"]),
    "no drop, against the estimate": (measured(LOSSY, scores=(score(350, 350, 5000),)), {}, []),
    "a drop within chance": (measured(head(changed=3), scores=(score(6, 2),)), {}, []),
    "the same under a limit": (measured(head(changed=3), scores=(score(6, 2),)), {"max_drop": 1}, ["max_drop"]),
    "too few labels to clear an estimate": (measured(LOSSY, scores=(score(1, 1, 20),)), {}, ["max_drop"]),
    "a better model": (measured(WRECK, scores=(score(20, 130, before=40),)), {}, []),
    "a better head beside a lossy one": (
        measured(head(), head("z", 14, 14), scores=(score(0, 20),)),
        {},
        ["max_drop z"],
    ),
    "a trained head beside a ruined one": (
        measured(WRECK, head("z", 60, 1), scores=(score(9, 9),), **TRAINED),
        {"max_drop": 100},
        ["min_agreement", "min_part_fidelity"],
    ),
    "training that made it worse": (measured(scores=(score(12, 0, 2000),), **TRAINED), {}, ["labels"]),
    "statistics that fit better": (measured(WRECK, fits_data_better=True, **REFITTED), {}, []),
    "statistics that do not": (measured(LOSSY, **REFITTED), {}, ["max_drop"]),
    "rounding after a change": (
        measured(WRECK, steps=(measured(WRECK, fits_data_better=True, **REFITTED), measured(LOSSY)), **REFITTED),
        {},
        ["max_drop"],
    ),
    "an exact model": (measured(EXACT, **SAME), {}, []),
    "an inexact one, even without floors": (measured(**SAME), {"floors": False}, ["max_parity_error"]),
    "a looser gate on parity": (measured(**SAME), {"max_parity_error": 0.1}, []),
    "that gate on a quantized model": (measured(), {"max_parity_error": 1e-6}, []),
    "noise": (ON_NOISE, {}, ["min_fidelity"]),
    "a limit on the drop without data": (ON_NOISE, {"max_drop": 1, "min_fidelity": 5}, ["max_drop"]),
    "NaN, even without floors": (BROKEN, {"floors": False, "max_drop": 100}, ["outputs"]),
    "a failed stream": (measured(checks=STREAM), {}, ["streaming"]),
    "the same with both floors at zero": (measured(checks=STREAM), {"min_agreement": 0, "min_part_fidelity": 0}, []),
    "gates on metrics": (
        measured(metrics={"top1": 80, "loss": 2}),
        {"min_top1": 85, "min_metrics": {"top1": 70, "f1": 1}, "max_metrics": {"loss": 1}},
        ["min_top1", "min f1", "max loss"],
    ),
    "a standing gate that a float model cannot show": (measured(EXACT, **SAME), STANDING, []),
    "the same, asked of this command": (measured(EXACT, **SAME), {"min_top1": 85}, ["min_top1"]),
    "the same, where labels show it": (measured(EXACT, metrics={"top1": 80}, **SAME), STANDING, ["min_top1"]),
    "the same, of a quantized model": (measured(), STANDING, ["min_top1"]),
    "the same, against a recording": (measured(), STANDING | {"never_scores": True}, []),
    "a loss against a recording": (measured(LOSSY), STANDING | {"never_scores": True}, ["max_drop"]),
    "a speed that was not measured": (measured(), {"min_speedup": 1}, ["min_speedup"]),
    "speed and size": (measured(speedup=2, size_mb=3), {"min_speedup": 1.5, "max_size_mb": 2}, ["max_size_mb"]),
}


@pytest.mark.parametrize("case", TABLE)
def test_by_table(case):
    found, limits, wanted = TABLE[case]
    assert failed(found, **limits) == wanted


def test_a_point_of_a_regressor_is_a_hundredth_of_its_skill():
    def rise(units):
        paired = Paired("mae", 2000, units, "mae", (units - 20, units + 20), goal="min", point=80)
        return Measurements(scores=(Score(("price",), paired, 1000),))

    assert (failed(rise(60)), failed(rise(120)), failed(rise(120), max_drop=130)) == ([], ["max_drop"], [])
    assert decide(rise(120), Limits()).verdicts[0].advice.endswith("pass --max-drop 130.")


def test_advice_names_a_key_of_the_config_in_a_run():
    advice = [verdict.advice for verdict in decide(measured(WRECK), Limits(in_config=True)).verdicts]
    assert re.search(r"set max_drop = \d+ and floors = false under \[gates\]", advice[0])
    assert "set floors = false" in advice[1]


@pytest.mark.parametrize("damaged", [LOSSY, WRECK])
@pytest.mark.parametrize("asked", [None, 2])
def test_the_flags_that_a_rejection_names_are_enough(damaged, asked):
    message = decide(measured(damaged), Limits(max_drop=asked)).failure()
    drop, no_floors = re.search(r"pass --max-drop ([\d.]+?)( --no-floors)?\.$", message).groups()
    assert bool(no_floors) == (damaged is WRECK)
    assert not failed(measured(damaged), max_drop=float(drop), floors=not no_floors)


@pytest.mark.parametrize(
    ("found", "wanted"),
    [
        (measured(), None),
        (measured(head(samples=16)), r"^16 samples are too few .* About \d+ samples in --data would do"),
        (measured(head(changed=5)), r"^256 samples are too few .* About [\d,]+ labelled samples"),
        (measured(head(changed=3), scores=(score(6, 2),)), "labelled samples"),
        (measured(head(changed=3), scores=(score(150, 140, 10_000),)), None),
        (Measurements(), "Nothing was measured on data"),
        (measured(**SAME | {"tolerance": 1}), None),
    ],
)
def test_a_pass_says_what_the_samples_cannot_tell(found, wanted):
    decision = decide(found, Limits())
    assert decision.passed and (decision.doubt is None if wanted is None else re.search(wanted, decision.doubt))


def drawn(seed):
    """Measurements of one to three heads, some with labels."""
    random = np.random.default_rng(seed)
    samples, heads, scores = int(random.choice([16, 64, 256, 2000])), [], []
    for name in "abc"[: random.integers(1, 4)]:
        changed = float(np.exp(random.uniform(-2, 3.8)))
        heads.append(head(name, changed, 40 - 10 * np.log(changed + 1), min(samples, 256)))
        if random.random() < 0.5 and len(scores) == len(heads) - 1:
            flips = random.binomial(samples, changed / 100)
            lost = random.binomial(flips, random.uniform(0.2, 0.9))
            scores.append(score(lost, flips - lost, samples, name))
    return heads, tuple(scores), random.choice([Intent.NEAR, Intent.NEAR, Intent.TRAINED])


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_properties(first):
    outcomes = set()
    for heads, scores, intent in map(drawn, range(first, first + 100)):
        found = measured(*heads, scores=scores, intent=intent)
        before, decision = copy.deepcopy(found), decide(found, Limits())
        outcomes.add(decision.passed)
        assert decision == decide(found, Limits()) and found == before
        assert decide(found, Limits(floors=False)).passed
        assert all(bool(verdict.advice) != verdict.passed for verdict in decision.verdicts if verdict.passes_with)

        # Raising the limit never turns a pass into a failure.
        passes = [not failed(found, max_drop=limit) for limit in (0, 0.5, 1, 2, 5, 20, 100)]
        assert all(later >= earlier for earlier, later in itertools.pairwise(passes))

        # The value that a rejection names is enough for that output.
        for verdict in (one for one in decision.verdicts if one.name.startswith("max_drop") and not one.passed):
            assert verdict.name not in failed(found, max_drop=float(verdict.passes_with.split()[1]))

        # However well the first head scores, each other head is judged as it would be alone.
        if len(heads) > 1 and len(scores) <= 1:
            better = measured(*heads, scores=(score(0, 100, 256, "a", 50),), intent=intent)
            assert bool(failed(better)) == bool(failed(measured(*heads[1:], intent=intent)))
    assert outcomes == {True, False}
