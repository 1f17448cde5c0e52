"""Published checkpoints and images. These skip where the data folder is absent."""

import pytest
import torch
from support import ROOT

import modeltool

RESNET20 = {
    "arch": f"{ROOT / 'benchmarks/networks.py'}:ResNet20",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}


@pytest.mark.parametrize(
    ("name", "key", "count"),
    [("resnet20-12fca82f.th", "state_dict", 269_722), ("model_trained_on_dns3.tar", "model", 48_245)],
)
def test_counts_and_the_round_trip(real_data, name, key, count):
    path = real_data / "checkpoints" / name
    assert modeltool.params(path).parameters == count
    restored = torch.load(
        modeltool.dequantize(modeltool.quantize(path, output="q.pth").output).output, weights_only=True
    )
    original = torch.load(path, map_location="cpu", weights_only=False)[key]
    assert {name: (one.shape, one.dtype) for name, one in restored.items()} == {
        name.removeprefix("module."): (one.shape, one.dtype) for name, one in original.items()
    }


def test_resnet20_through_every_stage(real_data):
    path, test = real_data / "checkpoints/resnet20-12fca82f.th", real_data / "cifar10/test.npz"
    folded = modeltool.absorb_bn(path, output="folded.pth", input_shape="1x3x32x32", **RESNET20).output
    exported = modeltool.export(folded, **RESNET20).output
    for model, options in ((path, RESNET20), (folded, RESNET20), (exported, {})):
        assert modeltool.evaluate(model, test, **options).top1 == pytest.approx(81.35)
    eight = modeltool.quantize(path, output="8.pth", data=test, **RESNET20)
    assert eight.evaluation.top1 >= 81.35 - 0.5 and eight.size_bytes < path.stat().st_size / 3


def test_recalibration_mends_three_bit_weights(real_data):
    three = modeltool.quantize(real_data / "checkpoints/resnet20-12fca82f.th", output="3.pth", bits=3).output
    report = modeltool.recalibrate_bn(
        three, real_data / "cifar10/train.npz", data=real_data / "cifar10/test.npz", **RESNET20
    )
    assert report.after.top1 >= 73
