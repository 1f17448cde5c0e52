"""Flags beat the config."""

from pathlib import Path

import click
import numpy as np
import pytest
from support import NET, cli, cli_json, refused

from modeltool.cli.main import main
from modeltool.driver.config import SECTIONS
from modeltool.driver.defaults import with_config

pytestmark = pytest.mark.usefixtures("shared_exports")


def test_calib_ends_the_weights_only_that_init_wrote_for_the_lack_of_it(arrays):
    cli("init", "net.pth", "--arch", NET, "--input-shape", "1x3x8x8")
    assert not cli_json("quantize")["integer_layers"]
    assert cli_json("quantize", "--calib", "calib.npy")["integer_layers"]


def test_other_data_keeps_the_holdout_where_something_calibrates(arrays):
    cli("init", "net.pth", "--arch", NET, "--data", "data.npz")
    np.savez("other.npz", x=arrays[0][:80], y=arrays[1][:80])
    report = cli_json("quantize", "--data", "other.npz")
    assert report["output"] == "net.int8.onnx" and report["evaluation"]["samples"] == 80 - 25
    assert cli_json("eval", "--data", "other.npz")["samples"] == 80


def test_a_gate_that_needs_labels_spares_a_float_model_and_no_quantized_one(arrays):
    config = f'[model]\npath = "net.pth"\narch = "{Path(NET).as_posix()}"\n[data]\ndata = "calib.npy"\n'
    Path("modeltool.toml").write_text(
        config + "[quantize]\nweights_only = true\n[gates]\nmin_top1 = 90\nmin_metrics = { f1 = 1 }\n"
    )
    for command in (["absorb-bn"], ["export"], ["compare", "--save", "r.npz"]):
        assert any("min_top1 and min_metrics" in warning for warning in cli_json(*command)["warnings"])
    assert "min_top1" in cli("compare", "net.onnx", "--against", "r.npz").stderr
    assert "min_top1" in cli("quantize", status=1).stderr
    assert "min_top1" in cli("run", status=1).stdout


def test_sixteen_bits_do_not_become_eight(net):
    assert "float16" in refused("quantize", "net.pth", "--bits", 16, "--target", "arm")


def test_every_switch_of_the_config_can_be_switched_off():
    keys = {key for groups in SECTIONS.values() for group in groups for key in group.__annotations__}
    options = [one for command in main.commands.values() for one in command.params if isinstance(one, click.Option)]
    assert all(one.secondary_opts for one in options if one.is_flag and one.name in keys)


@pytest.mark.parametrize(
    ("config", "flags", "kept"),
    [
        ('calib = "c"\n[quantize]\nweights_only = true', {"calib": "d"}, {"weights_only": True}),
        ("[quantize]\nweights_only = true", {"weights_only": False}, {}),
        ("[quantize]\nweights_only = true", {"dynamic": True}, {}),
        ('[quantize]\ntarget = "arm"\nweights_only = true', {"bits": 16}, {}),
        ('[quantize]\ntarget = "fp16"', {"bits": 4}, {}),
        ('[quantize]\nbits = 4\neffort = "fast"', {"target": "fp16"}, {"effort": "fast"}),
        ('[quantize]\nbits = 4\nmin_fidelity = 30\noverride = "a=float"', {"plan": "p.json"}, {}),
        ('[quantize]\nplan = "p.json"', {"bits": 4}, {}),
        ('[quantize]\nbits = 4\ntarget = "arm"\nattention = true', {"output": "m.pth"}, {"bits": 4}),
        ('preprocess = "a.b:c"', {"mean": "0.5"}, {}),
        ("[recalibrate]\nmomentum = 0.1", {"exact": True}, {}),
    ],
)
def test_a_flag_removes_the_settings_that_contradict_it(config, flags, kept):
    Path("modeltool.toml").write_text(f'[model]\npath = "m"\n[data]\n{config}')
    taken = {one.name: None for name in ("quantize", "recalibrate-bn") for one in main.commands[name].params}
    assert with_config(None, taken | flags, ("data", "quantize", "recalibrate")) == ("m", kept | flags)
