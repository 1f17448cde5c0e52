"""Finding the architecture from keys and shapes, and never guessing between look-alikes."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from support import assert_same_outputs, cli_json, randomised, refused

import modeltool


def names(path):
    return [one.name for one in modeltool.inspect(path).architectures]


def test_a_torchvision_resnet_folds_with_no_flag():
    model = randomised(torchvision.models.resnet18(num_classes=7))
    torch.save(model.state_dict(), "ckpt.pth")
    report = cli_json("absorb-bn", "ckpt.pth")
    assert (len(report["folded"]), report["kept"]) == (20, [])
    assert_same_outputs(model, modeltool.load("ckpt.absorbed.pth"), torch.randn(2, 3, 64, 64))


def test_any_class_count_and_input_channels():
    model = randomised(timm.create_model("regnetx_002", num_classes=3, in_chans=1))
    torch.save({"model": dict(model.state_dict())}, "ckpt.pth")
    (found,) = modeltool.inspect("ckpt.pth").architectures
    assert (found.name, found.args) == ("timm:regnetx_002", {"num_classes": 3, "in_chans": 1})
    assert_same_outputs(model, modeltool.load("ckpt.pth"), torch.randn(2, 1, 32, 32), tolerance=0)


def test_lookalikes_are_refused_where_they_differ_and_folded_where_they_agree():
    model = randomised(timm.create_model("resnetblur18", num_classes=5))
    save_file(model.state_dict(), "ckpt.safetensors")
    message = refused("export", "ckpt.safetensors")
    assert "--arch timm:resnetblur18" in message and "--arch torchvision:resnet18" in message
    report = cli_json("absorb-bn", "ckpt.safetensors")
    assert len(report["folded"]) == 20 and "timm:resnetblur18" in report["architectures"]
    assert "several architectures" in refused("export", "ckpt.absorbed.pth")
    assert_same_outputs(model, modeltool.load("ckpt.absorbed.pth", "timm:resnetblur18"), torch.randn(2, 3, 64, 64))


def test_lookalikes_with_another_eps_do_not_fold_on_a_guess():
    save_file(randomised(timm.create_model("tf_mobilenetv3_small_075", num_classes=5)).state_dict(), "ckpt")
    assert "timm:tf_mobilenetv3_small_075" in refused("absorb-bn", "ckpt")


def test_the_name_in_the_file_is_evidence():
    state = dict(timm.create_model("tf_efficientnet_b0", num_classes=5).state_dict())
    torch.save(state, "bare.pth")
    torch.save({"state_dict": state, "args": argparse.Namespace(model="tf_efficientnet_b0")}, "named.pth")
    assert {"timm:efficientnet_b0", "timm:tf_efficientnet_b0"} <= set(names("bare.pth"))
    assert names("named.pth") == ["timm:tf_efficientnet_b0"]


@pytest.mark.parametrize("name", ["resnet18", "resnetblur18"])
def test_stored_statistics_are_evidence(name):
    model, x = timm.create_model(name, num_classes=5, zero_init_last=False), torch.randn(160, 3, 64, 64)
    torch.optim.swa_utils.update_bn([x[:128]], model)
    save_file(model.state_dict(), "ckpt.safetensors")
    np.savez("data.npz", x=x[128:], y=model.eval()(x[128:]).argmax(1))
    report = modeltool.evaluate("ckpt.safetensors", "data.npz")
    assert report.top1 == 100
    assert any(f":{name}, whose activations" in warning for warning in report.warnings)


def test_no_match_names_the_nearest_and_the_way_out():
    state = torchvision.models.resnet18().state_dict() | {"extra.weight": torch.ones(3, 3)}
    torch.save(state, "ckpt.pth")
    message = refused("absorb-bn", "ckpt.pth")
    assert "resnet18" in message and "--arch path/file.py:Factory" in message


def test_a_wrong_architecture_names_the_right_one():
    torch.save(torchvision.models.squeezenet1_1().state_dict(), "ckpt.pth")
    assert "It fits torchvision:squeezenet1_1" in refused("export", "ckpt.pth", "--arch", "torchvision:squeezenet1_0")
    assert "Did you mean 'squeezenet1_1'" in refused("export", "ckpt.pth", "--arch", "torchvision:squeezenet11_1")


def test_a_timm_folder_brings_its_preprocessing():
    model = randomised(timm.create_model("test_resnet", num_classes=3))
    Path("folder").mkdir()
    save_file(model.state_dict(), "folder/model.safetensors")
    settings = {"input_size": [3, 48, 48], "crop_pct": 0.75, "mean": [0.1, 0.2, 0.3], "std": [1, 1, 1]}
    config = {"architecture": "test_resnet", "num_classes": 3, "pretrained_cfg": settings}
    Path("folder/config.json").write_text(json.dumps(config))
    preprocess = modeltool.inspect("folder").manifest.inputs.preprocess
    assert (preprocess.resize, preprocess.crop, preprocess.mean) == ((64,), (48, 48), (0.1, 0.2, 0.3))
    assert_same_outputs(model, modeltool.load("folder"), torch.randn(2, 3, 48, 48), tolerance=0)


def test_a_transformers_folder_folds_and_reloads():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    model = randomised(transformers.ResNetForImageClassification(config))
    model.save_pretrained("folder")
    report = cli_json("absorb-bn", "folder")
    x = torch.randn(2, 3, 32, 32)
    assert (len(report["folded"]), report["kept"]) == (6, [])
    torch.testing.assert_close(modeltool.load(report["output"])(x).logits, model(x).logits)
