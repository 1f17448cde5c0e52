"""Each library's checkpoints, against that library's own loading and preprocessing."""

import json
from pathlib import Path

import pytest
import torch
import torchvision
from support import assert_same_outputs, cli_json, randomised, refused
from torch import nn
from yolo import tiny_yolo

import modeltool


@pytest.mark.parametrize("head", [("Detect",), ("Segment", 4, 8), ("Pose", "kpt_shape"), ("Classify",)])
def test_ultralytics_is_rebuilt_from_its_configuration(head):
    average, x = tiny_yolo(*head), torch.rand(2, 3, 64, 64)
    torch.save({"model": tiny_yolo(*head).half(), "ema": average.half(), "train_args": {"imgsz": 64}}, "best.pt")
    inputs = modeltool.inspect("best.pt").manifest.inputs
    assert (inputs.classes, inputs.tensors[0].shape) == (("cat", "dog"), (1, 3, 64, 64))
    assert inputs.preprocess.letterbox == (head != ("Classify",))
    report = cli_json("absorb-bn", "best.pt")
    assert not report["kept"]
    expected = average.float()(x)[0]  # the decoded predictions, without the raw maps for training
    torch.testing.assert_close(modeltool.load("best.pt")(x), expected)
    torch.testing.assert_close(modeltool.load(report["output"])(x), expected, atol=0.05, rtol=0.01)


@pytest.mark.parametrize(
    "change",
    [
        {"activation": "open('code-ran', 'w')"},
        {"head": [[-1, 1, "torch_safe_load", []]]},
        {"head": [[-1, 1, "TorchVision", [512, "resnet18", "DEFAULT"]]]},
        {"head": [[-1, 10**6, "Conv", [8]]]},
    ],
)
def test_an_ultralytics_configuration_holds_only_layers_and_numbers(change):
    model = tiny_yolo("Detect")
    model.yaml |= change
    torch.save({"model": model}, "best.pt")
    assert "may not choose" in refused("export", "best.pt")


def test_a_yolo_that_its_configuration_does_not_describe_is_refused():
    model = tiny_yolo("Detect")
    model.model[1].act = nn.ReLU()
    torch.save({"model": model, "train_args": {"imgsz": 64}}, "best.pt")
    assert "'model.1.act' is ReLU in the file" in refused("export", "best.pt")
    x = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(modeltool.load("best.pt", trust_pickle=True)(x), model(x)[0])


def test_an_smp_folder_names_its_architecture():
    smp = pytest.importorskip("segmentation_models_pytorch")
    model = randomised(smp.Linknet("mobilenet_v2", encoder_depth=3, encoder_weights=None, classes=2))
    model.save_pretrained("folder")
    assert_same_outputs(model, modeltool.load("folder"), torch.randn(1, 3, 32, 32), tolerance=0)


def test_smp_is_detected_from_its_keys(monkeypatch):
    smp = pytest.importorskip("segmentation_models_pytorch")
    few = {name: smp.encoders.encoders[name] for name in ("vgg11", "vgg13", "resnet34", "resnet18")}
    monkeypatch.setattr(smp.encoders, "encoders", few)  # all of them take seconds
    torch.save(smp.FPN("resnet18", encoder_weights=None, in_channels=1, classes=5).state_dict(), "m.pth")
    (found,) = modeltool.inspect("m.pth").architectures
    assert (found.name, found.args) == ("smp:FPN", {"encoder_name": "resnet18", "in_channels": 1, "classes": 5})


def test_ssdlite_that_started_from_an_imagenet_backbone(monkeypatch):
    with monkeypatch.context() as patch:
        state = torchvision.models.mobilenet_v3_large().state_dict()
        patch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: state)
        model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(num_classes=3)
    torch.save(model.state_dict(), "m.pth")
    assert modeltool.load("m.pth")._modeltool_manifest.inputs.tensors[0].shape == (1, 3, 320, 320)


def test_lookalikes_that_are_one_function_are_no_doubt():
    model = randomised(torchvision.models.densenet121(num_classes=3))
    torch.save({f"module.{name}": tensor for name, tensor in model.state_dict().items()}, "m.pth")
    assert len(modeltool.inspect("m.pth").architectures) > 1
    assert_same_outputs(model, modeltool.absorb_bn("m.pth", input_shape="1x3x32x32").model, torch.randn(1, 3, 32, 32))


def small_resnet(transformers):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained("folder")


def test_a_config_may_say_that_it_has_no_labels():
    small_resnet(pytest.importorskip("transformers"))
    config = Path("folder/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"id2label": None, "num_labels": 2}))
    assert modeltool.inspect("folder").manifest.inputs.classes is None


def test_a_text_model_that_takes_no_mask_gets_none():
    transformers = pytest.importorskip("transformers")
    config = transformers.FNetConfig(vocab_size=50, hidden_size=8, num_hidden_layers=1, intermediate_size=8)
    transformers.FNetModel(config).save_pretrained("folder")
    assert [one.name for one in modeltool.inspect("folder").manifest.inputs.tensors] == ["input_ids", "token_type_ids"]


@pytest.mark.parametrize("setting", [{"backbone": "owner/model"}, {"backbone_config": {"backbone": "hf-hub:a/b"}}])
def test_a_config_cannot_name_another_model_to_fetch(setting):
    small_resnet(pytest.importorskip("transformers"))
    config = json.loads(Path("folder/config.json").read_text())
    Path("folder/config.json").write_text(json.dumps(config | setting))
    assert "names another model" in refused("params", "folder")


@pytest.mark.parametrize(("missing", "loads"), [("masked_spec_embed", True), ("encoder.layer_norm.bias", False)])
def test_only_weights_that_inference_never_reads_may_be_missing(missing, loads):
    transformers = pytest.importorskip("transformers")
    sizes = {"conv_dim": [8], "conv_stride": [200], "conv_kernel": [400], "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = transformers.Wav2Vec2Model(config).eval()
    model.save_pretrained("folder", state_dict={k: v for k, v in model.state_dict().items() if k != missing})
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("folder")
    if loads:
        x = torch.randn(1, 800)
        torch.testing.assert_close(modeltool.load("folder")(x)[0], model(x)[0])
    else:
        assert missing in refused("params", "folder")
