"""--end-to-end and STEM.model.json: from a picture to the answer, with nothing of modeltool."""

import functools
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import application
import jsonschema
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from shipped import MODELS, NAMES, classifying, run_whole, segmenting
from support import ROOT, cli, cli_json, plain_export, refused
from torchvision.transforms import v2
from yolo import label_nearly, lively_yolo, pictures, save, ultralytics

from modeltool.load.data import image_steps

SCHEMA = json.loads((ROOT / "modeltool/processing/model.schema.json").read_text())
FOLDER = "set/images/val"
pytestmark = pytest.mark.usefixtures("shared_exports")


def description_of(path):
    document = json.loads(Path(path).with_suffix(".model.json").read_text())
    jsonschema.validate(document, SCHEMA)
    return document


def normalised(picture):
    return v2.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.25])(v2.functional.to_image(picture) / 255)[None]


def test_a_classifier_gives_what_torchvisions_steps_give():
    files, flags = pictures(), MODELS["classifier"]()
    cli("export", *flags, "--end-to-end", "-o", "m.onnx")
    report = cli_json("quantize", *flags, "--end-to-end", "--calib", FOLDER, "-o", "q.onnx")
    assert "from the pictures" in json.dumps(report)
    torch.manual_seed(0)
    model, steps = classifying(), v2.Compose([v2.Resize(37, v2.InterpolationMode.BICUBIC), v2.CenterCrop(32)])
    for file in files:
        wanted = model(normalised(steps(Image.open(file))))[0].softmax(0).detach().numpy()
        for path, tolerance in (("m.onnx", 0.02), ("q.onnx", 0.08)):
            found = run_whole(path, file)
            np.testing.assert_allclose(found["scores"], wanted[found["labels"]], atol=tolerance)
            assert (np.diff(found["scores"]) <= 0).all() and len(found["labels"]) == 4
    graph, description = onnx.load("q.onnx"), description_of("q.onnx")
    onnx.checker.check_model(graph, full_check=True)
    assert {node.domain for node in graph.graph.node} == {""}
    assert description["inputs"] == [{"name": "image", "dtype": "uint8", "shape": [None, None, 3], "layout": "HWC"}]
    assert description["classes"] == NAMES and description["before"] == description["after"] == []
    assert json.loads({entry.key: entry.value for entry in graph.metadata_props}["modeltool.model"]) == description
    assert cli_json("compare", *flags[:1], "q.onnx", *flags[1:], "--data", FOLDER)["passed"]
    cli("bench", "q.onnx", "--seconds", 0.01)


def test_a_detector_gives_the_boxes_of_ultralytics():
    files = pictures(count=6)
    for at, size in enumerate([(400, 50), (40, 300), (11, 9)]):
        Image.open(files[at]).resize(size).save(files[at])
    cli("export", *MODELS["detector"](), "--end-to-end", "--data", FOLDER, "-o", "m.onnx")
    matched = []
    for file, result in zip(
        files, ultralytics().YOLO("best.pt").predict(files, rect=False, verbose=False), strict=True
    ):
        found, wanted = run_whole("m.onnx", file), result.boxes
        near = np.abs(found["boxes"][:, None] - wanted.xyxy.numpy()).max(2) < 0.01 * max(result.orig_shape)
        same = near & (found["labels"][:, None] == wanted.cls.numpy())
        matched += [*same.any(0), *same.any(1)]
    assert len(matched) > 50 and np.mean(matched) > 0.93  # an untrained model has many scores at the threshold
    cli("export", "best.pt", "--end-to-end", "--threshold", 0.9999, "-o", "none.onnx")
    assert {name: array.shape for name, array in run_whole("none.onnx", files[2]).items()} == {
        "boxes": (0, 4),
        "scores": (0,),
        "labels": (0,),
    }


def test_a_segmenter_answers_for_every_pixel():
    files = pictures(count=4)
    cli("export", *MODELS["segmenter"](), "--end-to-end", "--data", FOLDER, "-o", "m.onnx")
    torch.manual_seed(0)
    model = segmenting()
    for picture in map(Image.open, files):
        maps = model(normalised(np.asarray(picture.resize((32, 32), Image.BICUBIC))[..., ::-1].copy()))
        wanted = torch.nn.functional.interpolate(maps, picture.size[::-1], mode="bilinear")[0].argmax(0).numpy()
        assert len(np.unique(wanted)) > 1 and np.mean(run_whole("m.onnx", picture.filename)["mask"] == wanted) > 0.99


def test_the_verdict_sees_a_wrong_step(monkeypatch):
    pictures(count=4)
    monkeypatch.setattr(image_steps.Channels, "emit", lambda *_: {})
    result = cli("export", *MODELS["segmenter"](), "--end-to-end", "--data", FOLDER, "-o", "m.onnx", status=1)
    assert "pixels" in result.output and sorted(map(str, Path().glob("m.*"))) == ["m.pth", "m.rejected.onnx"]


def test_an_onnx_file_gets_the_steps_too():
    (file,), flags = pictures(count=1), MODELS["classifier"]()
    cli("export", *flags, "-o", "plain.onnx")
    cli("export", "plain.onnx", "--end-to-end", "-o", "m.onnx")
    (wanted,) = cli_json("predict", "plain.onnx", file)["predictions"]
    np.testing.assert_allclose(run_whole("m.onnx", file)["scores"], wanted["scores"], atol=0.02)


def test_what_cannot_hold_the_steps_is_refused():
    flags = [*MODELS["classifier"](), "--end-to-end"]
    assert "STEM.model.json lists the steps" in refused("export", *flags, "--target", "litert")
    assert "opset 18" in refused("export", *flags, "--opset", 17)
    assert "would not return all" in refused("export", save(lively_yolo("Pose", "kpt_shape")), "--end-to-end")
    table = plain_export(torch.nn.Linear(4, 2), torch.zeros(1, 4))
    assert "takes one picture" in refused("export", table, "--end-to-end", "-o", "m.onnx")


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize("name", MODELS)
def test_the_description_is_enough_to_answer_as_predict_does(name, suffix):
    files, path = pictures(count=4), f"m{suffix}"
    cli("export", *MODELS[name](), "--data", FOLDER, "-o", path, *["--target", "litert"] * (suffix == ".tflite"))
    assert description_of(path)["format"] == suffix[1:]
    for file, wanted in zip(files, cli_json("predict", path, *files)["predictions"], strict=True):
        found = application.answer(path, file)
        if "mask" in found:
            shares = np.bincount(found["mask"].ravel(), minlength=4) / found["mask"].size
            np.testing.assert_allclose(shares[wanted["labels"]], wanted["shares"], atol=1e-3)
            continue
        assert found["names"] == wanted["names"] and found["names"]
        for key in {"scores", "boxes"} & wanted.keys():
            np.testing.assert_allclose(found[key], wanted[key], atol=5e-3)


def test_two_formats_of_one_stem_each_keep_their_description():
    flags = MODELS["classifier"]()
    cli("export", *flags, "-o", "m.onnx")
    cli("export", *flags, "--target", "litert", "-o", "m.tflite")
    formats = {path.name: json.loads(path.read_text())["format"] for path in Path().glob("*.json")}
    assert formats == {"m.model.json": "tflite", "m.onnx.model.json": "onnx"}
    Path("theirs.model.json").write_text("{}")
    assert "theirs.model.json" in refused("export", *flags, "-o", "theirs.onnx")


def test_a_stored_description_still_fits_the_schema():
    jsonschema.validate(json.loads((ROOT / "tests/formats/description-1/m.model.json").read_text()), SCHEMA)


def assert_says(lines, prediction):
    found = sorted((name, float(number)) for name, number, *_ in map(str.split, lines))
    wanted = sorted(zip(prediction["names"], prediction.get("scores") or prediction["shares"], strict=True))
    assert [name for name, _ in found] == [name for name, _ in wanted] and found
    np.testing.assert_allclose([number for _, number in found], [number for _, number in wanted], atol=0.02)


@pytest.mark.parametrize("name", ["classifier", "detector", "segmenter"])
def test_the_example_script(name):
    (file,) = pictures(count=1)
    cli("export", *MODELS[name](), "--end-to-end", "-o", "m.onnx")
    script = ROOT / "examples/predict.py"
    printed = subprocess.check_output([sys.executable, script, "m.onnx", file], text=True)
    assert_says(printed.splitlines()[1:], cli_json("predict", "m.onnx", file)["predictions"][0])
    assert "import modeltool" not in script.read_text()


CHOOSE_A_PICTURE = """<script type="module">
const chosen = new DataTransfer(), input = document.querySelector("input");
chosen.items.add(new File([await (await fetch("set/images/val/0.png")).blob()], "0.png"));
input.files = chosen.files;
const body = await input.onchange({ target: input }).then(() => document.querySelector("#answer").textContent, String);
fetch("answer", { method: "POST", body });
</script>"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["classifier", "detector", "segmenter"])
def test_the_example_page_in_a_browser(name):
    modules = Path(os.environ.get("MODELTOOL_HUB_READERS", ""), "node_modules")
    if not (browser := shutil.which("chromium")) or not (modules / "onnxruntime-web").is_dir():
        pytest.skip("needs chromium, and the onnxruntime-web that `scripts/test slow` installs")
    file, *_ = pictures()
    cli("quantize", *MODELS[name](), "--end-to-end", "--calib", FOLDER, "--no-floors", "-o", "model.onnx")
    Path("node_modules").symlink_to(modules)
    Path("index.html").write_text((ROOT / "examples/predict.html").read_text() + CHOOSE_A_PICTURE)
    answers, answered = [], threading.Event()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            answers.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_error(410)
            answered.set()

    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update user-data-dir=profile" + " no-sandbox" * (os.geteuid() == 0)
    with HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=Path.cwd())) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [browser, *(f"--{flag}" for flag in flags.split()), f"http://127.0.0.1:{server.server_port}/"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            answered.wait(180)
            process.terminate()
        server.shutdown()
    assert_says(answers[0].splitlines(), cli_json("predict", "model.onnx", file)["predictions"][0])


def test_a_run_ships_an_end_to_end_file_that_the_next_run_takes_for_its_baseline():
    files = pictures(count=8)
    pictures("calib", 6)
    model = lively_yolo("Detect")
    data = label_nearly(ultralytics().YOLO(save(model)).predict(files, rect=False, verbose=False))
    config = f'model.path = "best.pt"\n[data]\ndata = "{data}"\ncalib = "calib"\n[gates]\nfloors = false\n'
    Path("modeltool.toml").write_text(config)
    first = cli_json("run", "--end-to-end", "-o", "shipped")
    assert len(run_whole("shipped/best.int8.onnx", files[0])["boxes"]) and description_of("shipped/best.int8.onnx")
    model.model[-1].cv3[0][2].bias.data[1] = -20
    save(model)
    Path("modeltool.toml").write_text(config + 'baseline = "shipped/best.int8.onnx"')
    retrain = cli_json("run", "--end-to-end", status=1)["retrain"]
    assert retrain["old_shipped"] == pytest.approx(first["accuracy"]) and retrain["old_float"] > retrain["new_float"]
    assert (retrain["classes"][0]["name"], retrain["classes"][0]["after"]) == ("dog", 0)
