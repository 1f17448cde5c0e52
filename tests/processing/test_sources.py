"""A fact is used by its source: what is stated or shown decodes an answer, and a guess never does."""

import json
from pathlib import Path

import application
import jsonschema
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from PIL import Image
from support import ROOT, Wired, cli, plain_export
from texts import tiny_bert
from torch import nn

import modeltool
from modeltool import InputError
from modeltool.core.manifest import parse_manifest
from modeltool.core.provenance import Fact, Source, settled

pytestmark = pytest.mark.usefixtures("shared_exports")
PLAIN = {"mean": 0, "std": 1}
CORNERS = np.random.default_rng(0).integers(0, 256, (96, 2, 2, 3), np.uint8)
PIXELS = np.stack([np.asarray(Image.fromarray(corners).resize((16, 16))) for corners in CORNERS])
UNIT = torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255
SCHEMA = json.loads((ROOT / "modeltool/processing/model.schema.json").read_text())


@pytest.fixture(autouse=True)
def _picture():
    Image.fromarray(PIXELS[0]).save("p.png")


def of_colours(width, *ending, scale=20):
    """Scores from the picture's mean colour."""
    layer = nn.Linear(3, width).requires_grad_(False)
    layer.weight *= scale
    layer.bias.copy_(-layer.weight.sum(1) / 2)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), layer, *ending).eval()


def exported(model, *names):
    return plain_export(model, UNIT[:1], output_names=list(names or ["y"]))


def predicted(model, **options):
    (found,) = modeltool.predict(model, "p.png", **PLAIN | options).predictions
    return found


def described(path):
    jsonschema.validate(description := application.description_of(path), SCHEMA)
    return description


def test_the_strongest_fact_counts_and_two_known_ones_must_agree():
    flag, labels, default = Fact(3, Source.STATED, "--n"), Fact(4, Source.SHOWN, "y"), Fact(5, Source.ASSUMED, "timm")
    assert settled("n", "", default, None, labels) is labels and settled("n", "") is None
    with pytest.raises(InputError, match="n is 3 by --n, and 4 by y"):
        settled("n", "", labels, default, flag)


@pytest.mark.parametrize("width", [1, 4, 5, 6, 7, 64])
def test_values_alone_decode_nothing(width):
    path = exported(model := of_colours(width))
    found = predicted(path)
    assert found.labels is None and found.outputs["y"] == pytest.approx(model(UNIT[:1])[0].tolist(), abs=1e-4)
    with pytest.raises(InputError, match="--task"):
        modeltool.export(path, data=PIXELS, end_to_end=True, **PLAIN)
    description = described(modeltool.export(path, data=PIXELS, output="m.tflite", **PLAIN).output)
    assert (description["kind"], description["after"], description["sources"]["task"]) == (None, None, "guessed")


@pytest.mark.parametrize("width", [2, 5, 6, 7])
@pytest.mark.parametrize("sign", ["name", "softmax", "log-softmax", "class names"])
def test_a_classifier_needs_no_flag(width, sign):
    ending = {"softmax": [nn.Softmax(1)], "log-softmax": [nn.LogSoftmax(1)]}.get(sign, [])
    model, options = of_colours(width, *ending), {}
    if sign == "class names":
        Path("names.txt").write_text("\n".join("abcdefg"[:width]))
        options = {"classes": "names.txt"}
    sources = [exported(model, "logits")] if sign == "name" else [exported(model), model]
    wanted = model[:3](UNIT[:1])[0].softmax(0).numpy()
    for found in (predicted(source, **options) for source in sources):
        assert found.labels[0] == wanted.argmax() and found.scores == pytest.approx(wanted[found.labels], abs=1e-4)


def test_a_softmax_on_a_name_alone_is_said_to_be_assumed_and_loses_no_value():
    path = exported(model := of_colours(3), "logits")
    report = modeltool.predict(path, "p.png", **PLAIN)
    assert any("assumed to hold class scores" in text for text in report.warnings)
    assert report.predictions[0].outputs["logits"] == pytest.approx(model(UNIT[:1])[0].tolist(), abs=1e-4)
    assert "logits:" not in cli("predict", path, "p.png", "--mean", 0, "--std", 1).stdout
    assert described(modeltool.export(path, output="m.tflite", **PLAIN).output)["sources"]["task"] == "assumed"
    assert predicted(path, task="classification").outputs is None


@pytest.mark.parametrize("place", [".", "onnx"])
def test_the_config_that_optimum_leaves_beside_a_graph(place):
    Path("folder", place).mkdir(parents=True)
    path = Path(exported(model := of_colours(3), "logits")).rename(Path("folder", place, "model.onnx"))
    config = {"model_type": "vit", "problem_type": "multi_label_classification", "id2label": dict(enumerate("abc"))}
    Path("folder/config.json").write_text(json.dumps(config))
    found = predicted(path)
    assert found.scores == pytest.approx(model(UNIT[:1])[0].sigmoid()[found.labels].tolist(), abs=1e-4)
    assert found.names == ["abc"[label] for label in found.labels]
    Path("folder/config.json").write_text(json.dumps(config | {"id2label": dict(enumerate("abcd"))}))
    assert predicted(path).names == list(map(str, found.labels))


def test_names_that_may_belong_to_an_undecoded_head_go_to_no_other():
    first, second = of_colours(3), of_colours(3, nn.Softmax(1))
    Path("names.txt").write_text("a\nb\nc")
    model = Wired(lambda m, x: (m.first(x), m.second(x)), first=first, second=second)
    found = predicted(exported(model, "kind", "colour"), classes="names.txt")
    assert sorted(found.heads["colour"].names) == ["0", "1", "2"]


@pytest.mark.parametrize(("width", "task"), [(1, "binary"), (3, "classification"), (3, "multilabel")])
def test_logits_between_0_and_1_are_not_taken_for_probabilities(width, task):
    model = of_colours(width, scale=0.1)
    model[2].bias += 0.6
    logits = model(UNIT[:1])[0]
    best = logits.softmax(0).max() if task == "classification" else logits.sigmoid().max()
    for source in (model, exported(model)):
        assert predicted(source, task=task).scores[0] == pytest.approx(float(best), abs=1e-4)


def test_labels_show_a_regressor_whatever_its_name():
    path = exported(model := of_colours(2), "logits")
    modeltool.export(path, data=(PIXELS, model(UNIT).numpy()), end_to_end=True, output="m.onnx", **PLAIN)
    np.testing.assert_allclose(application.answer("m.onnx", "p.png")["values"], model(UNIT[:1]), atol=1e-3)


def test_labels_show_several_labels_and_the_file_remembers():
    path = exported(model := of_colours(3), "logits")
    modeltool.quantize(path, (PIXELS, (model(UNIT) > 0).float().numpy()), output="q.onnx", effort="fast", **PLAIN)
    wanted = model(UNIT[:1])[0].sigmoid().numpy()
    for found in (application.answer("q.onnx", "p.png"), vars(predicted("q.onnx"))):
        np.testing.assert_allclose(found["scores"], wanted[found["labels"]], atol=0.05)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid()])
def test_a_depth_map_is_no_mask(ending):
    model = nn.Sequential(nn.Conv2d(3, 1, 1), ending).requires_grad_(False)
    assert predicted(exported(model)).labels is None
    data = (PIXELS, model(UNIT)[:, 0].numpy())
    modeltool.export(exported(model, "logits"), data=data, end_to_end=True, output="m.onnx", **PLAIN)
    np.testing.assert_allclose(application.answer("m.onnx", "p.png")["values"], model(UNIT[:1]), atol=1e-3)


@pytest.mark.parametrize("problem", ["multi_label_classification", "regression", "single_label_classification"])
def test_a_config_states_the_task(problem):
    model, tokenizer = tiny_bert("BertForSequenceClassification", "bert", num_labels=3, problem_type=problem)
    logits = model(**tokenizer("a b", return_tensors="pt")).logits[0].detach()
    (found,) = modeltool.predict("bert", "a b").predictions
    if problem == "regression":
        assert found.labels is None and found.outputs["logits"] == pytest.approx(logits.tolist(), abs=1e-4)
    else:
        wanted = logits.sigmoid() if problem.startswith("multi") else logits.softmax(0)
        assert found.scores == pytest.approx(wanted[found.labels].tolist(), abs=1e-4)


@pytest.mark.parametrize(("width", "is_assumed"), [(2, False), (6, True)])
def test_a_config_without_a_problem_type_leaves_several_labels_open(width, is_assumed):
    tiny_bert("BertForSequenceClassification", "bert", num_labels=width)
    (found,) = modeltool.predict("bert", "a b").predictions
    assert found.labels and (found.outputs is not None) == is_assumed


def test_a_checkpoint_states_the_task():
    model = pytest.importorskip("timm").create_model("test_resnet", num_classes=2)
    torch.save({"state_dict": model.state_dict(), "config": {"model": "test_resnet", "task": "regression"}}, "m.pth")
    modeltool.export("m.pth", output="m.onnx")
    assert predicted("m.pth").labels is predicted("m.onnx").labels is None
    assert predicted("m.pth", task="classification").labels


def test_labels_that_contradict_the_config_stop_the_command():
    tiny_bert("BertForSequenceClassification", "bert", num_labels=3, problem_type="single_label_classification")
    ids = np.random.default_rng(0).integers(5, 20, (40, 6))
    data = {"input_ids": ids, "attention_mask": np.ones_like(ids), "y": (ids[:, :3] > 10).astype("f")}
    with pytest.raises(InputError, match=r"classification by the config.*multilabel by the labels"):
        modeltool.export("bert", data=data, output="m.onnx")


def test_a_guessed_normalisation_is_built_into_nothing():
    path = exported(of_colours(3), "logits")
    for command in (
        lambda: modeltool.predict(path, "p.png"),
        lambda: modeltool.export(path, data=PIXELS, end_to_end=True),
        lambda: modeltool.export(path, data=((UNIT - 0.5) / 0.25).numpy(), end_to_end=True),
        lambda: modeltool.quantize(path, PIXELS, uint8_input=True),
    ):
        with pytest.raises(InputError, match="--mean and --std"):
            command()
    description = described(modeltool.export(path, data=PIXELS, output="m.tflite").output)
    assert description["before"] is None and description["sources"]["normalisation"] == "guessed"


@pytest.mark.parametrize(("mean", "std"), [([0], [1]), ([0.5], [0.5]), ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
def test_arrays_show_a_usual_normalisation(mean, std):
    arrays = (UNIT - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    path = exported(model := of_colours(3, scale=4), "logits")
    modeltool.export(path, data=arrays.numpy(), end_to_end=True, output="m.onnx")
    found, wanted = application.answer("m.onnx", "p.png"), model(arrays[:1])[0].softmax(0).numpy()
    np.testing.assert_allclose(found["scores"], wanted[found["labels"]], atol=1e-3)
    assert described("m.onnx")["sources"]["normalisation"] == "shown"


def test_arrays_that_no_picture_gives_under_the_flags_stop_the_command():
    with pytest.raises(InputError, match="no picture gives those"):
        modeltool.quantize(exported(of_colours(3)), ((UNIT - 0.5) / 0.25).numpy(), **PLAIN)


def with_statistics_of(model, inputs):
    torch.optim.swa_utils.update_bn([inputs], model)
    return model.eval()


def test_bn_statistics_show_pixels_from_0_to_1():
    model = with_statistics_of(nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), of_colours(4, nn.Softmax(1))), UNIT)
    report = modeltool.export(model, data=PIXELS, end_to_end=True, output="m.onnx")
    assert report.passed and described("m.onnx")["sources"]["normalisation"] == "shown"
    assert onnxruntime.InferenceSession("m.onnx").run(["labels"], {"image": np.zeros((50, 31, 3), np.uint8)})


def test_bn_statistics_speak_against_an_assumed_size():
    timm = pytest.importorskip("timm")
    pixels = np.random.default_rng(0).integers(0, 256, (32, 64, 64, 3), np.uint8)
    model = timm.create_model("test_resnet", num_classes=3)
    torch.save(with_statistics_of(model, torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1).state_dict(), "m.pth")
    options = {"arch": "timm:test_resnet", "mean": 0.5, "std": 0.5, "output": "m.onnx"}
    modeltool.export("m.pth", data=pixels, **options)
    description = described("m.onnx")
    assert description["inputs"][0]["shape"][2:] == [64, 64]
    assert description["sources"] == {
        "task": "assumed",
        "normalisation": "stated",
        "size": "shown",
        "pooling": "assumed",
    }


@pytest.mark.parametrize("names", [["name", "ant", "bee", "cow"], ["ant", "bee"]])
def test_a_class_list_of_another_length_is_refused(names):
    Path("names.txt").write_text("\n".join(names))
    path, options = exported(of_colours(3), "logits"), {"classes": "names.txt", **PLAIN}
    for command in (lambda: predicted(path, **options), lambda: modeltool.quantize(path, PIXELS, **options)):
        with pytest.raises(InputError, match=f"has {len(names)} names"):
            command()


def test_one_name_is_that_of_a_yes():
    Path("names.txt").write_text("smile")
    found = predicted(exported(of_colours(1, nn.Sigmoid())), classes="names.txt")
    assert dict(zip(found.labels, found.names, strict=True)) == {0: "not smile", 1: "smile"}


def test_every_head_is_returned_under_its_own_names():
    heads = {"colour": of_colours(3, nn.Softmax(1)), "kind": of_colours(4, nn.Softmax(1)), "scores": of_colours(1)}
    path = exported(Wired(lambda net, x: (net.colour(x), net.kind(x), net.scores(x)), **heads), *heads)
    Path("names.txt").write_text("ant\nbee\ncow\ndoe")
    modeltool.export(path, data=PIXELS, end_to_end=True, classes="names.txt", output="m.onnx", **PLAIN)
    returned = [port["name"] for port in described("m.onnx")["outputs"]]
    assert returned == ["labels", "scores", "kind.labels", "kind.scores", "scores.values"]
    wanted = {name: head(UNIT[:1])[0].numpy() for name, head in heads.items()}
    for found in (predicted(path, classes="names.txt"), modeltool.predict("m.onnx", "p.png").predictions[0]):
        assert found.names == found.heads["colour"].names == [str(at) for at in np.argsort(-wanted["colour"])]
        assert found.heads["kind"].names[0] == ["ant", "bee", "cow", "doe"][wanted["kind"].argmax()]
        assert found.outputs == {"scores": pytest.approx(wanted["scores"].tolist(), abs=1e-3)}
    assert all(f"{name}:" in cli("predict", "m.onnx", "p.png").stdout for name in heads)


def test_a_list_of_boxes_is_read_in_the_order_of_its_columns():
    text = """<ir_version: 8, opset_import: ["": 18]> g (float[1,3,16,16] x) => (float[1,2,6] boxes)
    <float[1,2,6] rows = {2, 0.9, 1, 2, 8, 9, 1, 0.6, 4, 5, 12, 15}, float zero = {0}>
    { mean = ReduceMean<keepdims=0>(x)  nothing = Mul(mean, zero)  boxes = Add(rows, nothing) }"""
    onnx.save(onnx.parser.parse_model(text), "list.onnx")
    found = predicted("list.onnx")
    assert (found.labels, found.boxes) == ([2, 1], [[1, 2, 8, 9], [4, 5, 12, 15]])


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("quantized", [False, True])
def test_the_layouts_of_a_litert_file_with_eight_channels(is_last, quantized):
    def wiring(net, x):
        return net.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) if is_last else net.conv(x)

    model, x = Wired(wiring, conv=nn.Conv2d(8, 8, 3, padding=1)).requires_grad_(False), torch.randn(32, 8, 8, 8)
    path = plain_export(model, x[:1], output_names=["y"])
    if quantized:
        modeltool.quantize(path, x, target="litert", effort="fast", output="m.tflite")
    else:
        modeltool.export(path, output="m.tflite")
    description = described("m.tflite")
    assert [port["layout"] for port in description["inputs"] + description["outputs"]] == ["NHWC", "NHWC"]
    given, wanted = (values if is_last else values.permute(0, 2, 3, 1) for values in (x[:1], model(x[:1])))
    np.testing.assert_allclose(application.run("m.tflite", given.numpy())["y"], wanted, atol=0.1)


def test_a_torchvision_detector_gets_the_pictures_of_its_own_transform():
    from torchvision.models.detection.transform import GeneralizedRCNNTransform

    from modeltool.load.data.prepare import prepare
    from modeltool.load.libraries.torchvision import detector_inputs

    transform = GeneralizedRCNNTransform(32, 32, [0] * 3, [1] * 3, fixed_size=(32, 32)).eval()
    picture = np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8)
    wanted = transform([torch.tensor(picture).permute(2, 0, 1) / 255])[0].tensors[0]
    np.testing.assert_allclose(
        prepare({"x": picture}, detector_inputs(transform), None)[0]["input"], wanted, atol=0.006
    )


def test_a_manifest_without_sources_gets_them():
    def read(preprocess, evidence):
        output = {"kind": "class scores", "decoder": "classes", "outputs": ["y"], "evidence": evidence}
        document = {"version": 1, "inputs": {"preprocess": preprocess}, "outputs": [output]}
        manifest = parse_manifest(json.dumps(document), "m.onnx")
        return manifest.inputs.preprocess.source, manifest.outputs[0].source

    assert read({"origin": "the options", "assumed": False}, "--task classification") == ("stated", "stated")
    assert read({"origin": "the defaults of timm:resnet18", "assumed": True}, "the labels") == ("assumed", "shown")
    assert read({"origin": "no setting", "assumed": False}, "its shape") == ("guessed", "guessed")
