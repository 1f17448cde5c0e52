"""Research code and Lightning modules load as they are."""

import argparse
import threading
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from nets import Net
from support import NET, Wired, assert_same_outputs, cli_json, randomised, refused, run_onnx
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

import modeltool

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def saved(model, **beside):
    torch.save({"state_dict": model.state_dict(), **beside}, "m.pth")
    return model


class Awkward(Net):
    def __init__(self):
        super().__init__()
        self.modules, self.eval, self.type = [self.stem], False, "small"
        self.tools = {"lock": threading.Lock(), "library": torch, "last": self.head}

    def train(self, loader, epochs):
        raise AssertionError("a training loop must never start")

    def forward(self, x):
        assert self.eval is False and self.type == "small"
        return self.tools["last"](self.tools["library"].relu(self.modules[0](x)).mean((2, 3)))


def test_attributes_that_shadow_methods_or_cannot_be_copied():
    model = Awkward()
    randomised(nn.Sequential(*model.children()))
    saved(model)
    report = modeltool.absorb_bn("m.pth", arch=Awkward, input_shape=X.shape)
    assert [one.name for one in report.folded] == ["stem.1"]
    assert_same_outputs(model, report.model, X)
    assert_same_outputs(model, modeltool.load(report.output, Awkward), X)
    assert_same_outputs(model, modeltool.absorb_bn(model, input_shape=X.shape).model, X)
    assert model.modules == [model.stem]


def test_relative_imports_need_no_init_file(net):
    Path("project/models").mkdir(parents=True)
    Path("project/sizes.py").write_text("WIDTH = 8")
    Path("project/models/base.py").write_text("from nets import Net")
    Path("project/models/net.py").write_text(
        "from ..sizes import WIDTH\nfrom . import base\ndef build(): return base.Net(width=WIDTH)"
    )
    assert_same_outputs(net, modeltool.load("net.pth", "project/models/net.py:build"), X, tolerance=0)


class Packed(nn.Module):
    def __init__(self, keys):
        super().__init__()
        self.keys, self.fc = keys, nn.Linear(4, 2)

    def forward(self, batch):
        return self.fc(batch[self.keys[0]] - 2 * batch[self.keys[1]])


@pytest.mark.parametrize("keys", [("left", "right"), (0, 1)])
def test_inputs_in_a_dict_or_a_list(keys):
    model, left, right = Packed(keys), torch.randn(3, 4), torch.randn(3, 4)
    modeltool.export(model, output="m.onnx", input_shape=["left=1x4", "right=1x4"])
    torch.testing.assert_close(torch.tensor(run_onnx("m.onnx", left, right)[0]), model.fc(left - 2 * right))


class Subtracting(nn.Module):
    def forward(self, left, right):
        return left - 2 * right


class Tolerant(nn.Module):
    def forward(self, tokens, types=None, **_):
        return tokens if types is None else tokens + types


def test_an_input_that_forward_names_goes_there_whatever_its_position():
    left, right = torch.randn(3, 4), torch.randn(3, 4)
    modeltool.export(Subtracting(), output="m.onnx", input_shape=["right=1x4", "other=1x4"], exporter="torchscript")
    torch.testing.assert_close(torch.tensor(run_onnx("m.onnx", right, left)[0]), left - 2 * right)


def test_an_input_that_could_be_a_spare_keyword_does_not_fill_another_parameter():
    with pytest.raises(modeltool.InputError, match=r"no parameter 'mask'.*'types'"):
        modeltool.export(Tolerant(), output="m.onnx", input_shape=["tokens=1x4", "mask=1x4"])


def test_the_key_that_forward_reads_is_named():
    with pytest.raises(modeltool.InputError, match="reads 'left' from a dict"):
        modeltool.export(Packed(("left", "left")), output="m.onnx", input_shape="1x4")


def test_outputs_picks_what_is_exported():
    model = Wired(lambda m, x: {"features": x * 2, "logits": m.fc(x), "aux": x + 1}, fc=nn.Linear(4, 2))
    report = modeltool.export(model, output="m.onnx", input_shape="1x4", outputs=["aux", "logits"])
    assert [one.name for one in report.outputs] == ["aux", "logits"]
    torch.testing.assert_close(torch.tensor(run_onnx("m.onnx", x := torch.randn(3, 4))[1]), model.fc(x))
    with pytest.raises(modeltool.InputError, match="Did you mean 'logits'"):
        modeltool.export(model, output="m.onnx", input_shape="1x4", outputs="logit")


WRAPPERS = {
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight_norm": parametrizations.weight_norm,
    "weight_norm by input": lambda layer: parametrizations.weight_norm(layer, dim=1),
    "old weight_norm": nn.utils.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "old spectral_norm": nn.utils.spectral_norm,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_reparametrised_weights_load_into_the_plain_class_and_their_own(kind, wrapper):
    def build(wrap=lambda layer: layer):
        return nn.Sequential(wrap(kind(3, 3, 3)), nn.BatchNorm2d(3))

    model = build(WRAPPERS[wrapper])
    for parameter in model.parameters():
        parameter.data.mul_(torch.rand_like(parameter) + 0.5)
    for _ in range(20):  # spectral_norm estimates its norm while training
        model(X)
    saved(randomised(model))
    assert_same_outputs(model, modeltool.load("m.pth", build), X)
    report = modeltool.absorb_bn("m.pth", arch=lambda: build(WRAPPERS[wrapper]), input_shape=X.shape)
    assert len(report.folded) == 1
    assert_same_outputs(model, modeltool.load(report.output, lambda: build(WRAPPERS[wrapper])), X)


def plain_for_qat():
    return nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 1))


def prepared_for_qat():
    model = plain_for_qat()
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def test_a_qat_checkpoint_keeps_its_ranges_or_gives_its_float_weights():
    model = prepared_for_qat()
    model(X)
    saved(model.eval())
    loaded = modeltool.load("m.pth", prepared_for_qat)
    loaded(100 * X)  # would widen the ranges of an observer that is still on
    assert_same_outputs(model.apply(quantization.disable_observer), loaded, X)
    report = modeltool.params("m.pth", arch=plain_for_qat)
    assert report.buffers == 0 and "only the float weights" in report.warnings[0]


def test_a_forward_may_set_cudnn_flags():
    def wiring(m, x):
        with torch.backends.cudnn.flags(enabled=False):
            return m.fc(x)

    model, x = Wired(wiring, fc=nn.Linear(4, 3)), torch.randn(8, 4)
    assert modeltool.evaluate(model, (x, model(x).argmax(1))).top1 == 100
    assert torch.backends.cudnn.allow_tf32


class Task(nn.Module):
    def __init__(self, width, classes=4, lr=0.1):
        super().__init__()
        self.model, self.loss = Net(classes, width), nn.CrossEntropyLoss(torch.ones(classes))

    def forward(self, x):
        return self.model(x)


def test_lightning_hyper_parameters_build_the_named_class():
    model = saved(randomised(Task(5, 3)), hyper_parameters={"width": 5, "classes": 3, "epochs": 9, "log": Path("a")})
    report = modeltool.absorb_bn("m.pth", arch=Task, input_shape=X.shape)
    assert not report.warnings
    assert_same_outputs(model, modeltool.load(report.output, Task), X)
    assert_same_outputs(model, modeltool.load("m.pth", Net), X, tolerance=0)
    with pytest.raises(modeltool.InputError, match="does not fit"):
        modeltool.load("m.pth", Task, arch_args={"width": 6})


def test_hyper_parameters_that_were_one_namespace():
    model = saved(randomised(Task(5)), hyper_parameters=argparse.Namespace(width=5), hparams_name="options")
    assert_same_outputs(model, modeltool.load("m.pth", lambda options: Task(options.width)), X, tolerance=0)


def test_a_loss_is_dropped_only_for_an_architecture_without_it():
    saved(Task(8))
    assert "loss.weight" in [row["name"] for row in cli_json("params", "m.pth")["tensors"]]
    assert "Left out loss.weight" in cli_json("params", "m.pth", "--arch", NET)["warnings"][0]


def test_a_pickled_module_gives_its_tensors_without_running(net, monkeypatch):
    net.register_buffer("offsets", torch.ones(7))
    net.register_buffer("scratch", torch.ones(9), persistent=False)
    torch.save({"model": net}, "whole.pt")
    monkeypatch.delattr("nets.Net")  # unpickling it for real would now fail
    report = modeltool.params("whole.pt")
    assert [row.name for row in report.tensors] == list(net.state_dict())
    assert report.parameters == sum(one.numel() for one in net.parameters())
    assert modeltool.quantize("whole.pt").output.is_file()
    assert_same_outputs(net, modeltool.load("whole.pt", Net, drop="offsets"), X, tolerance=0)


def test_a_pickled_module_that_was_changed_is_not_taken_for_its_class(net):
    net.stem[0].stride, net.stem[2] = (2, 2), nn.SiLU()
    torch.save(net, "whole.pt")
    message = refused("export", "whole.pt", "--arch", NET)
    assert "stride (2, 2)" in message and "SiLU in the file" in message
    assert "--arch" in refused("export", "whole.pt")


@pytest.fixture
def downloads(monkeypatch):
    """Serves squeezenet's weights in place of the network, and counts the requests."""
    state, asked = torchvision.models.squeezenet1_1().state_dict(), []
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *a, **k: asked.append(a) or state)
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *a, **k: asked.append(a))
    return asked


def test_weights_that_will_be_replaced_are_not_downloaded(downloads):
    def build(pretrained=True):
        features = torchvision.models.squeezenet1_1(weights="DEFAULT" if pretrained else None).features[:3]
        return nn.ModuleList([features, timm.create_model("test_resnet", pretrained=pretrained)])

    model = saved(build(False))
    assert torch.equal(modeltool.load("m.pth", build)[0][0].weight, model[0][0].weight) and not downloads


def test_weights_outside_the_checkpoint_are_downloaded(downloads):
    def build():
        return Wired(None, fc=nn.Linear(2, 2), hidden=[torchvision.models.squeezenet1_1(weights="DEFAULT")])

    model = saved(build())
    loaded = modeltool.load("m.pth", build)
    assert len(downloads) == 2
    assert torch.equal(loaded.hidden[0].features[0].weight, model.hidden[0].features[0].weight)


def test_none_survives_the_config(net):
    Path("own.py").write_text("from nets import Net\ndef build(weights, name): return Net(**(weights or {}))")
    arguments = {"weights": None, "name": "None"}
    modeltool.init("net.pth", arch="own.py:build", arch_args=arguments, input_shape=X.shape)
    assert cli_json("inspect")["architectures"][0]["args"] == arguments


def test_the_bounds_of_a_clamp_may_be_infinite():
    model = Wired(lambda m, x: m.fc(x).clamp(m.output_min, m.output_max), fc=nn.Linear(4, 2))
    model.register_buffer("output_min", torch.tensor(-torch.inf))
    model.register_buffer("output_max", torch.tensor(torch.inf))
    modeltool.export(model, output="m.onnx", input_shape="1x4", exporter="torchscript")
    torch.testing.assert_close(torch.tensor(run_onnx("m.onnx", x := torch.randn(3, 4))[0]), model.fc(x))
