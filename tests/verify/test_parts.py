"""The fidelity of the worst part, against closed forms."""

import numpy as np
import pytest
import torch
from outputs import judged, noise


def numbers(reference, other, inputs=None):
    inputs = noise(len(reference), 2, seed=9) if inputs is None else inputs
    return judged({"y": reference.astype("f")}, {"y": other.astype("f")}, {"x": inputs}, task="regression")


@pytest.mark.parametrize("seed", range(5))
def test_neither_scale_nor_offset_of_any_column_changes_the_figure(seed):
    random, signal = np.random.default_rng(seed), noise(2000, 4, seed=seed)
    error = noise(2000, 4, seed=seed + 50) * [0.01, 0.01, 0.1, 0.01]
    scales, offsets = 10 ** random.uniform(-1, 3, 4), random.uniform(-100, 100, 4)
    found = numbers((signal + offsets) * scales, (signal + error + offsets) * scales)
    assert found.part_fidelity_db == pytest.approx(20, abs=0.5) and found.worst_part == "y: channel 2"


def test_many_channels_are_grouped_by_their_scale():
    reference = noise(100, 60) * np.where(np.arange(60) < 50, 300, 1)
    found = numbers(reference, reference * (np.arange(60) < 50))
    assert found.part_fidelity_db == pytest.approx(0, abs=0.2) and found.worst_part == "y: channels 50–59"


def test_a_fixed_pattern_is_known_without_the_model():
    pattern = 50 * noise(1, 1, 12, 12)
    assert numbers(pattern + noise(64, 1, 12, 12), pattern + np.zeros((64, 1, 1, 1))).part_fidelity_db == pytest.approx(
        0, abs=0.2
    )


@pytest.mark.parametrize(
    "follow",
    [
        lambda x: x,
        lambda x: 255 * x + 7,
        lambda x: x[:, ::-1],
        lambda x: x[..., 2:-2, 2:-2],
        lambda x: x.transpose(0, 2, 3, 1),
        lambda x: torch.nn.functional.interpolate(torch.tensor(x), scale_factor=2, mode="bicubic").numpy(),
    ],
    ids=["same", "scaled", "bgr", "cropped", "channels last", "enlarged"],
)
def test_an_input_that_the_output_follows_is_known_without_the_model(follow):
    x = noise(24, 3, 16, 16)
    known = follow(x)
    work = 0.02 * known.std() * noise(*known.shape, seed=2)
    idle, good = (judged({"y": known + work}, {"y": known + share * work}, {"x": x}) for share in (0, 0.95))
    assert idle.outputs[0].fidelity_db > 30 and not idle.passed and good.passed


def test_a_forecast_that_only_repeats_the_last_value_fails():
    series = 100 * noise(80, 1) + noise(80, 24).cumsum(1)
    last = np.repeat(series[:, -1:], 6, 1)
    assert not numbers(last + noise(80, 6), last, series).passed


def test_a_constant_or_nearly_dead_channel_raises_no_alarm_until_it_comes_alive():
    reference = noise(200, 4) * [1, 0, 1e-5, 1] + [0, 3, 0, 0]
    assert numbers(reference, reference + 0.005 * noise(200, 4, seed=1)).passed
    assert not numbers(reference, reference + [0, 0, 2, 0] * noise(200, 4, seed=1)).passed


def test_the_interval_covers_the_true_figure_about_as_often_as_it_says():
    def covers(seed):
        error = 0.1 * noise(16, 1, seed=seed) * noise(16, 30, seed=seed + 1000)  # some samples are far noisier
        found = numbers(signal := noise(16, 30, seed=seed), signal + error)
        return [low < 20 < high for low, high in (found.fidelity_interval, found.part_fidelity_interval)]

    assert (np.mean([covers(seed) for seed in range(150)], 0) > 0.88).all()
