"""Metrics, against scikit-learn, torch and closed forms. An identity model makes the inputs its outputs."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from sklearn import metrics
from support import NET, Wired, cli, cli_json
from torch import nn
from torch.nn import functional

import modeltool

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(0, 8, 203)
LOGITS = (RANDOM.normal(size=(203, 8)) + 2 * np.eye(8)[LABELS]).astype(np.float32)


def score(outputs, targets, model=None, **options):
    return modeltool.evaluate(model or nn.Identity(), (outputs, targets), **options)


def test_top_k_with_intervals():
    report = score(LOGITS, LABELS, top_k=3)
    for k in (1, 3, 5):
        assert report.metrics[f"top{k}"] == pytest.approx(100 * metrics.top_k_accuracy_score(LABELS, LOGITS, k=k))
    interval = stats.binomtest(int((LOGITS.argmax(1) == LABELS).sum()), 203).proportion_ci(method="wilson")
    assert report.intervals["top1"] == pytest.approx((100 * interval.low, 100 * interval.high))


def test_per_class_figures():
    report = score(LOGITS, LABELS, per_class=True)
    assert report.confusion == metrics.confusion_matrix(LABELS, LOGITS.argmax(1)).tolist()
    expected = metrics.precision_recall_fscore_support(LABELS, LOGITS.argmax(1))
    for name, values in zip(("precision", "recall", "f1"), expected, strict=False):
        assert [row[name] for row in report.per_class] == pytest.approx(100 * values)


@pytest.mark.parametrize(
    ("ending", "kind"), [(nn.Identity(), "logits"), (nn.Softmax(1), "probabilities"), (nn.LogSoftmax(1), "log-prob")]
)
@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy(ending, kind, soft):
    weights, labels = torch.linspace(0.5, 2, 8), torch.tensor(LABELS)
    labels = 0.92 * torch.eye(8)[labels] + 0.01 if soft else labels
    options = {"label_smoothing": 0.1} | ({} if soft else {"ignore_index": 3})
    expected = functional.cross_entropy(torch.tensor(LOGITS), labels, weights, **options)
    report = score(LOGITS, labels, ending, class_weights=weights, **options)
    assert report.loss == pytest.approx(float(expected), 1e-5)
    assert report.output_kind.startswith(kind)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid()])
@pytest.mark.parametrize("width", [1, 4])
def test_binary_and_multilabel(ending, width):
    logits = LOGITS[:, :width].round(1)
    truth = (logits + RANDOM.normal(size=logits.shape) > 0).astype(np.float32)
    report = score(logits, truth, ending)
    assert report.task == ("binary" if width == 1 else "multilabel")
    f1 = metrics.f1_score(truth, logits > 0, average="binary" if width == 1 else "macro")
    loss = functional.binary_cross_entropy_with_logits(torch.tensor(logits), torch.tensor(truth))
    expected = (100 * f1, 100 * metrics.roc_auc_score(truth, logits), float(loss))
    assert (report.metrics["f1"], report.metrics["auroc"], report.loss) == pytest.approx(expected, 1e-4)


def test_regression():
    targets = LOGITS[:, :2] + RANDOM.normal(size=(203, 2))
    report = score(LOGITS[:, :2], targets)
    assert report.metrics["mae"] == pytest.approx(metrics.mean_absolute_error(targets, LOGITS[:, :2]))
    assert report.metrics["rmse"] == pytest.approx(metrics.mean_squared_error(targets, LOGITS[:, :2]) ** 0.5)


def test_segmentation_resizes_outputs_to_the_mask():
    maps, masks = torch.randn(5, 3, 4, 6), RANDOM.choice([0, 1, 2, 255], (5, 8, 12))
    report = score(maps, masks, Wired(lambda m, x: {"aux": -x, "out": x}))
    said = functional.interpolate(maps, (8, 12), mode="bilinear").argmax(1).numpy()[masks != 255]
    truth = masks[masks != 255]
    assert report.metrics["miou"] == pytest.approx(100 * metrics.jaccard_score(truth, said, average="macro"))
    assert report.metrics["pixel_accuracy"] == pytest.approx(100 * metrics.accuracy_score(truth, said))


def find_bright_box(_, x):
    rows, columns = (x[0, 0] > 0.9).nonzero().T
    box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()
    return [{"boxes": box[None], "scores": x[0, 1].amax()[None], "labels": torch.tensor([7])}]


def test_detection_maps_boxes_back_to_the_image():
    pytest.importorskip("pycocotools")
    document = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "patch"}]}
    for number, left in enumerate((8, 40)):
        image = Image.new("RGB", (128, 64))
        image.paste((255, 255 - 50 * number, 0), (left, 16, left + 32, 48))
        image.save(f"{number}.png")
        document["images"].append({"id": number, "file_name": f"{number}.png"})
        # The second box overlaps its detection by 0.6: a hit at three of the ten thresholds.
        document["annotations"].append({"image_id": number, "category_id": 7, "bbox": [left + 8 * number, 16, 32, 32]})
    Path("coco.json").write_text(json.dumps(document))
    options = {"input_shape": "1x3x64x64", "letterbox": True, "interpolation": "nearest"}
    report = modeltool.evaluate(Wired(find_bright_box), "coco.json", **options)
    assert report.metrics["map50"] == pytest.approx(100)
    assert report.metrics["map"] == pytest.approx(100 * (3 + 7 * 51 / 101) / 10)


def test_a_metric_of_your_own_sees_the_whole_set():
    report = score(LOGITS, LABELS, metric=lambda out, y: {"kappa": metrics.cohen_kappa_score(y, out.argmax(1))})
    assert report.metrics == {"kappa": metrics.cohen_kappa_score(LABELS, LOGITS.argmax(1))}


def test_the_paired_difference():
    shift = torch.eye(8)[0]
    before, after = LOGITS.argmax(1), (LOGITS + shift.numpy()).argmax(1)
    change = (after == LABELS).astype(float) - (before == LABELS)
    limit = abs(100 * change.mean())
    report = score(LOGITS, LABELS, Wired(lambda m, x: (x + shift, x)), baseline=nn.Identity(), max_drop=limit)
    paired = report.baseline
    assert (paired.difference, paired.agreement) == pytest.approx((100 * change.mean(), 100 * (before == after).mean()))
    assert [int(flip.sample) for flip in paired.flipped] == np.flatnonzero(change).tolist()
    assert paired.interval == pytest.approx(
        100 * np.array(stats.norm.interval(0.95, change.mean(), stats.sem(change))), abs=0.4
    )
    assert report.passed
    assert any("too few" in warning for warning in report.warnings)


def test_suspicious_results():
    assert any("chance" in warning for warning in score(LOGITS, (LABELS + 1) % 8).warnings)
    with pytest.raises(modeltool.InputError, match="label 8"):
        score(LOGITS, LABELS + 1)
    with pytest.raises(modeltool.VerificationError, match="NaN"):
        score(LOGITS, LABELS, Wired(lambda m, x: x.log()))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_narrow_precision_is_really_used(arrays, dtype):
    command = ("eval", "net.pth", "--arch", NET, "--data", "data.npz")
    narrow, full = cli_json(*command, "--dtype", dtype), cli_json(*command)
    assert narrow["loss"] != full["loss"] and narrow["loss"] == pytest.approx(full["loss"], rel=0.02)


def test_predictions_and_the_table(arrays):
    command = ("eval", "net.pth", "--arch", NET, "--data", "data.npz", "--per-class", "--baseline", "net.pth")
    assert "100.00 %" in cli(*command, "--predictions", "rows.csv").stdout
    rows = list(csv.DictReader(Path("rows.csv").read_text().splitlines()))
    assert [int(row["prediction"]) for row in rows] == arrays[1].tolist()
