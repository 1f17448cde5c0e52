"""Every row and file is used as its author meant, or refused by its line or name."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import plain_export
from torch import nn

import modeltool
from modeltool import InputError
from modeltool.core.spec import FREE, InputSpec, TensorSpec
from modeltool.load.data.open import open_data
from modeltool.load.data.tables import verbatim_rows
from modeltool.options.groups import DataOptions

UNKNOWN = InputSpec()


def opened(name, text=None, spec=UNKNOWN, **options):
    if text is not None:
        Path(name).write_text(text, encoding="utf-8")
    return open_data(name, spec, DataOptions(**options))


def values(data):
    return [row.tolist() for batch in data.batches() for row in next(iter(batch.inputs.values()))]


@pytest.fixture
def images():
    for name in "ab":
        Image.new("L", (4, 4)).save(f"{name}.png")


@pytest.mark.parametrize(
    ("top", "line"), [("path,label\nx.raw,cat\n", 2), ("path,label\ny,bird\n", 2), ("x.cr2,bird\n", 1), ("y,dog\n", 1)]
)
def test_a_sample_above_the_first_image_is_refused(images, top, line):
    with pytest.raises(InputError, match=f"Line {line} "):
        opened("list.csv", top + "a.png,cat\nb.png,dog\n")


@pytest.mark.parametrize("top", ["0,1\n", "Bild,Tier\n", "Exported,2024\nimage,label\n", "My pets\n\n"])
def test_headers_and_titles_are_no_samples(images, top):
    assert opened("list.csv", top + "a.png,cat\nb.png,dog\n").source.labels.tolist() == [0, 1]


def test_a_class_typed_in_two_ways_is_pointed_out(images):
    Path("list.csv").write_text("a.png,Cat.\nb.png,cat\na.png,a\nb.png,A\n")
    (warning,) = (one for one in modeltool.data_stats("list.csv").warnings if "spell" in one)
    assert "'Cat.' and 'cat'" in warning


def test_a_folders_samples_do_not_vanish(images, monkeypatch):
    for name in "ab":
        Path("set", name).mkdir(parents=True)
        os.rename(f"{name}.png", f"set/{name}/1.png")
    Path("set/a/2.heic").write_bytes(b"needs a plug-in")
    with pytest.raises(InputError, match=r"2\.heic"):
        values(opened("set"))
    scandir = os.scandir

    def forbidding(path):  # root could read the folder whatever its mode
        if Path(path).name == "b":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", forbidding)
    with pytest.raises(InputError, match=r"set/b.*denied"):
        opened("set")


@pytest.mark.parametrize(
    "top",
    [
        "a,b,c\nn/a,0,1\n",
        "a,b,c\n?,?,?\n",
        "a,b,c\nx,1,2\n",
        "NA,0,1\n",
        "x,1,1\n",
        "a,b,c\n#DIV/0!,1,2\n",
        "#N/A,1,2\n",
    ],
)
def test_a_gap_does_not_make_a_row_the_header(top):
    with pytest.raises(InputError, match=f"Line {top.count(chr(10))} .*not a number"):
        opened("table.csv", top + "1,2,3\n4,5,6\n")


@pytest.mark.parametrize("header", ["Na,Mg,Al", "nm,400,410", "0,1,2"])
def test_headers_that_look_like_numbers_or_gaps(header):
    assert values(opened("table.csv", f"{header}\n1,2,3\n4,5,6\n")) == [[1, 2, 3], [4, 5, 6]]


def test_a_comma_is_decimal_only_where_the_file_shows_it():
    assert values(opened("table.csv", "a;b\n1,250;0,5\n")) == [[1.25, 0.5]]
    for text in ('a,b\n"1,234",0.5\n', "a;b\n1.234;0,5\n", 'a,b,y\n1,2,"1,234"\n'):
        with pytest.raises(InputError, match=r"Line 2 .*1.234"):
            opened("table.csv", text)


def test_columns_keep_the_order_of_calibration():
    rows = np.random.default_rng(0).normal(size=(40, 3))
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Tanh(), nn.Linear(3, 3))
    labels = model(torch.tensor(rows).float()).argmax(1).numpy()
    for name, order in (("abc", [0, 1, 2]), ("cab", [2, 0, 1]), ("cax", [2, 0, 1])):
        header = ",".join([*name, "label"])
        np.savetxt(f"{name}.csv", np.c_[rows[:, order], labels], delimiter=",", header=header, comments="")
    made = modeltool.quantize(plain_export(model, torch.zeros(1, 3)), "abc.csv").output
    assert modeltool.evaluate(made, "cab.csv").metrics == modeltool.evaluate(made, "abc.csv").metrics
    with pytest.raises(InputError, match="calibrated with a, b, c"):
        modeltool.evaluate(made, "cax.csv")


@pytest.mark.parametrize("text", ["", "\n \n", "[]", "{}"])
def test_an_empty_class_list_is_refused(text):
    Path("classes.txt").write_text(text)
    with pytest.raises(InputError, match="no classes"):
        modeltool.data_stats(np.zeros((2, 3)), classes="classes.txt")


TEXTS = ['"so" it goes', 'he said "no"', '"half', 'a 5"', "plain"]


def test_quotes_in_a_tsv_are_read_as_they_were_written():
    with open("quoted.tsv", "w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([["text", "n"], *([text, 0] for text in [*TEXTS, "two\nlines"])])
    assert [cells[0] for _, cells in verbatim_rows(Path("quoted.tsv"), ["text"])[0][1:]] == [*TEXTS, "two\nlines"]
    for texts in (TEXTS, TEXTS[2:]):
        Path("raw.tsv").write_text("text\tn\n" + "".join(f"{text}\t0\n" for text in texts))
        assert [cells[0] for _, cells in verbatim_rows(Path("raw.tsv"), ["text"])[0][1:]] == texts
    Path("stray.csv").write_text('text,n\nfine,0\n"half,0\nlost,1\n')
    with pytest.raises(InputError, match="line 3"):
        verbatim_rows(Path("stray.csv"), ["text"])


@pytest.fixture
def takes_tokens():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "yes", "no"]
    tokenizer = pytest.importorskip("transformers").BertTokenizer({word: at for at, word in enumerate(words)})
    tokenizer.save_pretrained("words")
    return InputSpec((TensorSpec("input_ids", (1, FREE), "int64"),), tokenizer_folder="words")


@pytest.mark.parametrize("second", ['{"text": null}', '{"text": ["no"]}', "{}", '{"text": "no", "label": 1}'])
def test_a_missing_text_or_label_is_refused(takes_tokens, second):
    with pytest.raises(InputError, match=r"Line 2 .*no text|Line 1 .*no label"):
        opened("texts.jsonl", f'{{"text": "yes"}}\n{second}\n', takes_tokens)


@pytest.mark.parametrize(
    ("name", "text", "keys"),
    [
        ("pairs.tsv", "question\tsentence\nyes\tno no\n", ()),
        ("pairs.jsonl", '{"hypothesis": "no no", "premise": "yes"}', ()),
        ("pairs.csv", "b;a\nno no;yes\n", ("a", "b")),
    ],
)
def test_pairs_of_texts_are_marked_as_two(takes_tokens, name, text, keys):
    inputs = opened(name, text, takes_tokens, input_key=keys).first().inputs
    assert inputs["input_ids"].tolist() == [[2, 5, 3, 6, 6, 3]]
    assert inputs["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1]]


def coco(image=7, category=1, note=None, **replaced):
    notes = [{"image_id": image, "category_id": category, "bbox": [0, 0, 2, 2]} | (note or {})]
    images = [{"id": image, "file_name": "a.png"}]
    return json.dumps({"images": images, "annotations": notes, "categories": [{"id": category}]} | replaced)


@pytest.mark.parametrize("text", [coco("7", "1"), coco(note={"image_id": "007"}), coco("frame a", "cat")])
def test_coco_ids_may_be_text(images, text):
    source = opened("coco.json", text).source
    (note,), (category,) = source.coco["annotations"], source.coco["categories"]
    assert [note["image_id"], note["category_id"]] == [source.labels[0], category["id"]] and category["name"]
    assert isinstance(note["image_id"], int) and isinstance(note["category_id"], int)


def test_coco_finds_a_file_whose_accent_is_spelled_otherwise():
    Image.new("L", (4, 4)).save("\u00e9.png")
    assert opened("coco.json", coco(images=[{"id": 7, "file_name": ".\\e\u0301.png"}])).name(0) == "\u00e9.png"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (coco(annotations=[]), "no annotations"),
        (coco(note={"image_id": 8}), "image_id 8"),
        (coco(note={"bbox": [0, 0, None, 2]}), "bbox"),
        (coco(categories=[{"id": 1}, {"id": "1"}]), "share an id"),
        (coco(categories=None), "not COCO"),
    ],
)
def test_faulty_coco_is_refused(images, text, cause):
    with pytest.raises(InputError, match=cause):
        opened("coco.json", text)


@pytest.mark.parametrize("layout", ["the model's", "samples first"])
@pytest.mark.parametrize("rate", [np.array(16), np.array([16]), np.array([16, 16, 8, 8, 8])])
def test_states_and_scalars(layout, rate):
    tensors = (
        TensorSpec("x", (FREE, 3)),
        TensorSpec("state", (2, FREE, 4), batch_axis=1),
        TensorSpec("rate", (), "int64", batch_axis=None),
    )
    state = np.arange(40, dtype="f").reshape(5, 2, 4)
    np.savez(
        "feeds.npz", rate=rate, x=np.ones((5, 3)), state=state.swapaxes(0, 1) if layout == "the model's" else state
    )
    batches = [batch.inputs for batch in opened("feeds.npz", spec=InputSpec(tensors)).batches()]
    np.testing.assert_array_equal(np.concatenate([one["state"] for one in batches]), state)
    assert [one["rate"].tolist() for one in batches] == ([[16] * 5] if rate.size == 1 else [[16] * 2, [8] * 3])
