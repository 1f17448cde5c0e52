"""A model that does not say how its pictures were normalised: its result is right under each usual way, or refused."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support import plain_export
from torch import nn

import modeltool
from modeltool import InputError
from modeltool.quantization import engine

pytestmark = pytest.mark.usefixtures("shared_exports")
CORNERS = np.random.default_rng(0).integers(0, 256, (160, 3, 3, 3), np.uint8)
PIXELS = np.stack([np.asarray(Image.fromarray(corners).resize((16, 16))) for corners in CORNERS])
UNIT = torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255
IMAGENET = (UNIT - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor([0.229, 0.224, 0.225]).view(
    3, 1, 1
)
USUAL = {"0..1": UNIT, "-1..1": 2 * UNIT - 1, "ImageNet": IMAGENET}
CALIB, UNSEEN = slice(120), slice(120, None)
ON_INTEGERS = {"effort": "fast", "floors": False, "output": "q.onnx"}


def classifier(inputs):
    """Its BN statistics are those of the inputs, and each class is as likely on them."""
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AvgPool2d(6), nn.Flatten(), nn.Linear(64, 5)).requires_grad_(False)
    torch.optim.swa_utils.update_bn([inputs], model)
    model[-1].weight *= 10
    model[-1].bias -= model.eval()(inputs).mean(0)
    return model


def fidelity(path, model, inputs):
    session = onnxruntime.InferenceSession(path)
    found, wanted = session.run(None, {session.get_inputs()[0].name: inputs.numpy()})[0], model(inputs).numpy()
    return 10 * np.log10(np.square(wanted).sum() / np.square(found - wanted).sum())


@pytest.mark.parametrize("name", USUAL)
def test_the_file_is_right_under_the_normalisation_that_nobody_stated(name):
    model = classifier(inputs := USUAL[name])
    report = modeltool.quantize(path := plain_export(model, inputs[:1]), PIXELS[CALIB], **ON_INTEGERS)
    assert report.integer_layers and any("made for 3 usual ones" in text for text in report.warnings)
    assert fidelity("q.onnx", model, inputs[UNSEEN]) > 22
    modeltool.quantize(path, PIXELS[CALIB], mean=0, std=1, **ON_INTEGERS)
    assert (fidelity("q.onnx", model, inputs[UNSEEN]) > 22) == (name == "0..1")


def test_a_file_that_is_right_only_under_the_guess_is_rejected(monkeypatch):
    calibrate = engine.calibrate

    def under_the_guess(model, plan, data, *others):
        return calibrate(model, plan, data.under(data.spec.preprocess), *others)

    monkeypatch.setattr(engine, "calibrate", under_the_guess)
    path = plain_export(classifier(UNIT), UNIT[:1])
    options = ON_INTEGERS | {"save_plan": "plan.toml"}
    assert modeltool.quantize(path, PIXELS[CALIB], **options).passed
    report = modeltool.quantize(path, PIXELS[CALIB], plan="plan.toml", output="q.onnx")
    failed = next(verdict for verdict in report.budgets if not verdict.passed)
    assert "with pixels of 0..1, mean 0.5, std 0.5. Pass the --mean" in failed.advice


def test_pruning_meets_each_normalisation_too():
    path = plain_export(classifier(IMAGENET), UNIT[:1])
    report = modeltool.prune(path, PIXELS[CALIB], speedup=1.1, minutes=0.01, floors=False)
    assert report.preprocessing.endswith("and 2 other normalisation(s) in turn")


def test_statistics_and_labels_rule_normalisations_out():
    model = classifier(UNIT)
    assert not modeltool.quantize(model, PIXELS[CALIB], **ON_INTEGERS).preprocessing.endswith("in turn")
    labelled = PIXELS[CALIB], model(UNIT[CALIB]).argmax(1).numpy()
    assert not modeltool.quantize(plain_export(model, UNIT[:1]), labelled, **ON_INTEGERS).preprocessing.endswith("turn")


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, inputs):
        return inputs * self.factor


def without_batch_norm():
    """As Caffe's networks are: ordinary first weights, and activations in the hundreds."""
    model = copy.deepcopy(classifier(UNIT))
    first = nn.utils.fuse_conv_bn_eval(model[0], model[1])
    first.bias *= 255
    return nn.Sequential(first, nn.ReLU(), Scaled(1 / 255), *model[3:])


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: classifier(255 * UNIT), "first layer scales"),
        (lambda: nn.Sequential(Scaled(1 / 255), classifier(UNIT)), "first layer scales"),
        (without_batch_norm, "tell the pictures apart"),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.InstanceNorm2d(4), nn.Conv2d(4, 3, 1)), "the same outputs"),
    ],
)
def test_a_model_that_may_take_pixels_up_to_255_needs_the_flag(build, reason):
    path = plain_export(build().eval(), UNIT[:1])
    for command in (modeltool.quantize, modeltool.prune):
        with pytest.raises(InputError, match=f"{reason}.*--pixel-max 255"):
            command(path, PIXELS[CALIB])
    assert modeltool.quantize(path, PIXELS[CALIB], pixel_max=255, **ON_INTEGERS).passed


def test_a_module_without_statistics_shows_its_scale_too():
    model = classifier(255 * UNIT)
    folded = nn.Sequential(nn.utils.fuse_conv_bn_eval(model[0], model[1]), nn.ReLU(), nn.Conv2d(16, 2, 1))
    with pytest.raises(InputError, match="first layer scales"):
        modeltool.finetune(folded, PIXELS[CALIB], bits=4, output="q.onnx")


def test_statistics_are_not_fitted_to_a_guess():
    with pytest.raises(InputError, match=r"recalibrating needs that.*--mean"):
        modeltool.recalibrate_bn(classifier(UNIT), PIXELS // 4)
