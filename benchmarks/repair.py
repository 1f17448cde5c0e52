"""Models that a plain int8 quantizer ruins, by modeltool at its defaults and by ONNX Runtime's quantizer.

    python benchmarks/repair.py DATA --shapes data.yaml [--yolo MORE.pt ...] [--models NAME ...]

Files are kept in the work folder, so a second run only scores and times them again.
"""

import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import subjects
import torch
from common import parser, print_machine, print_table
from PIL import Image
from tools import TOOLS
from torch import nn

import modeltool
from modeltool.verify.timing import interleaved

_WAV2VEC2, _RATE = "facebook/wav2vec2-base-960h", 16_000


@dataclass(frozen=True)
class Case:
    source: Any
    calib: Any  # as a user would give it to modeltool
    arrays: np.ndarray  # the same, for the peer; the first is also timed
    peer: str
    score: Callable[[Path, Path], str]  # of a file, given the float one
    options: dict[str, Any]


def yolo(checkpoint: Path, shapes: Path, work: Path) -> Case:
    import ultralytics.data.utils

    ultralytics.data.utils.check_font = lambda *_: None  # it would download one
    paths = sorted((shapes.parent / "train/images").iterdir())[:200]
    pixels = np.stack([np.asarray(Image.open(path)) for path in paths])

    def score(file: Path, _: Path) -> str:
        quiet = {"plots": False, "verbose": False, "workers": 0, "project": work, "exist_ok": True}
        found = ultralytics.YOLO(file, task="detect").val(data=shapes, imgsz=pixels.shape[1], rect=False, **quiet)
        return f"mAP50-95 {100 * found.box.map:.2f}"

    arrays = (pixels.transpose(0, 3, 1, 2) / 255).astype(np.float32)
    return Case(checkpoint, pixels, arrays, "ort-prepared", score, {"trust_pickle": True})


def wav2vec2(speech: Path) -> Case:
    import csv

    import jiwer
    from transformers import AutoProcessor

    processor, rows = AutoProcessor.from_pretrained(_WAV2VEC2), list(csv.DictReader((speech / "test.csv").open()))
    sounds = [soundfile.read(speech / row["path"])[0] for row in rows]
    clips = [processor(sound, sampling_rate=_RATE, return_tensors="np").input_values for sound in sounds]
    words = ["".join(c if c.isalpha() or c == "'" else " " for c in row["text"].upper()) for row in rows]

    def score(file: Path, _: Path) -> str:
        session = subjects.session(file)
        logits = (session.run(None, {session.get_inputs()[0].name: clip})[0] for clip in clips)
        return f"WER {100 * jiwer.wer(words, [processor.batch_decode(found.argmax(-1))[0] for found in logits]):.1f}"

    # The peer reads no samples. Three seconds are timed.
    return Case(f"hf:{_WAV2VEC2}", speech / "calib", clips[0][:, : 3 * _RATE], "ort-dynamic-reduced", score, {})


class LogMelCnn(nn.Module):
    """An STFT as a convolution, a mel filter bank and a logarithm, before a CNN with random weights."""

    def __init__(self, size: int = 400, bands: int = 64) -> None:
        from transformers.audio_utils import mel_filter_bank

        super().__init__()
        waves = torch.fft.rfft(torch.eye(size)).T * torch.hann_window(size)
        self.register_buffer("basis", torch.cat([waves.real, waves.imag])[:, None])
        self.register_buffer("mel", torch.tensor(mel_filter_bank(len(waves), bands, 0, _RATE / 2, _RATE)).float())
        steps = ((1, 32, 2), (32, 64, 1), (64, 128, 2), (128, 128, 1))
        blocks = [(nn.Conv2d(a, b, 3, stride, 1), nn.BatchNorm2d(b, momentum=1), nn.ReLU()) for a, b, stride in steps]
        self.cnn = nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 12))

    def forward(self, sound: torch.Tensor) -> torch.Tensor:
        real, imaginary = nn.functional.conv1d(sound[:, None], self.basis, stride=160).chunk(2, 1)
        return self.cnn(((real**2 + imaginary**2).mT @ self.mel + 1e-6).log()[:, None])


def spectrogram(speech: Path) -> Case:
    def seconds(part: str) -> np.ndarray:
        sound = np.concatenate([soundfile.read(path, dtype="float32")[0] for path in sorted((speech / part).iterdir())])
        return sound[: len(sound) // _RATE * _RATE].reshape(-1, _RATE)

    torch.manual_seed(0)
    model, calib, test = LogMelCnn(), seconds("calib"), seconds("test")
    with torch.no_grad():
        model(torch.from_numpy(calib[:32]))  # fits the BN statistics

    def score(file: Path, floating: Path) -> str:
        if file == floating:
            return ""
        wanted, found = (
            (session := subjects.session(path)).run(None, {session.get_inputs()[0].name: test})[0]
            for path in (floating, file)
        )
        return f"{subjects.fidelity(wanted - wanted.mean(0), found - wanted.mean(0)):.1f} dB"

    return Case(model.eval(), calib, calib, "ort-prepared", score, {"input_shape": (1, _RATE)})


def files_of(name: str, case: Case, work: Path) -> dict[str, Path]:
    files = {tool: work / f"{name}.{tool}.onnx" for tool in ("float", "modeltool", case.peer)}
    if not files["float"].exists():
        modeltool.export(case.source, output=files["float"], data=case.calib, **case.options)
    if not files["modeltool"].exists():
        report = modeltool.quantize(files["float"], case.calib, output=files["modeltool"])
        print(name, f"passed: {report.passed}; {report.integer_share:.1f} % on integers;", *report.repairs, flush=True)
    if not files[case.peer].exists():
        np.save(arrays := work / f"{name}.npy", case.arrays)
        TOOLS[case.peer]()(files["float"], arrays, files[case.peer])
    return files


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "--shapes", type=Path, required=True, help="the data.yaml that the detectors were trained on"
    )
    arguments.add_argument("--yolo", type=Path, nargs="+", default=[], help="more detectors that were trained on it")
    arguments.add_argument("--models", nargs="+", help="default: all")
    arguments.add_argument("--seconds", type=float, default=4, help="of timing for each model; 0 leaves it out")
    arguments.add_argument("--no-scores", action="store_true", help="only time")
    options, rows = arguments.parse_args(), []
    os.environ["YOLO_OFFLINE"] = "1"
    logging.disable(logging.WARNING)
    (work := options.work / "repair").mkdir(parents=True, exist_ok=True)
    detectors = [options.data / "checkpoints/shapes-yolov8.pt", *options.yolo]
    cases = {path.stem: functools.partial(yolo, path, options.shapes, work) for path in detectors}
    cases |= {make.__name__: functools.partial(make, options.data / "speech") for make in (wav2vec2, spectrogram)}
    for name in options.models or cases:
        files, speeds = files_of(name, case := cases[name](), work), [""] * 3
        if options.seconds:
            sessions = map(subjects.session, files.values())
            calls = [functools.partial(s.run, None, {s.get_inputs()[0].name: case.arrays[:1]}) for s in sessions]
            times = interleaved(calls, options.seconds)
            speeds = [f"{ratio:.2f}" for ratio in np.median(times[:, :1] / times, axis=0)]
        for (tool, file), speed in zip(files.items(), speeds, strict=True):
            quality = "" if options.no_scores else case.score(file, files["float"])
            rows.append([name, tool, quality, speed, f"{file.stat().st_size / 1e6:.2f}"])
    print_machine("ultralytics", "transformers")
    print_table(["model", "file", "quality", "speed-up", "MB"], rows)


if __name__ == "__main__":
    main()
