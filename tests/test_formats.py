"""Files of each released format version must keep opening. Never regenerate those in formats/."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from nets import Net
from support import NET, ROOT, cli, cli_json, refused

import modeltool


@pytest.fixture(autouse=True)
def released():
    shutil.copytree(ROOT / "tests/formats/1", ".", dirs_exist_ok=True)
    shutil.copy(ROOT / "tests/nets.py", ".")


@pytest.mark.parametrize(
    ("name", "floor"), [("folded.pth", 100), ("folded.safetensors", 100), ("packed.pth", 15), ("int8.onnx", 25)]
)
def test_models_compute_what_was_recorded(name, floor):
    assert modeltool.inspect(name).manifest.steps
    cli("compare", name, "--arch", NET, "--against", "recording.npz", "--min-fidelity", floor)


def test_an_integer_checkpoint_dequantizes():
    Net().load_state_dict(torch.load(modeltool.dequantize("packed.pth").output, weights_only=True))


def keys_of(document, prefix=""):
    if isinstance(document, list):
        return {key for item in document for key in keys_of(item, prefix)}
    items = document.items() if isinstance(document, dict) else ()
    return {key for name, item in items for key in (prefix + name, *keys_of(item, f"{prefix}{name}."))}


def test_a_run_takes_the_config_plan_report_and_history_and_keeps_every_key():
    Path("out").mkdir()
    shutil.copy("history.csv", "out")
    report = cli_json("run", "-o", "out")
    assert "int4" in report["quantize"]["precisions"] and "regression in size" in [
        one["name"] for one in report["gates"]
    ]
    for name in ("report.json", "manifest.json"):
        old, new = (keys_of(json.loads(Path(folder, name).read_text())) for folder in (".", "out"))
        assert {key for key in old if not key.startswith(("versions.", "quantize.kernels."))} <= new
    old, new = (list(csv.DictReader(Path(folder, "history.csv").read_text().splitlines())) for folder in (".", "out"))
    assert len(new) == 2 and old[0].items() <= new[0].items()


def test_a_newer_version_is_refused():
    for name, old, new in (
        ("plan.json", '"version": 1', '"version": 2'),
        ("modeltool.toml", "version = 1", "version = 2"),
    ):
        Path(name).write_text(Path(name).read_text().replace(old, new))
        assert "Upgrade" in refused("run")
