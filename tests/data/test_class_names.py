"""Class names stay as they were typed, stand for the right outputs, and are kept where the data gives them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import modeltool
from modeltool import InputError
from modeltool.load.data.classes import other_order, read_classes

X = np.random.default_rng(0).standard_normal((300, 3)).astype("f")
EYE = "<float[3,3] w = {1,0,0,0,1,0,0,0,1}>"


def graph(text, **metadata):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, "m.onnx")
    return "m.onnx"


def largest(**metadata):
    return graph(f"(float[N,3] x) => (float[N,3] logits) {EYE} {{ logits = MatMul(x, w) }}", **metadata)


def table(header, *columns):
    rows = (",".join(map(str, row)) for row in zip(*X.T, *columns, strict=True))
    Path("t.csv").write_text("\n".join([f"a,b,c,{header}", *rows]))
    return "t.csv"


def described_classes(data, model="m.onnx", **options):
    options = options if "calib" in options else options | {"weights_only": True}
    report = modeltool.quantize(model, data=data, output="q.onnx", floors=False, effort="fast", **options)
    return json.loads(Path(report.output).with_suffix(".model.json").read_text()).get("classes")


@pytest.mark.parametrize(
    "names",
    [
        ['pipe 1/2"', 'pipe 3/4"', '"big" tap'],
        ["0 stars", "1 star", "2 stars"],
        ["1 euro", "2 euros", "50 cents"],
        ["[other]", "{blank}", "cat"],
        ["4:3", "16:9", "1:1"],
        ["0.5 l", "1.5 l", "2.0 l"],
        ["0", "2", "1"],
    ],
)
def test_names_stay_as_they_were_typed(names):
    Path("classes.txt").write_text("\n".join(names))
    Path("classes.json").write_text(json.dumps(names))
    assert read_classes("classes.txt", None) == read_classes("classes.json", None) == tuple(names)


@pytest.mark.parametrize(
    "text",
    [
        '0 cat\n1 dog, 2" tall',
        '1: dog, 2" tall\n0: cat',
        'cat\n"dog, 2"" tall"',
        '0,"cat"\n1,"dog, 2"" tall"',
        'sep=,\n"0","cat",\n"1","dog, 2"" tall",\n,,',
        "{0: 'cat',\n 1: 'dog, 2\" tall'}",
        '{"dog, 2\\" tall": 1, "cat": 0}',
    ],
)
def test_indices_and_the_quotes_of_a_format_are_no_part_of_a_name(text):
    Path("classes.txt").write_text(text)
    assert read_classes("classes.txt", None) == ("cat", 'dog, 2" tall')


@pytest.mark.parametrize("other", ["Sea Lion", "sea_lion", "sealion", "sea lion."])
def test_a_label_in_two_spellings_is_refused_unless_the_classes_are_known(other):
    labels = np.array(["sea lion", "walrus", "walrus"], object)[X.argmax(1)]
    labels[np.flatnonzero(labels == "sea lion")[::3]] = other
    with pytest.raises(InputError, match="spell them alike"):
        modeltool.evaluate(largest(), table("label", labels))
    with pytest.raises(InputError, match="spell them alike"):
        modeltool.evaluate(largest(), {"x": X, "y": labels.astype(str)})


def test_two_spellings_of_a_known_class_are_that_class():
    labels = np.array(["cat", "dog", "fox"], object)[X.argmax(1)]
    labels[::2] = [label.upper() for label in labels[::2]]
    assert modeltool.evaluate(largest(classes='["cat", "dog", "fox"]'), table("label", labels)).top1 == 100


def test_labels_that_are_the_numbers_which_name_the_classes():
    assert modeltool.evaluate(largest(classes='["3", "8", "5"]'), (X, np.array([3, 8, 5])[X.argmax(1)])).top1 == 100
    with pytest.raises(InputError, match="not in the model's order"):
        modeltool.evaluate(largest(classes='["0", "2", "1"]'), (X, np.array([0, 2, 1])[X.argmax(1)]))


@pytest.mark.parametrize("seed", range(20))
def test_another_order_shows_even_in_a_weak_model_and_the_right_one_never_does(seed):
    random = np.random.default_rng(seed)
    classes, accuracy = random.integers(4, 30), random.uniform(0.35, 0.55)
    labels = random.choice(classes, 60 * classes, p=random.dirichlet([5] * classes))
    said = np.where(random.random(len(labels)) < accuracy, labels, random.integers(0, classes, len(labels)))
    assert not other_order(labels, said)
    assert not other_order(labels, np.where(random.random(len(labels)) < 0.9, 1, said))
    assert other_order(labels, (said + 1) % classes)


def test_columns_of_labels_go_in_the_order_of_the_models_classes():
    data, keys = table("Fox,Cat,Dog", *(X[:, [2, 0, 1]].T > 0).astype(int)), ["fox", "cat", "dog"]
    assert modeltool.evaluate(largest(classes='["cat", "dog", "fox"]'), data, label_key=keys).metrics["f1"] == 100


def test_names_in_a_column_or_a_header_reach_the_description():
    names = np.array(["Cat", "dog", "fox, red"])
    assert described_classes({"x": X, "y": names[X.argmax(1)]}, largest()) == list(names)
    data = table("Has Fur,wings,Tail", *(X.T > 0).astype(int))
    assert described_classes(data, label_key=["has fur", "wings", "tail"]) == ["Has Fur", "wings", "Tail"]


def test_folders_name_the_classes_for_predict_unless_they_are_something_else():
    nodes = "{ p = GlobalAveragePool(x) f = Flatten(p) logits = MatMul(f, w) }"
    graph(f"(float[N,3,4,4] x) => (float[N,3] logits) {EYE} {nodes}")
    for at, pixel in enumerate(np.random.default_rng(0).integers(0, 256, (45, 3), "uint8")):
        for folder in (f"colours/{('a red', 'b green', 'c blue')[pixel.argmax()]}", f"days/day{at % 3}"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (4, 4), tuple(pixel)).save(f"{folder}/{at}.png")
    assert described_classes(None, calib="days", mean=0, std=1) is None
    assert described_classes(None, calib="colours", mean=0, std=1) == ["a red", "b green", "c blue"]
    picture = next(Path("colours/b green").iterdir())
    assert modeltool.predict("q.onnx", [picture]).predictions[0].names[0] == "b green"


class Patches(torch.nn.Module):
    """Finds the box of a picture's one patch, and labels it 1 for red, 2 for green and 3 for blue."""

    def forward(self, x):
        is_lit = x[0].amax(0) > 0.5
        columns, rows = (is_lit.float().amax(axis) for axis in (0, 1))
        left, top = columns.argmax().float(), rows.argmax().float()
        box = torch.stack([left, top, left + columns.sum(), top + rows.sum()])
        label = x[0].amax((1, 2)).argmax() + 1
        return {
            "boxes": torch.stack([box, box / 2]),
            "scores": x.mean() * 0 + torch.tensor([0.9, 0.01]),
            "labels": label.repeat(2),
        }


def patches(names):
    pytest.importorskip("pycocotools")
    categories = [{"id": at, "name": name} for at, name in enumerate(names, 1)]
    document = {"images": [], "annotations": [], "categories": categories}
    for at in range(12):
        picture, colour = Image.new("RGB", (32, 32)), ("red", "lime", "blue")[at % 3]
        picture.paste(colour, (at, 4, at + 12, 20))
        picture.save(f"{at}.png")
        document["images"].append({"id": at, "file_name": f"{at}.png"})
        document["annotations"].append(
            {"image_id": at, "category_id": names.index(colour) + 1, "bbox": [at, 4, 12, 16]}
        )
    Path("coco.json").write_text(json.dumps(document))
    return "coco.json"


def test_a_detector_gets_the_names_of_the_categories_unless_their_order_is_another(shared_exports):
    options = {"input_shape": "1x3x32x32", "mean": 0, "std": 1}
    modeltool.export(Patches(), data=patches(["red", "lime", "blue"]), output="m.onnx", static_batch=True, **options)
    assert list(modeltool.predict("m.onnx", ["1.png"]).predictions[0].names) == ["lime"]
    with pytest.raises(InputError, match="not in the model's order"):
        modeltool.evaluate(Patches(), patches(["blue", "lime", "red"]), **options)
