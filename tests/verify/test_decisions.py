"""Recognising each kind of output, and agreement against independent references."""

import numpy as np
import pytest
import torch
import torchvision
from outputs import (
    COUNT,
    KINDS,
    blobs,
    corners,
    detr,
    frames,
    judged,
    noise,
    scene,
    shaken,
    sigmoid,
    softmax,
    winning,
    yolov5,
)
from sklearn.metrics import f1_score, jaccard_score

from modeltool.core.errors import InputError
from modeltool.verify.decisions.facts import Facts
from modeltool.verify.judging.limits import Limits


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_recognised_and_only_a_wreck_fails(kind):
    reference = KINDS[kind]()
    good = judged(
        reference, {name: a * (1 + 1e-4 * noise(*a.shape) * (kind != "numbers")) for name, a in reference.items()}
    )
    assert [(spec.decoder, spec.is_certain) for spec in good.output_spec] == [(kind, True)]
    assert good.passed and good.agreement == (None if kind in ("numbers", "images") else 100)
    constant = {name: np.broadcast_to(a.mean(0), a.shape) for name, a in reference.items()}
    of_other_samples = {name: np.roll(a, 1, 0) for name, a in reference.items()}
    assert not judged(reference, constant).passed and not judged(reference, of_other_samples).passed


def test_the_prototypes_of_yolo_masks_are_not_classes():
    rows, maps = yolov5()["y"], softmax(blobs(6), 1)
    outputs = {"y": np.concatenate([rows, 3 * noise(*rows.shape[:2], 6)], 2), "maps": maps}
    assert [spec.decoder for spec in judged(outputs, outputs).output_spec] == ["yolov5", "numbers"]
    outputs["y"] = rows
    assert [spec.decoder for spec in judged(outputs, outputs).output_spec] == ["yolov5", "masks"]


def test_classes_agree_as_their_winners_do():
    reference = {"y": winning(400, 10)}
    other = shaken(reference, 1.0)
    found = judged(reference, other, {"x": noise(400, 3)})
    low, high = found.agreement_interval
    assert found.agreement == pytest.approx(100 * (reference["y"].argmax(1) == other["y"].argmax(1)).mean())
    assert low < found.agreement < high < low + 12


def test_masks_agree_by_the_iou_of_the_classes_that_occur():
    reference = np.concatenate([blobs(3), np.full((COUNT, 1, 32, 32), -20, "f")], 1)
    other = np.roll(reference, 1, -1)
    expected = jaccard_score(reference.argmax(1).ravel(), other.argmax(1).ravel(), average="macro")
    assert judged({"y": reference}, {"y": other}, task="segmentation").agreement == pytest.approx(
        100 * expected, abs=0.2
    )


def test_labels_agree_by_f1():
    reference, other = (sigmoid(12 * noise(300, 7) - 4 + shift * noise(300, 7, seed=1)) for shift in (0, 6))
    found = judged({"y": reference}, {"y": other}, {"x": noise(300, 3)})
    assert found.agreement == pytest.approx(100 * f1_score(reference > 0.5, other > 0.5, average="micro"), abs=0.5)


@pytest.mark.parametrize("seed", range(3))
def test_boxes_agree_as_torchvision_decodes_them(seed):
    def decoded(rows):
        scores, labels = (torch.tensor(rows[:, 5:]) * torch.tensor(rows[:, 4:5])).max(1)
        boxes = torch.tensor(corners(rows[:, :4]))
        kept = torchvision.ops.batched_nms(boxes, scores, labels, 0.45)
        kept = kept[scores[kept] > 0.25]
        return boxes[kept], labels[kept]

    reference = yolov5()["y"]
    other = reference.copy()
    other[..., :4] += 1.2 * noise(COUNT, 252, 4, seed=seed)
    other[..., 4] *= noise(COUNT, 252, seed=seed) > -1
    hits = count = 0
    for (ours, labels), (theirs, their_labels) in zip(map(decoded, reference), map(decoded, other), strict=True):
        overlaps = torchvision.ops.box_iou(ours, theirs) * (labels[:, None] == their_labels)
        hits += sum(int((overlaps >= least / 100).any(1).sum()) for least in range(50, 100, 5)) / 10
        count += len(ours) + len(theirs)
    assert 30 < 200 * hits / count < 90
    assert judged({"y": reference}, {"y": other}).agreement == pytest.approx(200 * hits / count, abs=1)


def test_a_text_that_only_shifts_in_time_is_the_same_text():
    reference = softmax(frames())
    assert judged({"y": reference}, {"y": np.roll(reference, 1, 1)}).agreement > 99
    assert judged({"y": reference}, {"y": np.roll(reference, 1, 1)}, task="tokens").agreement < 50


def test_padding_holds_no_decisions():
    reference, mask = winning(COUNT, 12, 9), (np.arange(12) < 5) * np.ones((COUNT, 1), np.int64)
    other = np.where(mask[..., None], reference, -reference)
    found = judged({"logits": reference}, {"logits": other}, {"input_ids": mask, "attention_mask": mask})
    assert found.passed and found.agreement == 100 and found.part_fidelity_db > 100


def test_near_ties_raise_no_alarm():
    reference = winning(COUNT, 10)
    reference = np.concatenate([reference, reference + 1e-3 * noise(COUNT, 10, seed=4)], 1)  # each class has a twin
    other = shaken({"logits": reference}, 0.01)
    assert (other["logits"].argmax(1) == reference.argmax(1)).mean() < 0.7
    assert judged({"logits": reference}, other).agreement == 100


def test_a_box_at_the_threshold_may_cross_it():
    boxes, logits = scene(84)
    sides = (
        {"y": np.concatenate([boxes, sigmoid(logits).clip(max=top)], -1).transpose(0, 2, 1)} for top in (0.255, 0.245)
    )
    assert judged(*sides).agreement == 100


def test_photos_without_objects_give_too_few_decisions_and_the_worst_part_judges():
    boxes, logits = scene(84)
    empty = {"y": np.concatenate([boxes, sigmoid(logits.clip(max=-2.5))], -1).transpose(0, 2, 1)}
    blind = {"y": empty["y"] * (np.arange(10) < 4)[:, None].astype("f")}
    found = judged(empty, shaken(empty, 0.02))
    assert found.passed and found.agreement is None and not found.agreements[0].is_enough
    assert not judged(empty, blind).passed and "class scores" in judged(empty, blind).worst_part
    assert not judged(empty, empty, limits=Limits(min_agreement=90)).passed


def test_losing_the_rare_class_fails_although_most_samples_agree():
    reference = np.where(np.arange(400)[:, None] % 20 == 0, [-3.0, 3], [3.0, -3]).astype("f") + 0.3 * noise(400, 2)
    found = judged({"logits": reference}, {"logits": reference + np.float32([4, -4])}, {"x": noise(400, 3)})
    assert found.agreement == 95 and not found.passed


def test_decisions_outrank_decibels_only_where_the_kind_is_known():
    reference = 2 * noise(200, 4)
    other, inputs = {"y": 0.3 * reference + 0.3 * noise(200, 4, seed=1)}, {"x": noise(200, 3)}
    in_doubt, known = (
        judged({"y": reference}, other, inputs),
        judged({"y": reference}, other, inputs, Limits(max_drop=100), task="classification"),
    )
    assert known.part_fidelity_db < 4 and known.passed
    assert not in_doubt.output_spec[0].is_certain and not in_doubt.passed


def test_only_its_own_setting_lowers_a_floor():
    reference = yolov5()
    blind = {"y": reference["y"] * (np.arange(11) != 4).astype("f")}
    for limits in (Limits(), Limits(tolerance=1e9), Limits(min_fidelity=10), Limits(min_part_fidelity=0)):
        assert not judged(reference, blind, limits=limits).passed
    assert not judged(reference, blind, limits=Limits(min_agreement=0)).passed
    assert judged(reference, blind, limits=Limits(min_agreement=0, min_part_fidelity=0)).passed


def test_the_architecture_tells_a_sigmoid_detr_from_a_softmax_one():
    outputs = detr()
    for name, decoder in (("detr", "detr"), ("deformabledetr", "detr-sigmoid"), ("rtdetrv2", "detr-sigmoid")):
        facts = Facts(architecture=f"transformers:{name}forobjectdetection")
        assert judged(outputs, outputs, facts=facts).output_spec[0].decoder == decoder


def test_every_output_is_judged():
    reference = {"logits": winning(COUNT, 10), "depth": 5 + 0.1 * noise(COUNT, 1)}
    found = judged(reference, reference | {"depth": np.full((COUNT, 1), 5, "f")})
    assert found.agreement == 100 and found.worst_part == "depth" and not found.passed


@pytest.mark.parametrize(
    ("decode", "kind"),
    [
        (lambda y: y.argmax(1), "chosen classes"),
        (lambda y: [set(np.flatnonzero(row > 2)) for row in y], "sets of labels"),
        (lambda y: ["abcdefghij"[row.argmax()] * 3 for row in y], "token sequences"),
        (lambda y: [np.array([[0.0, 0, 5, 5, 0.9, row.argmax()]]) for row in y], "detections"),
    ],
)
def test_a_function_of_the_users_decodes(decode, kind):
    reference = winning(COUNT, 10)
    other = np.where(np.arange(COUNT)[:, None] % 2, reference, np.roll(reference, 1, 1))
    found = judged({"y": reference}, {"y": other}, decode=decode)
    assert found.output_spec[0].kind == kind and found.agreement == pytest.approx(50, abs=2) and not found.passed


def test_a_decoder_that_does_not_fit_is_named():
    outputs = KINDS["classes"]()
    with pytest.raises(InputError, match="yolov8 fits none of the outputs"):
        judged(outputs, outputs, decode="yolov8")
    with pytest.raises(InputError, match=r"Unknown decoder 'yolo8'.*yolov8"):
        judged(outputs, outputs, decode="yolo8")
    with pytest.raises(InputError, match="gave 1 decisions for 48 samples"):
        judged(outputs, outputs, decode=lambda _: [1])


@pytest.mark.parametrize("seed", range(40))
def test_any_output_agrees_with_itself_and_nothing_crashes(seed):
    random = np.random.default_rng(seed)
    count, outputs = int(random.choice([1, 2, 20])), {}
    for name in ("logits", "boxes", "y")[int(random.integers(3)) :]:
        values = noise(count, *random.choice([1, 2, 4, 6, 17], random.integers(5)), seed=seed)
        forms = (
            values,
            sigmoid(values),
            softmax(values),
            0 * values,
            values > 0,
            np.where(values > 1, -np.inf, values),
        )
        outputs[name] = forms[random.integers(len(forms))]
    found = judged(outputs, outputs, {"x": noise(count, *random.choice([1, 3, 17], random.integers(4)))})
    assert found.passed and found.agreement in (None, 100)
    judged(outputs, {name: np.flip(array) for name, array in outputs.items()})
