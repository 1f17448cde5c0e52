"""The estimate of the loss without labels, against the true loss of simulated models whose labels are known."""

import numpy as np
import pytest
from outputs import blobs, judged, noise, sigmoid, softmax

from modeltool.verify.boxes import paired_overlaps
from modeltool.verify.judging.loss import Loss
from modeltool.verify.judging.margins import Margins

POPULATION, SAMPLES = 40_000, 256


def classifier(classes, separation):
    """The best logits for classes that are Gaussian clouds, and the labels."""
    labels = np.random.default_rng(0).integers(0, classes, POPULATION)
    return separation * (noise(POPULATION, classes) + separation * np.eye(classes, dtype="f")[labels]), labels


def estimates(reference, other, draws=12, **options):
    inputs = {"x": noise(SAMPLES, 3)}
    parts = (slice(at * SAMPLES, (at + 1) * SAMPLES) for at in range(draws))
    return [judged({"y": reference[part]}, {"y": other[part]}, inputs, **options) for part in parts]


@pytest.mark.parametrize(("classes", "separation"), [(2, 1.5), (2, 3), (10, 2.5), (10, 4), (100, 3.5)])
@pytest.mark.parametrize("form", [lambda y: y, lambda y: 7 * y, softmax], ids=["logits", "overconfident", "softmax"])
def test_the_estimate_is_within_a_factor_of_two_of_the_true_loss(classes, separation, form):
    logits, labels = classifier(classes, separation)
    for level in np.arange(0.2, 2, 0.1):
        noisy = logits + level * separation * noise(POPULATION, classes, seed=1)
        if (lost := 100 * np.mean((logits.argmax(1) == labels) * 1.0 - (noisy.argmax(1) == labels))) > 3:
            break
    found = estimates(form(logits), form(noisy), task="classification")
    assert lost / 2 < np.mean([one.losses[0].points for one in found]) < 2 * lost
    assert np.mean([one.passed for one in found]) < 0.3


@pytest.mark.parametrize("scale", [0.3, 1, 3])
def test_logits_that_only_change_their_scale_lose_nothing(scale):
    logits, _ = classifier(10, 2.5)
    assert all(one.losses[0].points < 1e-3 for one in estimates(logits, scale * logits, 2, task="classification"))


def test_confident_decisions_that_change_are_lost_in_full():
    logits, _ = classifier(10, 2)
    other, clear = logits.copy(), np.diff(np.sort(logits)[:, -2:]).ravel() > 3
    other[clear & (np.arange(POPULATION) % 4 == 0)] *= -1
    (found,) = estimates(logits, other, 1, task="classification")
    assert found.losses[0].points >= 0.95 * 100 * np.mean((other != logits).any(1)[:SAMPLES]) and not found.passed


@pytest.mark.parametrize("units", [1e-3, 1, 1e5])
def test_a_regressor_is_estimated_in_points_and_limited_in_its_own_units(units):
    truth = noise(POPULATION, 1)
    reference = units * (truth + 0.25 * noise(POPULATION, 1, seed=1))
    other = reference + units * 0.15 * noise(POPULATION, 1, seed=2)
    rise = np.abs(other - units * truth).mean() - np.abs(reference - units * truth).mean()
    (found,) = estimates(reference, other, 1, task="regression")
    assert found.losses[0].points * found.losses[0].point == pytest.approx(rise, rel=0.25) and not found.passed
    assert float(found.would_pass_with.removeprefix("--max-drop ")) == pytest.approx(rise, rel=0.3)


def test_masks_lose_what_changes_where_the_reference_has_no_close_calls():
    logits = blobs(3)
    shifted = np.roll(logits, 1, -1)
    masks = [(logits.argmax(1) == label, shifted.argmax(1) == label) for label in range(3)]
    lost = 100 - 100 * np.mean([(a & b).sum() / (a | b).sum() for a, b in masks])
    assert judged({"y": logits}, {"y": shifted}, task="segmentation").losses[0].points == pytest.approx(lost, rel=0.3)


@pytest.mark.parametrize("form", [lambda y: y, sigmoid])
def test_several_labels(form):
    labels = noise(POPULATION, 6) > 0.8
    logits = 2.5 * (noise(POPULATION, 6, seed=1) + 2.5 * (labels - 0.5)) - 1.3
    noisy = logits + 1.4 * noise(POPULATION, 6, seed=2)
    before, after = (200 * ((y > 0) & labels).sum() / ((y > 0).sum() + labels.sum()) for y in (logits, noisy))
    points = np.mean([one.losses[0].points for one in estimates(form(logits), form(noisy), 4, task="multilabel")])
    assert (before - after) / 2 < points < 2 * (before - after)


def test_a_guessed_kind_only_makes_the_estimate_stricter():
    reference = 2 * noise(SAMPLES, 4)
    guessed, stated = (estimates(reference, reference + 1, 1, task=task)[0] for task in (None, "classification"))
    assert not guessed.output_spec[0].is_certain
    assert stated.losses[0].points < 0.1 and guessed.losses[0].points > 3


@pytest.mark.parametrize("last", [0.1, -np.inf, -1e9])
def test_ties_and_forbidden_classes_are_no_loss_for_a_model_that_keeps_them(last):
    logits = np.random.default_rng(0).integers(0, 3, (200, 1, 5)).astype("float32") + 0.1
    logits[..., -1] = last
    assert Margins(list(logits)).flips(list(logits)).share == 0


@pytest.mark.parametrize(("metric", "is_lowered"), [("top1", True), ("map", False), (None, False)])
def test_only_a_classifier_is_taken_to_lose_less_by_pruning_than_by_noise(metric, is_lowered):
    loss = Loss(("y",), 0, 0, metric, 9, 1, 5, 0, SAMPLES).given(5)
    assert (loss.after_distillation().points < loss.points) == is_lowered


@pytest.mark.parametrize(("moved", "passes"), [(0.1, True), (0.8, False)])
def test_small_moves_cost_a_precise_detector_what_its_map_shows(moved, passes):
    """Boxes of 40 pixels, one a picture, that the reference places with an error of 0.35 pixels a side."""
    truth = np.array([10, 12, 50, 52], "f")
    reference = truth + 0.35 * noise(SAMPLES, 4)
    other = reference + moved * noise(SAMPLES, 4, seed=1)

    def mean_precision(boxes):
        overlaps = paired_overlaps(boxes, np.broadcast_to(truth, boxes.shape))
        return 100 * (overlaps[:, None] >= np.linspace(0.5, 0.95, 10)).mean()

    def outputs(boxes):
        anchors = np.tile(np.array([32, 32, 8, 8, 0.01, 0.01], "f")[:, None], (SAMPLES, 1, 84))
        anchors[:, :2, 0], anchors[:, 2:4, 0] = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        anchors[:, 4, 0] = 0.95
        return {"y": anchors}

    found = judged(outputs(reference), outputs(other), decode="yolov8")
    assert found.passed == passes
    assert found.losses[0].points == pytest.approx(mean_precision(reference) - mean_precision(other), rel=0.5, abs=0.3)
