"""`quantize --format hub` writes a folder that the Hub's readers open."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import NET, cli_json, refused, run_onnx
from texts import TEXTS, tiny_embedder

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A short one.", "A longer sentence, so that the first is padded."]
IN_NODE = """
import { env, pipeline } from "@huggingface/transformers";
const [folder, dtype, ...texts] = process.argv.slice(1);
Object.assign(env, { localModelPath: folder, allowRemoteModels: false });
const embed = await pipeline("feature-extraction", "out", { dtype });
console.log(JSON.stringify((await embed(texts, { pooling: "mean", normalize: true })).tolist()));
"""
IN_PYTHON = """
import sys
from sentence_transformers import SentenceTransformer
for file in ("onnx/model.onnx", "onnx/model_quantized.onnx"):
    print(SentenceTransformer("out", backend="onnx", model_kwargs={"file_name": file}).encode(sys.argv[1:]).tolist())
"""


def test_the_folder_holds_both_graphs_and_only_what_readers_need(quick_export):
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


@pytest.mark.slow
def test_transformers_js_and_the_onnx_backend_give_what_encode_gives(real_data):
    if not (readers := os.environ.get("MODELTOOL_HUB_READERS")):
        pytest.skip("scripts/test slow installs the readers")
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
