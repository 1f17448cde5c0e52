"""predict, on each kind of model file and of input."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from shipped import MODELS, NAMES
from support import cli, cli_json, refused
from texts import TEXTS, tiny_bert
from yolo import lively_yolo, pictures, save, ultralytics

import modeltool

FOLDER = "set/images/val"
pytestmark = pytest.mark.usefixtures("shared_exports")


def test_every_format_names_the_same_class():
    files, (checkpoint, *flags) = pictures(), MODELS["classifier"]()
    cli("export", checkpoint, *flags, "-o", "m.onnx")
    cli("quantize", "m.onnx", "--calib", FOLDER, "-o", "q.onnx")
    cli("quantize", "m.onnx", "--calib", FOLDER, "--target", "litert", "-o", "lite.tflite")
    cli("export", "m.onnx", "--end-to-end", "-o", "whole.onnx")
    wanted = cli_json("predict", checkpoint, FOLDER, *flags)["predictions"]
    assert [entry["input"] for entry in wanted] == list(map(str, files))
    clear = [at for at, entry in enumerate(wanted) if entry["scores"][0] > entry["scores"][1] + 0.1]
    assert len(clear) > 6 and len({wanted[at]["names"][0] for at in clear}) > 1
    for path in ("m.onnx", "q.onnx", "lite.tflite", "whole.onnx"):
        found = modeltool.predict(path, FOLDER).predictions
        assert [found[at].names[0] for at in clear] == [wanted[at]["names"][0] for at in clear]
    assert wanted[0]["names"][0] in cli("predict", "q.onnx", files[0]).stdout and set(wanted[0]["names"]) == set(NAMES)


def test_a_broken_input_is_named_and_the_others_are_answered():
    (file,) = pictures(count=1)
    cli("export", *MODELS["classifier"](), "-o", "m.onnx")
    Path("empty.jpg").touch(), Path("void").mkdir()
    Path("cut.png").write_bytes(file.read_bytes()[:300])
    inputs = ["empty.jpg", "cut.png", str(file), "absent.png", "void"]
    answers = cli_json("predict", "m.onnx", *inputs, status=2)["predictions"]
    assert [entry["input"] for entry in answers] == inputs
    assert [name in entry.get("error", "") for name, entry in zip(inputs, answers, strict=True)] == [1, 1, 0, 1, 1]
    assert answers[2] == cli_json("predict", "m.onnx", file)["predictions"][0]


def test_a_picture_counts_as_it_is_shown():
    (file,) = pictures(count=1)
    cli("export", *MODELS["classifier"](), "-o", "m.onnx")
    picture, exif = Image.open(file), Image.Exif()
    exif[0x112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    picture.convert("RGBA").save("alpha.png")
    first, *others = modeltool.predict("m.onnx", file, "turned.png", "alpha.png").predictions
    assert all(other.scores == first.scores for other in others)


@pytest.mark.parametrize(
    "head", [("Detect",), ("Segment", 4, 8), ("Pose", "kpt_shape"), ("OBB", 1)], ids=lambda head: head[0]
)
def test_objects_are_in_the_pictures_own_pixels_and_are_drawn(head):
    files = pictures(count=2)
    answers = modeltool.predict(save(lively_yolo(*head)), files, output="drawn").predictions
    results = ultralytics().YOLO("best.pt").predict(files, rect=False, verbose=False)
    for file, ours, result in zip(files, answers, results, strict=True):
        wanted = result.obb or result.boxes
        assert ours.names[0] == result.names[int(wanted.cls[0])]
        if result.obb:
            np.testing.assert_allclose(np.sort(ours.corners[0], 0), np.sort(wanted.xyxyxyxy[0], 0), atol=0.6)
        else:
            np.testing.assert_allclose(ours.boxes[0], wanted.xyxy[0], atol=0.3)
        if result.keypoints:
            np.testing.assert_allclose(ours.keypoints[0], result.keypoints.data[0], atol=0.1)
        drawn, picture = Image.open(ours.drawing), Image.open(file)
        assert drawn.size == picture.size and np.any(np.asarray(drawn) != np.asarray(picture))


def test_a_drawing_replaces_only_an_earlier_drawing():
    files = pictures(count=2)
    cli("export", *MODELS["segmenter"](), "-o", "m.onnx")
    before = [file.read_bytes() for file in files]
    cli("predict", "m.onnx", FOLDER, "-o", FOLDER, status=2)
    for _ in range(2):
        cli("predict", "m.onnx", FOLDER, "-o", "drawn")
    assert sorted(path.name for path in Path("drawn").iterdir()) == ["0.png", "1.png"]
    Path("drawn/0.png").write_bytes(before[1])
    cli("predict", "m.onnx", FOLDER, "-o", "drawn", status=2)
    assert [file.read_bytes() for file in files] == before and Path("drawn/0.png").read_bytes() == before[1]


def test_an_end_to_end_file_keeps_its_threshold():
    (file,) = pictures(count=1)
    cli("export", *MODELS["detector"](), "--end-to-end", "-o", "m.onnx")
    assert "built in" in refused("predict", "m.onnx", file, "--threshold", 0.5)


def test_a_text_is_classified_as_its_library_does():
    model, tokenizer = tiny_bert("BertForSequenceClassification", "bert", id2label=dict(enumerate(NAMES)))
    cli("export", "bert", "-o", "m.onnx")
    answers = modeltool.predict("m.onnx", *TEXTS[:3], " ", tokenizer="bert").predictions
    for text, found in zip(TEXTS[:3], answers, strict=False):
        wanted = model(**tokenizer(text, return_tensors="pt")).logits[0].softmax(0).detach()
        assert (found.input, found.names[0]) == (text, NAMES[wanted.argmax()])
        np.testing.assert_allclose(found.scores, wanted[found.labels], atol=1e-4)
    assert "empty" in answers[3].error
