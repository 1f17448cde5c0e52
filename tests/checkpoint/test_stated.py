"""What a checkpoint says of its input and classes replaces the defaults of its architecture."""

import argparse
import dataclasses
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.preprocessing import LabelEncoder
from support import randomised
from torch import nn
from torchvision import transforms

import modeltool
from modeltool import InputError

NAMES = ("fox", "cat", "dog")
MEAN, STD = (0.2, 0.3, 0.4), (0.5, 0.25, 0.3)
IMAGENET = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
BICUBIC = transforms.InterpolationMode.BICUBIC


@dataclasses.dataclass
class Config:
    image_size: tuple = (48, 32)


@pytest.fixture
def net():
    return randomised(timm.create_model("resnet10t", num_classes=3))


@pytest.fixture
def picture():
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 6, 3), "uint8")).resize((200, 150))
    picture.save("p.png")
    return picture


def saved(net, **entries):
    torch.save({"model_state_dict": net.state_dict(), "arch": "ResNet-10t", **entries}, "m.pth")
    return "m.pth"


def inputs_of(source, **options):
    return modeltool.load(source, **options)._modeltool_manifest.inputs


def error_against(net, pixels, source="m.pth", **options):
    expected = net(pixels[None]).detach().numpy()
    report = modeltool.evaluate(source, "p.png", metric=lambda found, _: np.abs(found - expected).max(), **options)
    return max(report.metrics.values())


SIZES = [
    ({"img_size": 48}, (48, 48)),
    ({"args": argparse.Namespace(image_size=48, batch_size=64, patch_size=16)}, (48, 48)),
    ({"hyper_parameters": {"input_size": (3, 48, 32)}}, (48, 32)),
    ({"config": {"data": {"imgSize": [48, 32]}, "augment": {"img_size": 64}}}, (48, 32)),
    ({"cfg": {"INPUT": {"SIZE": 48}, "MODEL": {"SIZE": 64}}}, (48, 48)),
    ({"config": Config()}, (48, 32)),
    ({"img_height": 48, "img_width": np.int64(32)}, (48, 32)),
    ({"input_shape": torch.Size([1, 3, 48, 32])}, (48, 32)),
    ({"config": json.dumps({"resolution": "48x32"})}, (48, 32)),
    ({"train_img_size": 32, "val_img_size": 48}, (48, 48)),
    ({"wandb": {"img_size": {"value": 48, "desc": None}}}, (48, 48)),
    ({"args": argparse.Namespace(size=48, world_size=16)}, (48, 48)),
    ({"config": {"size": 5000}}, (176, 176)),
    ({"img_wh": (32, 48)}, (48, 32)),
    ({"input_dim": (48, 32), "hidden_dim": 64}, (48, 32)),
    ({"resize_height": 48, "resize_width": 32}, (48, 32)),
    ({"train_transform": transforms.Compose([transforms.RandomResizedCrop(48)])}, (48, 48)),
    ({"input_size": 3, "teacher": {"img_size": 64}}, (176, 176)),
]


@pytest.mark.parametrize(("entries", "size"), SIZES)
def test_the_size_in_any_spelling(net, entries, size):
    assert inputs_of(saved(net, **entries)).tensors[0].shape[2:] == size


CLASSES = [
    {"class_to_idx": {"cat": 1, "dog": 2, "fox": 0}},
    {"idx_to_class": {2: "dog", 0: "fox", 1: "cat"}, "classes": list(NAMES)},
    {"config": {"id2label": {"0": "fox", "1": "cat", "2": "dog"}}},
    {"meta": {"dataset_meta": {"classes": NAMES}}},
    {"class_names": np.array(NAMES)},
    {"labels": list(NAMES), "names": ["a run", "of mine", "today", "at", "noon"]},
    {"args": argparse.Namespace(classes=3), "label_map": dict(zip(NAMES, range(3), strict=True))},
]


@pytest.mark.parametrize("entries", CLASSES)
def test_the_classes_in_any_spelling(net, entries):
    assert inputs_of(saved(net, **entries)).classes == NAMES


def test_the_classes_of_a_label_encoder_reach_predict(net, picture):
    (found,) = modeltool.predict(saved(net, encoder=LabelEncoder().fit(NAMES), img_size=32), ["p.png"]).predictions
    assert list(found.names) == [sorted(NAMES)[label] for label in found.labels]


def pipeline(*geometry, normalise=IMAGENET):
    return transforms.Compose([*geometry, transforms.ToTensor(), normalise])


OWN = transforms.Normalize(MEAN, STD)
SQUASH, CROP = transforms.Resize((48, 48), BICUBIC), (transforms.Resize(56, BICUBIC), transforms.CenterCrop(48))
AS_IN_HYDRA = [
    {"_target_": "torchvision.transforms.Resize", "size": 56},
    {"_target_": "torchvision.transforms.CenterCrop", "size": 48},
    {"_target_": "torchvision.transforms.Normalize", "mean": MEAN, "std": STD},
]
AS_IN_ALBUMENTATIONS = [
    {"__class_fullname__": "Resize", "height": 48, "width": 48},
    {"__class_fullname__": "CoarseDropout", "max_height": 8, "max_width": 8},
    {"__class_fullname__": "RandomResizedCrop", "height": 32, "width": 32},
    {"__class_fullname__": "Normalize", "mean": MEAN, "std": STD, "max_pixel_value": 255.0},
]
PIPELINES = [
    ({"img_size": 48}, pipeline(SQUASH)),
    ({"img_size": 48, "mean": MEAN, "std": STD}, pipeline(SQUASH, normalise=OWN)),
    (
        {"img_size": 48, "normalize": {"mean": torch.tensor(MEAN), "std": np.array(STD)}},
        pipeline(SQUASH, normalise=OWN),
    ),
    (
        {"img_size": 48, "img_norm_cfg": {"mean": [255 * m for m in MEAN], "std": [255 * s for s in STD]}},
        pipeline(SQUASH, normalise=OWN),
    ),
    ({"img_size": 48, "mean": 31.5, "std": 12.0, "target_mean": [0.1] * 3, "target_std": [0.1] * 3}, pipeline(SQUASH)),
    ({"args": {"val_resize_size": 56, "val_crop_size": 48, "train_crop_size": 32}}, pipeline(*CROP)),
    ({"img_size": 48, "crop_pct": 0.857}, pipeline(*CROP)),
    ({"val_transform": pipeline(*CROP, normalise=OWN)}, pipeline(*CROP, normalise=OWN)),
    ({"transform": str(pipeline(*CROP, normalise=OWN))}, pipeline(*CROP, normalise=OWN)),
    ({"cfg": {"val_transforms": AS_IN_HYDRA}}, pipeline(*CROP, normalise=OWN)),
    ({"transform": {"transforms": AS_IN_ALBUMENTATIONS}}, pipeline(SQUASH, normalise=OWN)),
    ({"img_size": 48, "normalization": "inception"}, pipeline(SQUASH, normalise=transforms.Normalize(0.5, 0.5))),
    ({"img_size": 48, "normalization": "batchnorm"}, pipeline(SQUASH)),
    ({"img_size": 48, "norm_stats": (MEAN, STD)}, pipeline(SQUASH, normalise=OWN)),
    ({"img_size": 48, "mean_rgb": MEAN, "std_rgb": STD}, pipeline(SQUASH, normalise=OWN)),
    ({"transform": transforms.Compose([SQUASH, transforms.ToTensor()])}, pipeline(SQUASH, normalise=nn.Identity())),
    ({"img_size": 48, "grayscale": True}, pipeline(transforms.Grayscale(3), SQUASH)),
    ({"val_transform": pipeline(transforms.Grayscale(3), SQUASH)}, pipeline(transforms.Grayscale(3), SQUASH)),
    ({"img_size": 48, "use_bgr": True}, pipeline(SQUASH, lambda picture: np.array(picture)[..., ::-1].copy())),
]


@pytest.mark.parametrize(("entries", "transform"), PIPELINES)
def test_pictures_are_prepared_as_torchvision_would_by_those_entries(net, picture, entries, transform):
    saved(net, **entries)
    assert error_against(net, transform(picture)) < 1e-4


@pytest.mark.parametrize(
    "entries",
    [
        {"normalize": False},
        {"config": {"normalization": "minmax"}},
        {"input_range": [-1, 1]},
        {"pixel_mean": [104, 117, 123]},
    ],
)
def test_an_entry_against_the_default_normalisation_needs_the_flags(net, picture, entries):
    with pytest.raises(InputError, match="--mean"):
        modeltool.predict(saved(net, **entries), "p.png")
    assert modeltool.predict("m.pth", "p.png", mean=0, std=1).predictions[0].labels


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0.5, 0.5), (0, 1 / 255), (0.45, 0.225)])
def test_the_first_batch_norm_recalls_the_normalisation_without_any_data(net, picture, mean, std):
    pictures = nn.functional.interpolate(torch.rand(16, 1, 4, 4).expand(-1, 3, -1, -1), 64)
    torch.optim.swa_utils.update_bn([(0.8 * pictures + 0.1 * torch.rand(16, 3, 1, 1) - mean) / std], net)
    if std == 0.225:
        assert modeltool.predict(saved(net), "p.png").predictions[0].labels
    else:
        with pytest.raises(InputError, match="--mean"):
            modeltool.predict(saved(net), "p.png")


@pytest.mark.parametrize(
    ("entries", "activation"),
    [
        ({"loss": nn.BCEWithLogitsLoss()}, "sigmoid"),
        ({"hyper_parameters": {"loss_fn": "bce"}}, "sigmoid"),
        ({"config": {"multi_label": True}}, "sigmoid"),
        ({"cfg": {"loss": {"_target_": "torch.nn.SmoothL1Loss"}}}, None),
        ({"args": argparse.Namespace(criterion="mse")}, None),
        ({"config": {"task": "depth_estimation"}}, None),
        ({"target_mean": [30.0, 1.7, 70.0]}, None),
        ({"config": {"criterion": "CrossEntropyLoss"}, "loss": 0.3}, "softmax"),
    ],
)
def test_the_loss_of_training_tells_how_to_read_the_scores(net, picture, entries, activation):
    logits = net(pipeline(SQUASH)(picture)[None])[0].detach()
    report = modeltool.predict(saved(net, img_size=48, **entries), "p.png")
    (found,) = report.predictions
    assert not any("assumed to hold" in text for text in report.warnings)
    if activation is None:
        assert found.labels is None and found.outputs["output"] == pytest.approx(logits.tolist(), abs=1e-4)
    else:
        wanted = logits.sigmoid() if activation == "sigmoid" else logits.softmax(0)
        assert found.scores == pytest.approx(wanted[found.labels].tolist(), abs=1e-4)


def test_a_lightning_checkpoint_shows_several_labels_by_the_weights_of_its_loss(net, picture):
    state = {f"model.{name}": tensor for name, tensor in net.state_dict().items()}
    settings = {"model_name": "resnet10t", "img_size": 48}
    torch.save({"state_dict": state | {"loss_fn.pos_weight": torch.ones(3)}, "hyper_parameters": settings}, "m.ckpt")
    (found,) = modeltool.predict("m.ckpt", "p.png").predictions
    wanted = net(pipeline(SQUASH)(picture)[None])[0].sigmoid()
    assert found.scores == pytest.approx(wanted[found.labels].tolist(), abs=1e-4)


def test_values_that_are_all_large_are_no_logits(net, picture):
    net.fc.bias.data = torch.tensor([40.0, 170, 70])
    assert modeltool.predict(saved(net), "p.png").predictions[0].labels is None


def test_entries_that_conflict_stop_the_command_until_a_flag_settles_it(net):
    saved(net, img_size=48, args={"image_size": 64})
    with pytest.raises(InputError, match=r"img_size.*args\.image_size.*--input-shape"):
        modeltool.load("m.pth")
    assert inputs_of("m.pth", input_shape="1x3x32x32").tensors[0].shape == (1, 3, 32, 32)
    with pytest.raises(InputError, match="--classes"):
        modeltool.load(saved(net, classes=sorted(NAMES), class_to_idx={"fox": 0, "cat": 1, "dog": 2}))


def test_arrays_of_another_size_conflict_with_a_stated_one_and_replace_a_default(net, shared_exports):
    arrays = np.random.default_rng(0).uniform(-1.5, 1.5, (8, 3, 32, 32)).astype("f")
    with pytest.raises(InputError, match="--input-shape 1x3x32x32"):
        modeltool.export(saved(net, img_size=48), data=arrays)
    modeltool.export(saved(net), data=arrays, output="m.onnx")
    assert json.loads(Path("m.model.json").read_text())["before"][0]["size"] == [32, 32]


class Normalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor(MEAN).view(3, 1, 1), persistent=False)
        self.conv = nn.Conv2d(3, 2, 3)

    def forward(self, x):
        return self.conv(x - self.mean).mean((2, 3))


def test_a_model_that_normalises_by_itself_does_not_get_it_twice(picture):
    net = Normalising()
    saved(net, hyper_parameters={"mean": MEAN, "std": STD, "img_size": 16})
    assert error_against(net, transforms.ToTensor()(transforms.Resize((16, 16))(picture)), arch=Normalising) < 1e-5


def test_a_named_transformer_is_built_at_its_own_size_with_its_own_pooling(net, picture):
    vit = timm.create_model("test_vit", img_size=32, num_classes=3).eval()
    torch.save({"model": vit.state_dict(), "config": {"model_name": "test_vit", "img_size": 32}}, "vit.pth")
    x = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(modeltool.load("vit.pth")(x), vit(x))
    net = randomised(timm.create_model("resnet10t", num_classes=3, global_pool="max"))
    torch.testing.assert_close(modeltool.load(saved(net, config={"global_pool": "max"}))(x), net(x))


def test_safetensors_metadata_and_the_config_beside_the_weights(net):
    metadata = {"architecture": "resnet10t", "img_size": "48", "classes": json.dumps(NAMES)}
    save_file(net.state_dict(), "m.safetensors", metadata)
    inputs = inputs_of("m.safetensors")
    assert (inputs.tensors[0].shape[2:], inputs.classes) == ((48, 48), NAMES)
    save_file(net.state_dict(), "model.safetensors")
    Path("config.json").write_text(json.dumps({"backbone": "resnet10t", "image_size": 32}))
    assert inputs_of("model.safetensors").tensors[0].shape[2:] == (32, 32)


def test_an_integer_checkpoint_keeps_what_its_source_stated(net):
    report = modeltool.quantize(saved(net, img_size=48, classes=NAMES), format="pth", floors=False)
    inputs = inputs_of(report.output)
    assert (inputs.preprocess.size, inputs.classes, inputs.preprocess.mean) == ((48, 48), NAMES, IMAGENET.mean)


def test_the_metadata_of_a_foreign_graph(picture):
    graph = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[N,3,8,8] x) => (float[N,3] logits) { p = GlobalAveragePool(x) logits = Flatten(p) }""")
    onnx.helper.set_model_props(graph, {"class_names": json.dumps(NAMES), "mean": "0.2,0.3,0.4", "std": str(list(STD))})
    onnx.save(graph, "m.onnx")
    (found,) = modeltool.predict("m.onnx", ["p.png"]).predictions
    chances = pipeline(transforms.Resize((8, 8)), normalise=OWN)(picture).mean((1, 2)).softmax(0).tolist()
    assert dict(zip(found.names, found.scores, strict=True)) == pytest.approx(
        dict(zip(NAMES, chances, strict=True)), 1e-4
    )


@pytest.mark.parametrize("size", [(200, 150), (50, 400), (33, 65)])
def test_an_oblong_input_gets_the_pixels_that_timm_prepares(net, picture, size):
    net.pretrained_cfg |= {"input_size": (3, 64, 32), "crop_pct": 0.875, "crop_mode": "center"}
    timm.models._hub.save_for_hf(net, "tall", safe_serialization=True)
    (picture := picture.resize(size)).save("p.png")
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=net))
    assert error_against(net, transform(picture), "tall") < 1e-5


@pytest.mark.parametrize("trained_with", ["avg", "max"])
def test_labels_refuse_the_average_pooling_only_of_a_model_that_was_trained_otherwise(trained_with):
    """One class has a small bright spot and the other an even glow, which only the maximum tells apart."""
    net, random = timm.create_model("test_resnet", num_classes=2, global_pool=trained_with), torch.Generator()
    y = torch.arange(64) % 2
    x = 0.3 * torch.randn(64, 3, 64, 64, generator=random.manual_seed(0))
    x[y == 1, :, 8:16, 8:16] += 4
    net.eval()
    with torch.no_grad():
        features = net.forward_head(net.forward_features(x), pre_logits=True)
        direction = features[y == 1].mean(0) - features[y == 0].mean(0)
        net.fc.weight[:], net.fc.bias[:] = torch.stack([0 * direction, direction]), 0
        net.fc.bias[1] = -features.mean(0) @ direction
    torch.save(net.state_dict(), "m.pth")
    options = {"arch": "timm:test_resnet", "arch_args": {"num_classes": 2}}
    if trained_with == "max":
        with pytest.raises(InputError, match="global_pool=max"):
            modeltool.evaluate("m.pth", (x, y), **options)
        options["arch_args"]["global_pool"] = "max"
    assert modeltool.evaluate("m.pth", (x, y), **options).top1 == 100
