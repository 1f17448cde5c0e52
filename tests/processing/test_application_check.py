"""The last check follows the published description, so a fault in that rejects a model whose tensors are right."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from shipped import MODELS
from support import cli_json, plain_export
from texts import TEXTS, tiny_bert, tiny_embedder
from yolo import pictures

import modeltool
from modeltool.formats.hub import HubFolder
from modeltool.processing import shipping

pytestmark = pytest.mark.usefixtures("shared_exports")


def plant(monkeypatch, fault):
    """Let `fault` change each description before it is written."""
    describe = shipping.describe

    def faulty(*arguments):
        fault(description := json.loads(json.dumps(describe(*arguments))))
        return description

    monkeypatch.setattr(shipping, "describe", faulty)


def failure(report):
    assert not report.passed and ".rejected" in report.output.name
    (verdict,) = (verdict for verdict in report.budgets if not verdict.passed)
    assert verdict.name == "application"
    return verdict.note


@pytest.mark.parametrize(
    ("fault", "note"),
    [
        (lambda d: d["before"][-1].update(mean=[0.4]), "other pixels"),
        (lambda d: d["before"][0].update(size=[37, 37]), "the described steps give 3x37x37"),
        (lambda d: d["before"].pop(-2), "other pixels"),  # the swap to BGR
        (lambda d: d["before"][-1].update(layout="NCHW"), "the model takes"),
        (lambda d: d["outputs"][0].update(layout="NCHW"), "another 'output'"),
        (lambda d: d["heads"][0]["after"][0].update(layout="NCHW"), "another answer"),
    ],
)
def test_a_fault_in_the_steps_around_a_picture(monkeypatch, fault, note):
    pictures(count=4)
    plant(monkeypatch, fault)
    report = cli_json("export", *MODELS["segmenter"](), "--data", "set/images/val", "-o", "m.tflite", status=1)
    assert [note in verdict["note"] for verdict in report["budgets"] if not verdict["passed"]] == [True]
    assert not Path("m.tflite").exists()


def test_a_wrong_layout_of_an_input_that_is_no_picture(monkeypatch):
    source = plain_export(torch.nn.Conv2d(8, 4, 1), torch.zeros(1, 8, 8, 8))
    assert modeltool.export(source, output="right.tflite").passed
    plant(monkeypatch, lambda description: description["inputs"][0].update(layout="NCHW"))
    assert "described layouts" in failure(modeltool.export(source, output="wrong.tflite"))


def test_a_lost_prompt(monkeypatch):
    tiny_embedder(prompts={"query": "a b "}, default_prompt_name="query")
    Path("texts.txt").write_text("\n".join(TEXTS))
    assert modeltool.export("model", data="texts.txt", output="right.onnx").passed
    plant(monkeypatch, lambda description: description["before"][0].update(prefix=""))
    assert "another 'input_ids'" in failure(modeltool.export("model", data="texts.txt", output="wrong.onnx"))


def test_a_wrong_sample_rate(monkeypatch):
    Path("clips").mkdir()
    for at in range(3):
        soundfile.write(f"clips/{at}.wav", np.random.default_rng(at).uniform(-1, 1, 800), 8000)
    model = torch.nn.Sequential(torch.nn.Linear(400, 3))
    options = {"data": "clips", "input_shape": "1x400", "sample_rate": 4000}
    assert modeltool.export(model, output="right.onnx", **options).passed
    plant(monkeypatch, lambda description: description["before"][0].update(sample_rate=8000))
    assert "than in the model's library" in failure(modeltool.export(model, output="wrong.onnx", **options))


def test_a_hub_folder_whose_tokenizer_file_lacks_the_special_tokens(monkeypatch):
    tiny_bert("BertForSequenceClassification", "bert")
    Path("texts.txt").write_text("\n".join(TEXTS))
    options = {"format": "hub", "effort": "fast", "min_agreement": 1, "min_part_fidelity": 0}
    assert modeltool.quantize("bert", "texts.txt", output="right", **options).passed
    save = HubFolder.save

    def without_special_tokens(folder, output):
        save(folder, output)
        file = output / "tokenizer.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"post_processor": None}))

    monkeypatch.setattr(HubFolder, "save", without_special_tokens)
    assert "another 'input_ids'" in failure(modeltool.quantize("bert", "texts.txt", output="wrong", **options))


def test_no_flag_excuses_a_fault(monkeypatch):
    source, calib = plain_export(torch.nn.Conv2d(3, 4, 1), torch.zeros(1, 3, 8, 8)), np.zeros((8, 8, 8, 3), np.uint8)
    plant(monkeypatch, lambda description: description["before"][-1].update(mean=[0.4]))
    for lifted in ({"floors": False}, {"min_agreement": 0, "min_part_fidelity": 0}):
        report = modeltool.quantize(source, calib + np.arange(8, dtype=np.uint8)[:, None], mean=0, std=1, **lifted)
        assert "other pixels" in failure(report)


def test_a_hub_folder_whose_image_processor_is_not_the_models(monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes)).save_pretrained("vit")
    transformers.ViTImageProcessor(size=32, image_mean=[0.3] * 3).save_pretrained("vit")
    pictures(count=8)
    options = {"format": "hub", "effort": "fast", "floors": False, "exporter": "torchscript"}
    assert modeltool.quantize("vit", "set/images/val", output="right", **options).passed
    save = HubFolder.save

    def with_the_default_mean(folder, output):
        save(folder, output)
        transformers.ViTImageProcessor(size=32).save_pretrained(output)

    monkeypatch.setattr(HubFolder, "save", with_the_default_mean)
    assert "other pixels" in failure(modeltool.quantize("vit", "set/images/val", output="wrong", **options))
