"""Seeded damage to every format that we parse ourselves gives a result or a refusal, and never a fault of ours.

MODELTOOL_FUZZ_ROUNDS sets how many damaged copies of each file are tried.
"""

import io
import json
import os
import random
import re
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support import plain_export
from torch import nn

import modeltool
from modeltool.core.spec import FREE, InputSpec, TensorSpec
from modeltool.load.data import processors
from modeltool.load.data.open import open_data
from modeltool.options.groups import DataOptions

ROUNDS = int(os.environ.get("MODELTOOL_FUZZ_ROUNDS", 60))
PIECES = [
    *b'" , ; \t \n \r # = [ ] { } : - . / \\ ~ * \x00 \xff \xef\xbb\xbf \xc2\xb2'.split(b" "),
    *b'null true nan inf -1 0 1e999 1e30 99999999999999999999 0.5 [] {} "" "x" [[1]] a.png label ../'.split(),
    b" ",
    b"x" * 300,
]
VALUES = [None, True, -1, 0, 3, 2**70, 1e300, 0.5, "", "x", "\0", [], [None], [[]], [0], [-1, 0], ["x"], {}, {"x": 1}]
CONFIG = """version = 1
[model]
path = "m.onnx"
input_shape = ["1x3"]
[data]
calib = "x.npy"
mean = [0.5]
resize = "8x8"
[export]
min_runtime = "1.20"
[quantize]
bits = 4
override = ["a=int8"]
regex = "a+"
save_plan = "p.json"
[finetune]
losses = { distill = 1 }
augmentation = "crop,flip"
phases = [{ steps = 2, groups = [{ name = "a", lr = 0 }] }]
regularizers = [{ kind = "l1", strength = 0.1 }]
[gates]
min_metrics = { top1 = 5 }
devices = ["cpu"]
[run]
output = "out"
"""
COCO = {
    "images": [{"id": 1, "file_name": "a.png"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 2, 2], "area": 4, "iscrowd": 0}],
    "categories": [{"id": 1, "name": "cat"}],
}
TEXTS = {
    "list.csv": 'title\npath,label,split\na.png,0,val\n"b.png",1,val\na.png,1,train\n',
    "names.txt": "a.png red fox\nb.png dog\n",
    "table.csv": "id;a;b;label\n1;0,5;2;cat\n2;1,5;-3;dog\n",
    "coco.json": json.dumps(COCO),
    "data.yaml": "path: .\ntrain: [.]\nval: .\nnc: 2\nnames:\n  0: cat\n  1: dog\n",
}


def damaged(data, chance):
    """Replace, insert, drop or repeat a few words, or cut the end off."""
    words = re.findall(rb"[\w.]+|[^\w.]", data)
    for _ in range(chance.randint(1, 3)):
        at, piece = chance.randrange(len(words)), chance.choice(PIECES)
        words[at] = chance.choice([piece, piece, piece + words[at], b"", chance.choice(words)])
    return b"".join(words)[: chance.randrange(len(data)) if chance.random() < 0.1 else None]


def with_wrong_value(document, chance):
    """Valid JSON with one value replaced, which gets past the parser to the code behind it."""
    if not isinstance(document, dict | list) or not document or chance.random() < 0.05:
        return chance.choice(VALUES)
    key, changed = (
        chance.choice(list(document) if isinstance(document, dict) else range(len(document))),
        document.copy(),
    )
    changed[key] = with_wrong_value(document[key], chance)
    return changed


def fuzz(name, use, rounds=ROUNDS, damage=damaged):
    clean, chance = Path(name).read_bytes(), random.Random(name)
    use()
    for _ in range(rounds):
        is_json = clean.startswith(b"{") and name.endswith(".json") and chance.random() < 0.7
        data = json.dumps(with_wrong_value(json.loads(clean), chance)).encode() if is_json else damage(clean, chance)
        Path(name).write_bytes(data)
        try:
            with suppress(modeltool.InputError, modeltool.VerificationError, modeltool.DeviceError):
                use()
        except Exception as error:
            error.add_note(f"{name} held {data[:3000]!r}")
            raise


@pytest.fixture(autouse=True)
def files():
    for name in "ab":
        Image.new("L", (4, 4)).save(f"{name}.png")
    Path("a.txt").write_text("1 0.5 0.5 0.2 0.2\n0 0.1 0.1 0.2 0.2 0.3 0.1\n")
    np.save("x.npy", np.random.default_rng(0).normal(size=(8, 3)))


@pytest.fixture
def model():
    return plain_export(nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2)), torch.zeros(1, 3), "m.onnx")


@pytest.mark.parametrize("name", [*TEXTS, "a.txt", "classes.json", "labels.txt"])
def test_lists_and_tables(name):
    for file, text in (TEXTS | {"classes.json": '{"0": ["n1", "cat"], "1": "dog"}', "labels.txt": "1\n" * 8}).items():
        Path(file).write_text(text)
    data = {"a.txt": "data.yaml", "classes.json": "x.npy", "labels.txt": "x.npy"}.get(name, name)
    options = {"classes": "classes.json", "labels": "labels.txt"} if data == "x.npy" else {}
    fuzz(name, lambda: modeltool.data_stats(data, workers=0, **options))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.tsv", 'text\tlabel\n"a ""b"""\t1\nb\t0\n'),
        ("t.jsonl", '{"text": "a", "label": 1}\n{"text": "b", "label": 0}'),
    ],
)
def test_texts(name, text, monkeypatch):
    def tokenizer(*texts, **_):
        return {"input_ids": [len(one.encode()) for one in texts]}

    tokenizer.model_max_length = 8
    Path(name).write_text(text)
    monkeypatch.setattr(processors, "tokenizer", lambda _: tokenizer)
    spec = InputSpec((TensorSpec("input_ids", (1, FREE), "int64"),))
    fuzz(name, lambda: list(open_data(name, spec, DataOptions(max_tokens=8, workers=0)).batches()))


@pytest.mark.parametrize("names", [("val/a/1.png", "val/b/1.png"), ("1.png", "1.json")])
def test_the_tar_index(names):
    def with_a_wrong_member(_, chance):
        """A header's checksum would give most damage away, so half of it is done before that is computed."""
        file, wrong = io.BytesIO(), chance.randrange(2) if chance else None
        with tarfile.open(fileobj=file, mode="w") as archive:
            for at, name in enumerate(names):
                data, info = b'{"label": 1}' if "json" in name else Path("a.png").read_bytes(), tarfile.TarInfo(name)
                if at == wrong:
                    info.name = chance.choice([name, damaged(name.encode(), chance).decode("latin-1")])
                    info.type, info.linkname = chance.choice(tarfile.SUPPORTED_TYPES), chance.choice(names)
                    data = chance.choice([data, damaged(data, chance)])
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
        return damaged(file.getvalue()[:3072], chance) if chance and chance.random() < 0.3 else file.getvalue()

    Path("set.tar").write_bytes(with_a_wrong_member(None, None))
    fuzz("set.tar", lambda: modeltool.data_stats("set.tar", workers=0), damage=with_a_wrong_member)


def test_the_npz_index():
    np.savez("set.npz", x=np.ones((2, 3)), y=np.zeros(2))
    fuzz("set.npz", lambda: modeltool.data_stats("set.npz", workers=0))


def test_the_config(model):
    Path("modeltool.toml").write_text(CONFIG)
    fuzz("modeltool.toml", lambda: modeltool.run(dry_run=True))


def test_the_plan(model):
    modeltool.quantize(model, "x.npy", save_plan="plan.json")
    fuzz("plan.json", lambda: modeltool.quantize(model, "x.npy", plan="plan.json", effort="fast"), ROUNDS // 6)


def test_the_manifest():
    plain_export(nn.Sequential(nn.Conv2d(1, 2, 4), nn.Flatten()), torch.zeros(1, 1, 4, 4))
    Path("list.txt").write_text("a.png 0\n")
    graph = onnx.load(modeltool.quantize("plain.onnx", "list.txt", mean=0.5, std=2, resize=5, crop=4).output)
    (entry,) = (one for one in graph.metadata_props if one.key == "modeltool")
    Path("manifest.json").write_text(entry.value)

    def use():
        entry.value = Path("manifest.json").read_bytes().decode(errors="replace")
        onnx.save(graph, "damaged.onnx")
        modeltool.inspect("damaged.onnx").to_dict()
        modeltool.evaluate("damaged.onnx", "list.txt", workers=0)

    fuzz("manifest.json", use)
