"""PSNR and SSIM on pairs of image folders, against scikit-image."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

import modeltool

metrics = pytest.importorskip("skimage.metrics")


def write_pairs(names, zoom=1, spare=0):
    random, pairs = np.random.default_rng(0), []
    for at in range(3):
        small = np.asarray(Image.fromarray(random.integers(0, 256, (4, 5, 3), np.uint8)).resize((24, 16)))
        large = small.repeat(zoom, 0).repeat(zoom, 1)
        target = (large + random.normal(0, 5 + 5 * at, large.shape)).clip(0, 255).astype(np.uint8)
        padded = np.pad(target, ((0, spare), (0, spare), (0, 0)))
        for folder, name, pixels in zip(names, (f"{at}x{zoom}", at), (small, padded), strict=True):
            Path(folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"{folder}/{name}.png")
        pairs.append((large, target))
    return pairs


def assert_scores(report, pairs):
    settings = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2}
    psnr = np.mean([metrics.peak_signal_noise_ratio(*pair) for pair in pairs])
    ssim = np.mean([metrics.structural_similarity(*pair, **settings) for pair in pairs])
    assert report.metrics == pytest.approx({"psnr": psnr, "ssim": ssim}, abs=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"mean": (0.4, 0.5, 0.6), "std": 0.25, "color": "bgr"}, {"resize": "24x24", "letterbox": True}]
)
def test_denoising(options):
    pairs = write_pairs(("noisy", "clean"))
    assert_scores(modeltool.evaluate(nn.Identity(), "noisy", labels="clean", **options), pairs)


def test_super_resolution_of_a_crop():
    pairs = write_pairs(("set/LR", "set/HR"), zoom=3, spare=2)
    report = modeltool.evaluate(nn.Upsample(scale_factor=3), "set", crop="12x16")
    assert_scores(report, [[one[6:42, 12:60] for one in pair] for pair in pairs])


def test_a_drop_is_in_decibels_and_a_missing_target_is_named():
    write_pairs(("set/input", "set/target"))
    report = modeltool.evaluate(nn.AvgPool2d(5, 1, 2), "set", baseline=nn.Identity(), max_drop=0.1)
    assert report.baseline.metric == "psnr" and report.baseline.drop > 1 and not report.passed
    Path("set/target/1.png").unlink()
    with pytest.raises(modeltool.InputError, match=r"1x1\.png"):
        modeltool.evaluate(nn.Identity(), "set")
