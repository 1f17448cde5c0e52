"""Sound files reach the model as the waveform that they hold."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from support import Wired, plain_export
from torch import nn

import modeltool
from modeltool.core.spec import FREE, InputSpec, TensorSpec
from modeltool.load.data.open import open_data
from modeltool.options.groups import DataOptions

RATE = 8000


def tone(hertz, rate, seconds=0.25):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


def write_clips():
    for name, hertz in (("a low", 400), ("b high", 1200)):
        Path("clips", name).mkdir(parents=True)
        soundfile.write(f"clips/{name}/1.wav", np.c_[2 * tone(hertz, 44100), tone(0, 44100)], 44100, "FLOAT")
        soundfile.write(f"clips/{name}/2.FLAC", tone(hertz, RATE), RATE)
    return sorted(Path("clips").glob("*/*"))


def first_input(path, shape, name="x", **spec):
    return open_data(path, InputSpec((TensorSpec(name, shape),), **spec), DataOptions()).first().inputs[name][0]


def test_stereo_at_another_rate_becomes_the_same_tone():
    found = first_input(write_clips()[0], (1, FREE), sample_rate=RATE)
    np.testing.assert_allclose(found[100:-100], tone(400, RATE)[100:-100], atol=1e-3)


def test_a_fixed_length_is_cut_or_padded():
    clip, expected = write_clips()[1], tone(400, RATE)
    np.testing.assert_allclose(first_input(clip, (1, 1, 500), sample_rate=RATE), expected[None, :500], atol=1e-4)
    np.testing.assert_allclose(first_input(clip, (1, 2100), sample_rate=RATE), np.pad(expected, (0, 100)), atol=1e-4)


@pytest.mark.parametrize("data", ["clips", "list.csv", "clips.tar"])
def test_folders_lists_and_archives(data):
    Path("list.csv").write_text("file;label\n" + "".join(f"{one};{at // 2}\n" for at, one in enumerate(write_clips())))
    with tarfile.open("clips.tar", "w") as archive:
        archive.add("clips")
    louder = Wired(lambda _, x: torch.fft.rfft(x).abs()[:, [100, 300]])
    report = modeltool.evaluate(louder, data, input_shape="1x2000", sample_rate=RATE)
    assert (report.samples, report.top1) == (4, 100) and "8000 Hz" in report.preprocessing


def test_the_models_own_feature_extractor():
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(8, RATE, chunk_length=1)
    extractor.save_pretrained("model")
    clip = write_clips()[1]
    expected = extractor(soundfile.read(clip)[0], sampling_rate=RATE).input_features[0]
    found = first_input(clip, (1, *expected.shape), "input_features", tokenizer_folder="model")
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_rate_is_never_guessed_and_travels_with_the_model():
    write_clips()
    plain_export(nn.Sequential(nn.Linear(2000, 8), nn.ReLU(), nn.Linear(8, 2)), torch.zeros(1, 2000))
    with pytest.raises(modeltool.InputError, match="--sample-rate"):
        modeltool.evaluate("plain.onnx", "clips")
    made = modeltool.quantize("plain.onnx", "clips", sample_rate=RATE).output
    Path("clips/a low/0.wav").write_bytes(b"RIFF....WAVEcut")
    with pytest.raises(modeltool.InputError, match=r"0\.wav"):
        modeltool.evaluate(made, "clips")
    assert modeltool.evaluate(made, "clips", skip_unreadable=True).samples == 4
