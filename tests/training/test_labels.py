"""Training on labels: the loss that it chooses, what it refuses, and the state that it keeps."""

from pathlib import Path

import numpy as np
import pytest
import torch
from interrupting import killed_at_step
from outputs import noise, sigmoid, softmax
from PIL import Image
from support import NET
from torch import nn

import modeltool
from modeltool.core.errors import InputError
from modeltool.load.data.images import Framing
from modeltool.training.targets import _as_framed

ROWS, PICTURES, SEQUENCES = noise(120, 4), noise(60, 3, 8, 8), noise(60, 6, 4)


def passing_on(x, *tail):
    """A model whose output starts as three times its input."""
    layer = nn.Conv2d(3, 3, 1) if x.ndim == 4 else nn.Linear(x.shape[-1], x.shape[-1])
    layer.weight.data = 3 * torch.eye(len(layer.weight)).view_as(layer.weight)
    layer.bias.data.zero_()
    return nn.Sequential(layer, *tail).eval()


def trained(x, y, *tail, **options):
    return modeltool.finetune(passing_on(x, *tail), (x, y), input_shape=(1, *x.shape[1:]), **{"steps": 3} | options)


CASES = {
    "classes": (ROWS, ROWS.argmax(1), (), "cross_entropy"),
    "classes as floats": (ROWS, ROWS.argmax(1).astype("f"), (), "cross_entropy"),
    "one-hot": (ROWS, np.eye(4, dtype="f")[ROWS.argmax(1)], (), "cross_entropy"),
    "soft labels": (ROWS, softmax(2 * ROWS), (), "cross_entropy"),
    "soft labels for a softmax": (ROWS, softmax(2 * ROWS), (nn.Softmax(1),), "cross_entropy"),
    "classes for sigmoids": (ROWS, ROWS.argmax(1), (nn.Sigmoid(),), "bce"),
    "several labels": (ROWS, (ROWS > 0).astype("f"), (), "bce"),
    "several soft labels": (ROWS, sigmoid(2 * ROWS), (), "bce"),
    "yes or no": (ROWS[:, :1], (ROWS[:, 0] > 0).astype(int), (), "bce"),
    "quantities": (ROWS, 2.9 * ROWS, (), "mse"),
    "one quantity": (ROWS[:, :1], 2.9 * ROWS[:, 0], (), "mse"),
    "counts": (np.abs(ROWS), np.abs(3 * ROWS).round().astype(int), (), "mse"),
    "shares": (sigmoid(ROWS) / 2.9, sigmoid(ROWS), (), "mse"),
    "proportions": (softmax(ROWS) / 2.8, softmax(ROWS), (), "mse"),
    "masks": (PICTURES, np.where(PICTURES[:, 0] > 2, 255, PICTURES.argmax(1)), (), "cross_entropy"),
    "masks with an axis": (PICTURES, PICTURES.argmax(1)[:, None], (), "cross_entropy"),
    "overlapping masks": (PICTURES, (PICTURES > 0).astype("f"), (), "bce"),
    "depth maps": (PICTURES, 2.9 * PICTURES, (), "mse"),
    "tags": (SEQUENCES, np.where(np.arange(6) < 5, SEQUENCES.argmax(2), -100), (), "cross_entropy"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_outputs_and_the_labels_choose_the_loss(case):
    x, y, tail, loss = CASES[case]
    training = trained(x, y, *tail).training
    assert training.losses == {loss: 1} and training.first_loss < 1
    report = modeltool.evaluate(passing_on(x, *tail), (x, y), input_shape=(1, *x.shape[1:]))
    assert (report.task == "regression") == (loss == "mse")
    assert report.metrics["mae"] < 0.3 if loss == "mse" else report.metrics.get("miou", report.top1) > 99


def test_a_regressor_gains_and_its_pictures_are_not_shifted():
    report = trained(PICTURES, 2 * PICTURES, steps=60, lr=0.1)
    assert np.abs(report.model(torch.tensor(PICTURES)).detach().numpy() - 2 * PICTURES).mean() < 0.1
    assert report.training.augmentation == ()


def test_a_mask_is_cut_as_its_picture_is():
    mask = np.random.default_rng(0).integers(0, 9, (30, 50), np.uint8)
    expected = np.asarray(Image.fromarray(mask).resize((100, 60), Image.Resampling.NEAREST))[1:17, 7:23]
    found = _as_framed(mask, Framing((30, 50), (16, 16), (2, 2), (-1, -7)), (16, 16))
    assert np.array_equal(found, expected)
    boxed = _as_framed(mask, Framing((30, 50), (50, 50), (1, 1), (10, 0)), (50, 50))
    assert np.array_equal(boxed[10:40], mask) and np.isnan(boxed[:10]).all() and np.isnan(boxed[40:]).all()


@pytest.mark.parametrize(
    ("case", "options", "cause"),
    [
        ("quantities", {"losses": "cross_entropy"}, "--loss mse"),
        ("quantities", {"losses": "bce"}, "--loss mse"),
        ("several labels", {"losses": "cross_entropy"}, "--loss bce"),
        ("quantities", {"label_smoothing": 0.1}, "--label-smoothing"),
        ("several labels", {"class_weights": (1, 2, 1, 1)}, "--class-weights"),
        ("classes", {"augmentation": "flip"}, "flip"),
        ("classes", {"steps": None, "phases": [{"steps": 1, "power": 3}]}, "'power' does not apply"),
    ],
)
def test_refusals(case, options, cause):
    with pytest.raises(InputError, match=cause):
        trained(*CASES[case][:2], **options)


@pytest.mark.parametrize("side", [0, 1])
def test_a_sample_with_nan_is_named(side):
    arrays = [ROWS.copy(), 2 * ROWS]
    arrays[side][[77], 1] = np.nan
    with pytest.raises(InputError, match=r"ample '?77\b.*NaN"):
        trained(*arrays, steps=8)


def finetuned(**options):
    return modeltool.finetune("net.pth", "data.npz", arch=NET, steps=6, **options)


def kill(monkeypatch, after=4):
    with killed_at_step(monkeypatch, after):
        finetuned()


@pytest.mark.parametrize("changed", [None, "x", "y"])
def test_it_resumes_only_on_the_same_data(arrays, monkeypatch, changed):
    data = dict(zip("xy", (array.copy() for array in arrays), strict=True))
    kill(monkeypatch)
    if changed:
        data[changed][20:24] = np.roll(data[changed][20:24], 1, -1) if changed == "x" else (data["y"][20:24] + 1) % 4
    np.savez("data.npz", **data)
    assert finetuned().training.resumed_at == (None if changed else 4)


def test_a_full_disk_leaves_the_last_state_whole(arrays, monkeypatch):
    save = torch.save

    def save_until_full(content, path):
        if content["state"]["step"] <= 2:
            return save(content, path)
        Path(path).write_bytes(b"PK")
        raise RuntimeError("[enforce fail at inline_container.cc] unexpected pos")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_until_full)
        kill(monkeypatch, after=5)
    assert finetuned().training.resumed_at == 2


@pytest.mark.parametrize("write", [lambda path: path.write_text("notes"), lambda path: torch.save({"key": 1}, path)])
def test_another_file_with_the_states_name_stays(arrays, monkeypatch, write):
    write(theirs := Path("net.finetuned.training.state"))
    content = theirs.read_bytes()
    kill(monkeypatch)
    assert finetuned().training.resumed_at == 4
    assert theirs.read_bytes() == content and list(Path().glob("*.state")) == [theirs]
