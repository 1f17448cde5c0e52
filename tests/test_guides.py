"""Each guide's commands run on a small model of its kind, and its Python gets the original's answer from the result."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, SAMPLE, cli, decibels
from test_manual import examples, save_pictures
from texts import TEXTS, tiny_bert
from torch import nn
from yolo import label_nearly, lively_yolo, pictures, save, ultralytics

GUIDES = ROOT / "docs/guides"
COLOURS = ("blue", "green", "red")
SIDE = 48

pytestmark = pytest.mark.usefixtures("shared_exports")


def follow(guide, **added_flags):
    """Run a guide's blocks in order, and return the variables of its Python. A keyword adds flags to that command."""
    variables = {}
    for language, text in examples(GUIDES / guide):
        if language == "python":
            exec(text, variables)
        elif language == "toml":  # the guide's settings take the place of the empty section that init wrote
            config = Path("modeltool.toml")
            config.write_text(config.read_text().partition("[gates]")[0] + text)
            assert cli("run").stdout
        else:
            for line in text.splitlines():
                program, command, *arguments = shlex.split(line, comments=True)
                status = 1 if line.endswith("# exits 1") else 0
                assert program == "modeltool"
                assert cli(command, *arguments, *added_flags.get(command, ()), status=status).stdout
    return variables


def test_every_guide_is_followed_here_and_listed_in_the_readme():
    guides = {path.name for path in GUIDES.iterdir()}
    assert guides == set(re.findall(r'follow\("(.*?\.md)"', Path(__file__).read_text()))
    assert guides == set(re.findall(r"docs/guides/(.*?\.md)", (ROOT / "README.md").read_text()))


def tinted(count, seed):
    """Blotchy pictures, in which the colour of the label is the strongest."""
    labels = np.arange(count) % len(COLOURS)
    blotches = np.random.default_rng(seed).integers(0, 150, (count, 6, 6, 3), np.uint8)
    blotches[np.arange(count), :, :, 2 - labels] += 100
    return [Image.fromarray(one).resize((SIDE, SIDE)) for one in blotches], labels


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder as a training run of a timm model leaves it: model.pth, train/ and val/, and a red photo.jpg."""
    import timm

    folder = tmp_path_factory.mktemp("trained")
    for split, count, seed in (("val", 30, 1), ("train", 96, 0)):
        images, labels = tinted(count, seed)
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            (folder / split / COLOURS[label]).mkdir(parents=True, exist_ok=True)
            image.save(folder / split / COLOURS[label] / f"{number}.png")
    tinted(3, 2)[0][2].save(folder / "photo.jpg")
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=len(COLOURS))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    x = torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
    for chosen in torch.randint(len(x), (40, 12)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[chosen]), torch.tensor(labels)[chosen]).backward()
        optimizer.step()
    stated = {"arch": "test_resnet", "img_size": SIDE, "mean": [0.5] * 3, "std": [0.5] * 3}
    torch.save({"state_dict": model.state_dict(), **stated}, folder / "model.pth")
    return folder


@pytest.fixture
def classifier(trained):
    shutil.copytree(trained, ".", dirs_exist_ok=True)


def test_a_classifier_on_a_server(classifier, capsys):
    follow("classifier.md")
    assert capsys.readouterr().out.split()[0] == "red"


def test_a_phone_and_an_npu(classifier, capsys):
    pytest.importorskip("ai_edge_litert")
    follow("phone.md")
    assert capsys.readouterr().out.split() == ["red", "red"]


def test_making_it_faster(classifier, capsys):
    follow("faster.md", prune=["--steps", 10])
    assert len(capsys.readouterr().out.splitlines()) == 2
    assert Path("model.pruned.onnx").stat().st_size < Path("model.pth").stat().st_size / 2
    assert Path("model.pruned.report.html").exists()


def test_a_gate_in_ci(classifier):
    assert follow("ci.md")["report"]["accuracy"] >= 90
    assert {"report.html", "report.md", "junit.xml"} <= {path.name for path in Path("modeltool-out").iterdir()}


def test_a_rejected_model():
    shutil.copy(SAMPLE / "fashion.pth", "model.pth")
    save_pictures("calib.npz", "train", 64)
    save_pictures("test.npz", "val", 200)
    quick = ["--effort", "fast"]
    original, rejected = follow("rejected.md", quantize=quick, analyze=quick)["mistakes"]
    assert len(rejected) > len(original) and Path("model.int4.onnx").exists() and not Path("model.int2.onnx").exists()


def test_yolo():
    files = pictures(count=24)
    model = ultralytics().YOLO(save(lively_yolo("Detect")))
    shutil.copy(label_nearly(model.predict(files, rect=False, verbose=False), train="images/train"), "data.yaml")
    Image.open(pictures("set/images/train", 32)[0]).save("street.jpg")
    found = follow("yolo.md")["result"].boxes
    wanted = model.predict("street.jpg", rect=False, verbose=False)[0].boxes
    assert (found.xyxy - wanted.xyxy[0]).abs().amax(1).min() < 1 and list(Path("drawn").iterdir())


def test_a_text_model():
    model, tokenizer = tiny_bert("BertForSequenceClassification", "my-model")
    with torch.no_grad():
        labels = model(**tokenizer(TEXTS[40:], padding=True, return_tensors="pt")).logits.argmax(1)
        wanted = model(**tokenizer(["A fine film."], return_tensors="pt")).logits
    Path("texts.txt").write_text("\n".join(TEXTS[:40]))
    rows = [f"{text},{label}" for text, label in zip(TEXTS[40:], labels.tolist(), strict=True)]
    Path("test.csv").write_text("\n".join(["text,label", *rows]))
    assert decibels(wanted, follow("text.md")["logits"]) > 20


def test_a_language_model():
    transformers = pytest.importorskip("transformers")
    from language_models import language_model

    language_model("my-llm", "Llama", num_hidden_layers=1)
    Path("calib.txt").write_text("\n".join(TEXTS[:48]))
    Path("test.txt").write_text("\n".join(TEXTS[48:]))
    variables = follow("language-model.md")
    original = transformers.AutoModelForCausalLM.from_pretrained("my-llm", dtype=torch.float32)
    prompt, answer = variables["prompt"], variables["generator"].get_sequence(0)
    assert answer[len(prompt)] == original(torch.tensor(prompt)[None].long()).logits[0, -1].argmax()
