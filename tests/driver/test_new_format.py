"""A format that the driver and the API have never heard of needs only its row."""

import gzip
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from support import cli_json, plain_export, refused, run_onnx

from modeltool.formats import table
from modeltool.formats.base import Basis, Format
from modeltool.formats.onnx import ONNX
from modeltool.load.onnxfile.model import OnnxModel


@dataclass(frozen=True, eq=False)
class Zipped(OnnxModel):
    def save(self, output):
        super().save(output)
        output.write_bytes(gzip.compress(output.read_bytes()))


def read(path, label):
    Path("unzipped.onnx").write_bytes(gzip.decompress(path.read_bytes()))
    return replace(ONNX.read(Path("unzipped.onnx"), label), path=None)


ZIPPED = Format(
    name="zipped",
    title="a zipped graph",
    short_title="zipped",
    basis=Basis.GRAPH,
    suffixes=(".onnxz",),
    is_final=True,
    is_wanted=lambda request: request.named == "zipped",
    finish=lambda made: Zipped(made.model.ir_model, made.model.manifest, made.model.label),
    holds=lambda path: path.is_file() and path.read_bytes().startswith(b"\x1f\x8b"),
    read=read,
    with_options=ONNX.with_options,
)


def test_a_new_row_is_written_judged_measured_and_opened(net, arrays, monkeypatch):
    monkeypatch.setattr(table, "FORMATS", (ZIPPED, *table.FORMATS))
    x, y = arrays
    plain_export(net, torch.tensor(x[:2]))
    report = cli_json("quantize", "plain.onnx", "--calib", "calib.npy", "--max-drop", 100, "-o", "small.onnxz")
    assert report["size_bytes"] == Path("small.onnxz").stat().st_size
    Path("mine.onnx").write_bytes(gzip.decompress(Path("small.onnxz").read_bytes()))
    right = 100 * np.mean(run_onnx("mine.onnx", x)[0].argmax(1) == y)
    assert cli_json("eval", "small.onnxz", "--data", "data.npz")["metrics"]["top1"] == right > 90
    assert cli_json("inspect", "small.onnxz")["format"] == "zipped"
    assert "a zipped graph already" in refused("quantize", "small.onnxz", "--calib", "calib.npy")
