"""`quantize --format hub` writes a folder that the Hub's readers open."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
import tokenizers
import torch
import transformers
from support import NET, cli_json, refused, run_onnx
from texts import TEXTS, tiny_bert, tiny_embedder

import modeltool
from modeltool.load.onnxfile import write

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WAV2VEC = "facebook/wav2vec2-base-960h"
SENTENCES = ["A short one.", "A longer sentence, so that the first is padded."]
IN_NODE = """
import { env, pipeline } from "@huggingface/transformers";
const [folder, dtype, ...texts] = process.argv.slice(1);
Object.assign(env, { localModelPath: folder, allowRemoteModels: false });
const embed = await pipeline("feature-extraction", "out", { dtype });
console.log(JSON.stringify((await embed(texts, { pooling: "mean", normalize: true })).tolist()));
"""
HEARD_IN_NODE = """
import { env, pipeline } from "@huggingface/transformers";
import { readFileSync } from "fs";
const [folder, dtype] = process.argv.slice(1);
Object.assign(env, { localModelPath: folder, allowRemoteModels: false });
const hear = await pipeline("automatic-speech-recognition", "out", { dtype });
console.log((await hear(new Float32Array(new Uint8Array(readFileSync(`${folder}/sound.f32`)).buffer))).text);
"""
IN_PYTHON = """
import sys
from sentence_transformers import SentenceTransformer
for file in ("onnx/model.onnx", "onnx/model_quantized.onnx"):
    print(SentenceTransformer("out", backend="onnx", model_kwargs={"file_name": file}).encode(sys.argv[1:]).tolist())
"""


def test_the_folder_holds_both_graphs_and_only_what_readers_need(shared_exports):
    model = tiny_embedder()
    Path("texts.txt").write_text("\n".join(TEXTS)), Path("model/trainer_state.json").write_text("{}")
    Path("out").mkdir(), Path("out/notes.txt").write_text("mine")
    command = ("quantize", "model", "--calib", "texts.txt", "--effort", "fast", "--format", "hub", "-o", "out")
    cli_json(*command)
    names = {path.relative_to("out").as_posix() for path in Path("out").rglob("*")}
    assert names >= {"config.json", "tokenizer.json", "modules.json", "2_Dense/model.safetensors", "notes.txt"}
    assert names.isdisjoint({"trainer_state.json", "model.safetensors"})
    tokens = model.tokenizer(TEXTS[:4], padding=True, truncation=True)
    for name, least in (("model", 0.99999), ("model_quantized", 0.99)):
        found = run_onnx(f"out/onnx/{name}.onnx", tokens["input_ids"], tokens["attention_mask"])[0]
        assert (found * model.encode(TEXTS[:4])).sum(1).min() > least
    assert cli_json(*command, "--max-size", 0.001, status=1)["output"] == "out.rejected"
    assert os.listdir("out") == ["notes.txt"] and Path("out.previous/onnx/model.onnx").exists()
    assert "--output-name" in refused(*command, "--output-name", "a")


def test_a_plain_checkpoint_has_no_hub_folder(arrays):
    assert "hf:NAME" in refused("quantize", "net.pth", "--arch", NET, "--calib", "calib.npy", "--format", "hub")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A folder with a tiny BERT, its texts, and the Hub folder that a run has made of them."""
    home = tmp_path_factory.mktemp("classifier")
    torch.manual_seed(0)
    model, tokenizer = tiny_bert("BertForSequenceClassification", home / "bert", id2label=dict(enumerate("xyz")))
    (home / "texts.txt").write_text("\n".join(TEXTS))
    with torch.no_grad():
        answers = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.softmax(1).numpy()
    rows = (f"{text},{'xyz'[answer.argmax()]}" for text, answer in zip(TEXTS, answers, strict=True))
    (home / "test.csv").write_text("\n".join(["text,label", *rows]))
    config = '[model]\npath = "bert"\n[data]\ncalib = "texts.txt"\n[quantize]\nformat = "hub"\nmax_drop = 100\n'
    (home / "job.toml").write_text(config)
    return home, modeltool.run(home / "job.toml"), answers


def test_a_run_ends_in_a_hub_folder_with_the_size_of_its_quantized_graph(classifier):
    home, report, _ = classifier
    assert report.passed and report.output == home / "modeltool-out/bert.int8"
    size = (report.output / "onnx/model_quantized.onnx").stat().st_size
    assert report.size_bytes == report.quantize.size_bytes == report.stages[-1].size_bytes == size
    digest = json.loads((report.folder / "manifest.json").read_text())["outputs"]["bert.int8"]
    again = modeltool.run(home / "job.toml")
    assert {"export", "quantize"} <= set(again.reused)
    assert json.loads((report.folder / "manifest.json").read_text())["outputs"]["bert.int8"] == digest


def test_every_command_opens_a_hub_folder_with_no_flag(classifier):
    home, report, answers = classifier
    folder = shutil.copytree(report.output, Path("moved"))
    (found,) = cli_json("predict", folder, TEXTS[0])["predictions"]
    assert np.allclose(found["scores"], answers[0][found["labels"]], atol=0.1)
    assert cli_json("eval", folder, "--data", home / "test.csv")["metrics"]["top1"] > 85
    assert cli_json("compare", home / "bert", folder, "--data", home / "texts.txt", "--max-drop", 100)["passed"]
    inspected = cli_json("inspect", folder)
    assert (inspected["format"], inspected["size_bytes"]) == ("hub", report.size_bytes)
    assert cli_json("bench", folder, "--seconds", 0.01)["results"][0]["model"] == "moved"
    assert cli_json("params", folder)["parameters"] > 0
    assert cli_json("dequantize", folder)["output"] == "moved.dequantized.onnx"
    assert "quantized already" in refused("quantize", folder, "--calib", home / "texts.txt", "-o", "again.onnx")
    assert "Hub folder already" in refused("export", folder)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--input-shape", "input_ids=1x16:int64"], "--input-shape"),
        (["--static-batch"], "--static-batch"),
        (["--target", "litert"], "--format"),
        (["--calib", "tokens.npz", "--input-key", "input_ids"], "attention_mask"),
    ],
)
def test_inputs_that_the_readers_would_not_give_are_refused(classifier, flags, cause):
    np.savez("tokens.npz", input_ids=np.ones((8, 6), np.int64))
    home = classifier[0]
    assert cause in refused("quantize", home / "bert", "--calib", home / "texts.txt", "--format", "hub", *flags)


@pytest.mark.parametrize(
    "config", [{"architectures": ["GPT2LMHeadModel"]}, {"architectures": ["T5Model"], "is_encoder_decoder": True}]
)
def test_a_model_that_needs_a_cache_is_refused_by_its_config(config):
    Path("model").mkdir(), Path("model/config.json").write_text(json.dumps(config))
    assert "cache" in refused("quantize", "model", "--weights-only", "--format", "hub")


def test_large_weights_have_the_name_that_transformers_js_asks_for(classifier, monkeypatch, shared_exports):
    monkeypatch.setattr(write, "SINGLE_FILE_BYTES", 1000)
    monkeypatch.setattr("modeltool.backends.onnxruntime.session._MAPPING_LOCKS_FILES", True)  # as on Windows
    report = modeltool.quantize(classifier[0] / "bert", weights_only=True, format="hub", output="out", floors=False)
    graphs = ("model.onnx", "model_quantized.onnx")
    assert set(os.listdir("out/onnx")) == {*graphs, *(f"{name}_data" for name in graphs)}
    counts = json.loads(Path("out/config.json").read_text())["transformers.js_config"]["use_external_data_format"]
    assert counts == dict.fromkeys(graphs, 1)
    assert report.size_bytes == sum(file.stat().st_size for file in Path("out/onnx").glob("model_quantized*"))
    onnx.load("out/onnx/model.onnx")


def test_a_speech_model_gets_its_extractor_and_its_letters_as_transformers_js_reads_them(shared_exports):
    Path("letters.json").write_text(json.dumps({"<pad>": 0, "<unk>": 1, "|": 2, "a": 3, "b": 4}))
    letters, extractor = transformers.Wav2Vec2CTCTokenizer("letters.json"), transformers.Wav2Vec2FeatureExtractor()
    transformers.Wav2Vec2Processor(extractor, letters).save_pretrained("speech")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    front = {"conv_dim": [16], "conv_kernel": [64], "conv_stride": [64], "num_conv_pos_embedding_groups": 2}
    transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=7, **sizes, **front)).save_pretrained("speech")
    modeltool.quantize("speech", weights_only=True, format="hub", output="out", floors=False)
    written = json.loads(Path("out/preprocessor_config.json").read_text())
    assert written.items() >= {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000}.items()
    frames = [3, 3, 0, 3, 2, 2, 4, 0, 0, 4, 4]
    assert tokenizers.Tokenizer.from_file("out/tokenizer.json").decode(frames) == letters.decode(frames) == "aa bb"
    assert transformers.AutoTokenizer.from_pretrained("out").decode(frames) == "aa bb"


@pytest.fixture
def readers():
    if not (folder := os.environ.get("MODELTOOL_HUB_READERS")):
        pytest.skip("scripts/test slow installs the readers")
    return folder


@pytest.mark.slow
def test_transformers_js_hears_what_transformers_does(real_data, readers):
    processor, model = (
        transformers.AutoProcessor.from_pretrained(WAV2VEC),
        transformers.AutoModelForCTC.from_pretrained(WAV2VEC),
    )
    processor.save_pretrained("saved"), model.save_pretrained("saved")  # in today's layout, as after fine-tuning
    sound = soundfile.read(min((real_data / "speech/test").glob("*.flac")), dtype="float32")[0]
    sound.tofile("sound.f32")
    with torch.no_grad():
        logits = model(**processor(sound, sampling_rate=16000, return_tensors="pt")).logits
    cli_json("quantize", "saved", "--dynamic", "--format", "hub", "-o", "out")
    for dtype in ("fp32", "q8"):
        node = ["node", "--input-type=module", "-e", HEARD_IN_NODE, Path.cwd(), dtype]
        heard = subprocess.check_output(node, cwd=readers, text=True).splitlines()[-1:]
        assert heard == processor.batch_decode(logits.argmax(-1))


@pytest.mark.slow
def test_transformers_js_and_the_onnx_backend_give_what_encode_gives(real_data, readers):
    expected = pytest.importorskip("sentence_transformers").SentenceTransformer(MINILM).encode(SENTENCES)
    calib = ("--calib", real_data / "text/wikitext-calib.txt", "--calib-limit", 48, "--effort", "fast")
    cli_json("quantize", f"hf:{MINILM}", *calib, "--format", "hub", "-o", "out")
    lines = []
    for dtype in ("fp32", "q8"):
        node = ["node", "--input-type=module", "-e", IN_NODE, Path.cwd(), dtype, *SENTENCES]
        lines += subprocess.check_output(node, cwd=readers, text=True).splitlines()[-1:]
    python, path = [sys.executable, "-c", IN_PYTHON, *SENTENCES], {"PYTHONPATH": f"{readers}/python"}
    lines += subprocess.check_output(python, env=os.environ | path, text=True).splitlines()[-2:]
    for line, least in zip(lines, (0.9999, 0.98) * 2, strict=True):
        assert (np.array(json.loads(line)) * expected).sum(1).min() > least
