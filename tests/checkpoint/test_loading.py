"""Checkpoints load as training runs leave them, or are refused with the reason."""

import argparse
import collections
import json
import os
import pickle
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from nets import Net
from safetensors.torch import save_file
from support import NET, assert_same_outputs, cli, cli_json, randomised, refused
from torch import nn

import modeltool


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


def assert_loads(path, net, **options):
    loaded = modeltool.load(path, Net, **options)
    assert not loaded.training
    assert_same_outputs(net, loaded, torch.randn(2, 3, 8, 8), tolerance=0)


def optimizer_state(net):
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict", "net", "generator"])
def test_weights_are_found_beside_optimizer_state(net, key):
    torch.save({"optimizer": optimizer_state(net), key: net.state_dict(), "best": torch.tensor(0.5)}, "run.pth")
    assert_loads("run.pth", net)


@pytest.mark.parametrize("prefix", ["module.", "model.", "_orig_mod.", "module._orig_mod.model.", "backbone."])
def test_prefixes_are_stripped(net, prefix):
    torch.save(prefixed(net.state_dict(), prefix), "run.pth")
    assert_loads("run.pth", net)


def test_only_whole_components_are_stripped(net):
    state = {name.replace("attn_module.", "attn_module._orig_mod."): t for name, t in net.state_dict().items()}
    torch.save(prefixed(state, "module."), "run.pth")
    assert [row.name for row in modeltool.params("run.pth").tensors] == list(net.state_dict())


@pytest.mark.parametrize(
    ("wrap", "choices"),
    [
        (lambda raw, ema: {"state_dict": raw, "state_dict_ema": ema}, ("state_dict", "state_dict_ema")),
        (
            lambda raw, ema: {"state_dict": prefixed(raw, "model.") | prefixed(ema, "ema.module.")},
            ("state_dict.model", "state_dict.ema"),
        ),
    ],
)
def test_raw_and_averaged_weights_need_a_key(net, wrap, choices):
    average = randomised(Net(), 1)
    torch.save(wrap(net.state_dict(), average.state_dict()), "run.pth")
    message = refused("params", "run.pth")
    assert all(f"--key {choice}" in message for choice in choices)
    assert_loads("run.pth", net, key=choices[0])
    assert_loads("run.pth", average, key=choices[1])


class Trap:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_foreign_objects_stay_inert(net, protocol, is_zip):
    extras = {
        "args": argparse.Namespace(lr=0.1, out=Path("runs")),
        "best_acc": np.float64(91.5),
        "history": np.arange(4),
        "counts": collections.defaultdict(list, a=[1]),
        "tags": {"a", "b"},
        "blob": b"\x00\xff",
        "trap": Trap(),
    }
    content = {"model": net.state_dict(), "epoch": 7, **extras}
    torch.save(content, "run.pth", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert_loads("run.pth", net)
    report = modeltool.inspect("run.pth")
    assert (report.epoch, report.scores) == (7, {"best_acc": 91.5})
    assert not Path("code-ran").exists()


def test_a_framework_that_is_not_installed(net, monkeypatch):
    framework = types.ModuleType("framework")
    framework.Config = type("Config", (dict,), {"__module__": "framework"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "framework", framework)
        state = prefixed(net.state_dict(), "model.") | {"criterion.weight": torch.ones(4)}
        torch.save({"state_dict": state, "hyper_parameters": framework.Config(lr=1), "meta": {"epoch": 3}}, "run.ckpt")
    assert_loads("run.ckpt", net)


def test_a_pickled_module_needs_trust(net):
    torch.save(net, "whole.pth")
    assert "--trust-pickle" in refused("absorb-bn", "whole.pth")
    assert len(cli_json("absorb-bn", "whole.pth", "--trust-pickle")["folded"]) == 2
    assert_same_outputs(net, modeltool.load("whole.absorbed.pth", Net), torch.randn(2, 3, 8, 8))


def test_saved_on_cuda(net):
    with zipfile.ZipFile("net.pth") as source, zipfile.ZipFile("gpu.pth", "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith("data.pkl"):
                assert b"X\x03\x00\x00\x00cpu" in data
                data = data.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:1")
            target.writestr(name, data)
    assert_loads("gpu.pth", net)


@pytest.mark.parametrize("name", ["model.onnx", "model", "model.tar", "a b:c%20é[1].pth"])
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_the_bytes_tell_the_format(net, name, save):
    save({key: tensor for key, tensor in net.state_dict().items() if "tracked" not in key}, name)
    assert_loads(name, net)
    assert Path(cli_json("absorb-bn", name, "--arch", NET)["output"]).is_file()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats(net, dtype):
    torch.save(net.to(dtype).state_dict(), "half.pth")
    assert_loads("half.pth", net.float())


def test_sharded_safetensors(net):
    Path("folder").mkdir()
    files = {name: f"part-{at % 2}.safetensors" for at, name in enumerate(net.state_dict())}
    for file in set(files.values()):
        save_file({name: t for name, t in net.state_dict().items() if files[name] == file}, f"folder/{file}")
    Path("folder/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_loads("folder", net)
    Path("folder/part-1.safetensors").unlink()
    assert "part-1.safetensors" in refused("params", "folder")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>404</html>", "HTML"),
        (b"just some words", "not a model"),
        (b'{"error": "denied"}', "JSON"),
        (pickle.dumps({"a": 1}), "torch.save"),
    ],
)
def test_impostors_are_named(content, cause):
    Path("model.pth").write_bytes(content)
    assert cause in refused("quantize", "model.pth")


@pytest.mark.parametrize("share", [0.01, 0.3, 0.99])
@pytest.mark.parametrize(
    "save", [torch.save, save_file, lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False)]
)
def test_cut_off_files(net, save, share):
    save(net.state_dict(), "whole")
    data = Path("whole").read_bytes()
    Path("cut.pth").write_bytes(data[: int(len(data) * share)])
    assert "cut off" in refused("quantize", "cut.pth")


def test_a_missing_file_gets_its_nearest_name(net):
    assert "Did you mean 'net.pth'" in refused("inspect", "nett.pth")


def test_keys_that_do_not_fit_never_load_in_part(net):
    state = net.state_dict() | {"aux.weight": torch.ones(2, 2), "head.weight": torch.ones(5, 8)}
    del state["stem.0.weight"]
    torch.save(state, "odd.pth")
    message = refused("absorb-bn", "odd.pth", "--arch", NET)
    assert all(part in message for part in ("stem.0.weight", "aux.weight", "[5, 8]", "[4, 8]"))


def test_rename_and_drop_mend_keys(net):
    state = {name.replace("head", "fc"): tensor for name, tensor in net.state_dict().items()}
    torch.save(state | {"aux.weight": torch.ones(2, 2)}, "odd.pth")
    assert_loads("odd.pth", net, rename={"fc": "head"}, drop="aux.*")
    assert "matches no key" in refused("params", "odd.pth", "--drop", "nothing")


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [("head.weight", np.nan, "NaN"), ("head.bias", np.inf, "infinity"), ("stem.1.running_var", -1, "negative")],
)
@pytest.mark.parametrize("command", ["absorb-bn", "quantize", "export"])
def test_invalid_numbers_are_named_before_writing(net, name, value, problem, command):
    net.state_dict()[name].view(-1)[0] = value
    torch.save(net.state_dict(), "net.pth")
    message = refused(command, "net.pth", "--arch", NET)
    assert name in message and problem in message


def test_health_lists_dead_channels_and_collapsed_variances(net):
    net.stem[0].weight.data[:2] = 0
    net.stem[1].running_var[0] = 0
    found = {(one.name, one.problem, one.count) for one in modeltool.inspect(net).health}
    assert found == {("stem.0.weight", "dead channel", 2), ("stem.1.running_var", "collapsed variance", 1)}


def test_limits_refuse(net, monkeypatch):
    nested = net.state_dict()
    for _ in range(40):
        nested = {"inner": nested}
    torch.save(nested, "deep.pth")
    assert "levels of nesting" in refused("inspect", "deep.pth")
    torch.save({"weight": torch.zeros(1).expand(2**20, 2**20)}, "huge.pth")
    assert "bytes of tensors" in refused("inspect", "huge.pth")
    torch.save(dict.fromkeys(map(str, range(200_001)), torch.zeros(1)), "many.pth")
    assert "200,001 tensors" in refused("inspect", "many.pth")


def test_a_file_never_chooses_code_to_run(net):
    cli("absorb-bn", "net.pth", "--arch", NET)
    assert "never chooses code" in refused("export", "net.absorbed.pth")
    assert str(Path(NET).parent).encode() not in Path("net.absorbed.pth").read_bytes()
    state = torch.load("net.absorbed.pth")
    manifest = json.loads(state._metadata[""]["modeltool"])
    manifest["architectures"] = [{"name": "timm:resnet18", "args": {"checkpoint_path": "other.pth"}}]
    state._metadata[""]["modeltool"] = json.dumps(manifest)
    torch.save(state, "forged.pth")
    assert "may not choose" in refused("export", "forged.pth")


def test_faults_in_the_factory_are_bad_input(net):
    Path("broken.py").write_text("def build():\n    raise ValueError('no width')\n")
    assert "no width" in refused("absorb-bn", "net.pth", "--arch", "broken.py:build")
    assert "Did you mean 'build'" in refused("absorb-bn", "net.pth", "--arch", "broken.py:bild")


def test_arch_args_reach_the_factory():
    torch.save(Net(classes=7).state_dict(), "seven.pth")
    report = cli_json("params", "seven.pth", "--arch", NET, "--arch-arg", "classes=7", "--name", "head")
    assert report["parameters"] == 7 * 8 + 7


def test_extra_state_survives():
    class Counting(nn.Linear):
        def get_extra_state(self):
            return {"steps": self.steps}

        def set_extra_state(self, state):
            self.steps = state["steps"]

    model = Counting(4, 4)
    model.steps = 12
    torch.save(model.state_dict(), "extra.pth")
    modeltool.dequantize(modeltool.quantize("extra.pth").output, output="back.pth")
    fresh = Counting(4, 4)
    fresh.load_state_dict(torch.load("back.pth"))
    assert fresh.steps == 12
