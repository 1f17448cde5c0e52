"""Each kind of output from both sides: damage that an application would see fails, and rounding noise passes."""

import tracemalloc

import numpy as np
import pytest
from outputs import COUNT, blobs, corners, frames, judged, noise, scene, shaken, sigmoid, softmax, winning, yolov8

from modeltool.options.groups import ScoreOptions
from modeltool.verify.boxes import matches
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.facts import Facts
from modeltool.verify.judging.agreement import SAME_TOKENS, agreement_of, tally_of_choices
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.meaning import meaning_of
from modeltool.verify.judging.reference import Reference
from modeltool.verify.parity import comparison_of, measure

ROWS = {"x": noise(400, 3)}

FLOORS_ALONE = Limits(max_drop=1e9)


def noisy(array, decibels=30, seed=5):
    return (array + 10 ** (-decibels / 20) * array.std() * noise(*array.shape, seed=seed)).astype("f")


def changed(array, place, change):
    array = array.copy()
    array[place] = change(array[place])
    return array


def verdict(reference, other, inputs=None, **options):
    sides = (side if isinstance(side, dict) else {"y": side} for side in (reference, other))
    return judged(*sides, inputs, FLOORS_ALONE, **options)


def note_of(found):
    return " ".join(verdict.note for verdict in found.verdicts if not verdict.passed)


def judged_singly(reference, other):
    """Outputs whose length depends on the data, as a list of one dict for each sample."""
    batches = [Seen({"x": noise(1, 3, 64, 64, seed=at)}, outputs) for at, outputs in enumerate(reference)]
    meaning = meaning_of(batches, Facts(), ScoreOptions())
    return comparison_of("float", "other", "cpu", measure(Reference(batches, meaning), other), FLOORS_ALONE)


@pytest.mark.parametrize("form", [lambda y: y, softmax, lambda y: y.argmax(1), lambda y: sigmoid(3 * y - 12)])
def test_a_class_that_is_never_predicted(form):
    logits = winning(400, 25)
    assert verdict(form(logits), form(noisy(logits, 18)), ROWS).passed
    found = verdict(form(logits), form(changed(noisy(logits), np.s_[:, 7], lambda y: y - 9)), ROWS)
    assert found.agreement > 90 and "class 7" in note_of(found)


@pytest.mark.parametrize("damage", [lambda y: y - 9, lambda y: 0 * y])
def test_a_class_that_no_sample_has_is_seen_in_its_logits(damage):
    logits = winning(COUNT, 1000)
    assert verdict(logits, noisy(logits, 10)).passed
    assert "channel 123" in note_of(verdict(logits, changed(noisy(logits, 20), np.s_[:, 123], damage)))


def test_a_class_that_a_detector_a_segmenter_or_a_reader_loses():
    boxes, masks, text = yolov8()["y"], blobs(8), frames()
    assert "class 2" in note_of(verdict(boxes, changed(boxes, np.s_[:, 6], lambda y: 0 * y)))
    assert "class 2" in note_of(verdict(softmax(masks, 1), softmax(changed(masks, np.s_[:, 2], lambda y: y - 20), 1)))
    assert not verdict(text, changed(text, np.s_[..., 5], lambda y: y - 20), task="ctc").passed


def test_logits_that_keep_only_their_winner():
    logits = winning(COUNT, 100)
    assert not verdict(logits, np.where(logits > 6, logits, noise(COUNT, 100, seed=3))).passed
    assert verdict(logits, noisy(logits, 8)).passed and verdict(logits, logits + 5).passed


def best(scores, count=5):
    return np.argsort(-scores)[:, :count]


@pytest.mark.parametrize("order", [[4, 3, 2, 1, 0], [1, 0, 2, 3, 4], [0, 4, 3, 2, 1], [0, 7, 8, 9, 6], [1, 2, 3, 4, 0]])
def test_a_ranking_in_another_order(order):
    scores = winning(400, 100)
    values = np.sort(scores)[:, ::-1][:, :5]
    assert not verdict(best(scores), best(scores, 10)[:, order], ROWS).passed
    assert not verdict({"v": values, "i": best(scores)}, {"v": values, "i": best(scores, 10)[:, order]}, ROWS).passed


@pytest.mark.parametrize("count", [2, 5, 100])
def test_near_equal_entries_of_a_ranking_may_swap(count):
    scores = winning(400, 1000)
    assert verdict(best(scores, count), best(noisy(scores, 15), count), ROWS).passed


def test_wrong_indices_and_tokens():
    ids = winning(400, 12, 9).argmax(-1)
    assert not verdict(ids[:, 0], (ids[:, 0] + 1) % 9, ROWS).passed and not verdict(ids, ids[:, ::-1], ROWS).passed
    texts = [{"ids": row[: 5 + at % 7]} for at, row in enumerate(ids[:COUNT])]
    assert judged_singly(texts, texts).passed
    assert not judged_singly(texts, [{"ids": text["ids"][::-1]} for text in texts]).passed


def test_rounded_quantities_are_no_indices():
    values, facts = 100 + 30 * noise(400, 6), Facts(names=("y",), makers={"y": "Round"})
    for dtype, known in (("uint8", None), ("int64", facts)):
        whole, near, far = (side.clip(0, 255).astype(dtype) for side in (values, noisy(values), values[::-1]))
        assert verdict(whole, near, ROWS, facts=known).passed and not verdict(whole, far, ROWS, facts=known).passed


@pytest.mark.parametrize("clip", [lambda p: p.clip(max=0.55), lambda p: p.clip(max=0.8), lambda p: p.clip(min=0.2)])
def test_clipped_probabilities(clip):
    for chances in (softmax(4 * noise(COUNT, 5)), sigmoid(12 * noise(COUNT, 7) - 4), softmax(blobs(3), 1)):
        assert not verdict(chances, clip(chances)).passed and verdict(chances, (255 * chances).round() / 255).passed
    boxes = yolov8()["y"]
    assert not verdict(boxes, changed(boxes, np.s_[:, 4:], clip)).passed


@pytest.mark.parametrize("shape", [(34,), (17, 2), (17, 3), (68, 2), (468, 3)])
@pytest.mark.parametrize("damage", [lambda y: 0 * y + y.mean(0), lambda y: y + 0.1, lambda y: y[::-1]])
def test_one_wrong_landmark(shape, damage):
    points = 0.5 + 0.1 * noise(1, *shape) + 0.05 * noise(400, *shape)
    good = shaken({"y": points}, 0.1)["y"]
    assert verdict(points, good, ROWS).passed and not verdict(points, changed(good, np.s_[:, 8], damage), ROWS).passed


@pytest.mark.parametrize(
    ("place", "change", "passes"),
    [
        (np.s_[:, :4], lambda y: y + 0.1 * noise(*y.shape), True),
        (np.s_[:, :2], lambda y: y + 1.2, False),
        (np.s_[:, :1], lambda y: y + 2, False),
        (np.s_[:, 2:4], lambda y: 1.1 * y, False),
        (np.s_[:, 2:4], lambda y: 0.85 * y, False),
    ],
)
def test_boxes_that_still_overlap_by_half(place, change, passes):
    boxes = yolov8()["y"]
    for inputs in (None, {"x": noise(COUNT, 3)}):
        assert verdict(boxes, changed(boxes, place, change), inputs).passed == passes


def posed():
    boxes, logits = scene(84, 1)
    points = boxes[..., None, :2] + 0.2 * boxes[..., None, 2:] * noise(COUNT, 84, 17, 2)
    points = np.concatenate([points, sigmoid(4 * noise(COUNT, 84, 17, 1) + 2)], -1).reshape(COUNT, 84, 51)
    return np.concatenate([boxes, sigmoid(logits), points], -1).transpose(0, 2, 1)


@pytest.mark.parametrize(
    ("place", "change", "passes"),
    [
        (np.s_[:, 5::3], lambda y: y + 0.3 * noise(*y.shape), True),
        (np.s_[:, 7::3], lambda y: y + 0.05 * noise(*y.shape), True),
        (np.s_[:, 5::3], lambda y: y + 1.5, False),
        (np.s_[:, 5 + 3 * 9], lambda y: y + 3, False),
        (np.s_[:, 7::3], lambda y: 0 * y, False),
        (np.s_[:, 7::3], lambda y: 0 * y + 1, False),
        (np.s_[:, 7 + 3 * 4], lambda y: 0 * y, False),
    ],
)
def test_key_points(place, change, passes):
    assert verdict(posed(), changed(posed(), place, change)).passed == passes


@pytest.mark.parametrize("form", [lambda y: y, sigmoid, lambda y: (y[:, 0] > 0).astype(int)])
def test_small_objects_in_a_mask(form):
    large = noise(COUNT, 1, 64, 64) - 6
    large[:, :, 8:40, 5:45] += 12
    both = large.copy()
    for at, image in enumerate(both):
        image[:, 50:53, at : at + 3] += 12
    found = verdict(form(both), form(large), task="segmentation")
    assert found.agreement > 95 and "patches" in note_of(found)
    assert verdict(form(both), form(np.roll(noisy(both, 15), 1, -1)), task="segmentation").passed


def instances(seed=None):
    """Each image's objects as Mask R-CNN gives them. With a seed there is noise, and near-equal scores swap."""
    boxes, random, found = corners(scene(5)[0]), np.random.default_rng(seed), []
    for at, own in enumerate(boxes):
        count, share = 2 + at % 4, seed is not None
        rows, columns = np.ogrid[:64, :64]
        centres, radii = (
            (own[:, :2] + own[:, 2:]).T[..., None, None] / 2,
            (own[:, 2:] - own[:, :2]).T[..., None, None] / 2,
        )
        logits = 4 - 4 * np.hypot((columns - centres[0]) / radii[0], (rows - centres[1]) / radii[1])
        scores = 0.8 + 0.01 * noise(5, seed=at) + share * random.normal(0, 0.01, 5)
        order = np.argsort(-scores[:count])
        masks = sigmoid(logits + share * random.normal(0, 0.2, logits.shape))[:, None]
        outputs = {"boxes": own + share * random.normal(0, 0.1, (5, 4)), "scores": scores, "masks": masks}
        found.append({name: array[order].astype("f") for name, array in outputs.items()} | {"labels": order % 3})
    return found


def test_instance_masks_go_with_their_boxes():
    assert judged_singly(instances(), instances(1)).passed
    for damage in (lambda masks: 0 * masks, lambda masks: masks[::-1], lambda masks: np.roll(masks, 4, -1)):
        wrong = [outputs | {"masks": damage(outputs["masks"])} for outputs in instances(1)]
        assert "instance masks" in note_of(judged_singly(instances(), wrong))


def test_the_masks_of_yolo_count_only_where_it_finds_something():
    rows, maps = np.concatenate([yolov8()["y"], 2 * noise(COUNT, 8, 84)], 1), noise(COUNT, 8, 16, 16)
    is_empty = rows[:, 4:10].max(1, keepdims=True) < 0.1
    good = changed(rows, np.s_[:, 10:], lambda y: np.where(is_empty, -y, noisy(y)))
    assert verdict({"y": rows, "maps": maps}, {"y": good, "maps": noisy(maps)}).passed
    assert not verdict({"y": rows, "maps": maps}, {"y": changed(rows, np.s_[:, 10:], np.negative), "maps": maps}).passed


@pytest.mark.parametrize("order", ["nxyXYcs", "nxyXYsc", "ncsxyXY", "csxyXY", "xyXYcs"])
def test_the_columns_of_an_nms_output(order):
    def table(outputs):
        columns = dict(zip("xyXY", outputs["boxes"].T, strict=True))
        columns |= {"n": 0 * outputs["scores"], "c": outputs["labels"], "s": outputs["scores"]}
        return {"y": np.stack([columns[letter] for letter in order], 1).astype("f")}

    reference, good = list(map(table, instances())), judged_singly(*(list(map(table, instances(s))) for s in (None, 1)))
    assert good.passed and good.output_spec[0].kind == "detections"
    for name, change in (("boxes", 2), ("labels", 1), ("scores", -0.6)):
        assert not judged_singly(reference, [table(o | {name: o[name] + change}) for o in instances()]).passed


def test_a_padded_list_ends_at_its_count():
    boxes, scores = corners(scene(8)[0]), np.sort(sigmoid(noise(COUNT, 8)))[:, ::-1]
    reference = {
        "num_dets": np.full((COUNT, 1), 4),
        "boxes": boxes,
        "scores": scores,
        "classes": np.ones((COUNT, 8), int),
    }
    assert verdict(reference, reference | {"boxes": changed(boxes, np.s_[:, 4:], np.zeros_like)}).passed
    assert not verdict(reference, reference | {"num_dets": np.ones((COUNT, 1), int)}).passed


@pytest.mark.parametrize("faces", ["some", "none", "everywhere"])
@pytest.mark.parametrize(("form", "names"), [(softmax, ("loc", "conf", "landms")), (np.array, ("c", "b", "a"))])
def test_heads_with_offsets_scores_and_landmarks(faces, form, names):
    found = scene(330, 1)[1][:8]
    logits = {"some": found, "none": found.clip(max=-4), "everywhere": 0.1 * noise(8, 330, 1)}[faces]
    raw = noise(8, 330, 4), np.concatenate([-logits, logits], -1) / 2, noise(8, 330, 10) + noise(1, 1, 10)

    def heads(offsets, scores, landmarks):
        return dict(sorted(zip(names, (offsets, form(scores), landmarks), strict=True)))

    assert verdict(heads(*raw), heads(*(noisy(array, 36) for array in raw))).passed
    for at in range(3):
        assert not verdict(heads(*raw), heads(*raw[:at], raw[at][::-1], *raw[at + 1 :])).passed


def test_the_masks_of_queries_are_no_rivals():
    masks = np.repeat(blobs(3)[:, 1:] - 6, 6, 1)
    reference = {"class_logits": winning(COUNT, 12, 9), "mask_logits": masks + 0.05 * noise(*masks.shape)}
    assert verdict(reference, {name: noisy(array, 20) for name, array in reference.items()}).passed
    assert not verdict(reference, reference | {"mask_logits": masks[::-1]}).passed


def peak_bytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("is_sorted", [False, True])
def test_long_lists_pair_in_little_memory(is_sorted):
    random = np.random.default_rng(0)
    boxes, scores = corners(np.c_[random.uniform(0, 4000, (6000, 2)), np.full((6000, 2), 9)]), random.random(6000)
    order = np.argsort(-scores - random.normal(0, 0.002, 6000)) if is_sorted else np.arange(6000)
    sides, pairs = ({"boxes": boxes, "scores": scores}, {"boxes": boxes[order] + 0.1, "scores": scores[order]}), []
    assert peak_bytes(lambda: pairs.extend(matches(*sides))) < 40e6
    assert len(pairs[0]) == 6000 and np.array_equal(pairs[0], order[pairs[1]])


def test_a_vocabulary_is_not_held_for_each_sample():
    tallies = [tally_of_choices(row, row) for row in np.random.default_rng(0).integers(0, 50_000, (500, 20))]
    assert peak_bytes(lambda: agreement_of(tallies, SAME_TOKENS, ("y",))) < 10e6
