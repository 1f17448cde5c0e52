"""Drawn models, data and commands: what is published answers as the original does, or the command stops."""

from dataclasses import replace

import drawn
import drawn_detectors
import drawn_texts
import pytest


@pytest.mark.parametrize("seed", range(36))
def test_the_answer_is_the_originals_or_is_refused(seed):
    assert drawn.outcome(drawn.draw(seed)) in drawn.OUTCOMES


@pytest.mark.parametrize("seed", range(10))
def test_so_are_a_detectors_boxes(seed):
    assert drawn_detectors.outcome(drawn_detectors.draw(seed)) in drawn.OUTCOMES


@pytest.mark.parametrize("seed", range(4))
def test_so_is_a_text_models_answer(seed):
    assert drawn_texts.outcome(drawn_texts.draw(seed)) in drawn.OUTCOMES


@pytest.mark.parametrize("command", ["predict", "export, end to end", "export, LiteRT"])
@pytest.mark.parametrize("untruth", [{"mean": (0,), "std": (1,)}, {"task": "multilabel"}])
def test_the_draws_notice_a_wrong_answer(command, untruth):
    case = replace(
        drawn.draw(0),
        heads=(drawn.Head("first", "classes", 4, is_activated=False),),
        normalisation=((0.5,), (0.25,)),
        command=command,
        data_form="none",
        states_task=True,
        states_normalisation=True,
    )
    assert drawn.outcome(case) == "decoded"
    with pytest.raises(AssertionError, match="first: scores"):
        drawn.outcome(case, **untruth)
