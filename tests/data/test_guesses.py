"""What had to be assumed about the data is right, or the command stops and names the flag."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from support import cli_json, plain_export, randomised, refused
from torch import nn

import modeltool
from modeltool import InputError
from modeltool.core.spec import FREE, InputSpec, TensorSpec
from modeltool.load.data.open import open_data, without_overlap
from modeltool.options.groups import DataOptions

RANDOM = np.random.default_rng(0)
Y = np.arange(120) % 3
PIXELS = (RANDOM.integers(0, 170, (120, 8, 8, 3)) + 80 * np.eye(3)[Y][:, None, None]).astype(np.uint8)
UNIT = torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255
UNKNOWN = InputSpec()


def opened(given, spec=UNKNOWN, **options):
    return open_data(given, spec, DataOptions(**options))


def rows(data):
    return [row.tolist() for batch in data.batches() for row in next(iter(batch.inputs.values()))]


def with_statistics_of(inputs):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    torch.optim.swa_utils.update_bn([inputs], model)
    return model.eval()


def brightest_channel(threshold=0.0):
    """Picks the brightest channel, or the last class if none is above the threshold."""
    head = nn.Linear(3, 3).requires_grad_(False)
    head.weight.copy_(torch.diag(torch.tensor([1.0, 1, 0]) if threshold else torch.ones(3)))
    head.bias.copy_(torch.tensor([0, 0, threshold]))
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


@pytest.mark.parametrize(("mean", "std"), [(0.5, 0.5), (0, 1 / 255), (float(UNIT.mean()), float(UNIT.std()))])
def test_bn_statistics_refuse_a_guessed_normalisation(mean, std):
    model = with_statistics_of((UNIT - mean) / std)
    for options in ({}, {"resize": 8}):
        with pytest.raises(InputError, match=r"BN statistics.*--mean"):
            modeltool.evaluate(model, (PIXELS, Y), **options)
    for stated in ({"mean": mean, "std": std}, {"mean": 0, "std": 1}, {"pixel_max": 1}):
        assert modeltool.evaluate(model, (PIXELS, Y), **stated).samples == 120


def test_another_domain_and_random_weights_contradict_no_guess():
    model = with_statistics_of(UNIT)
    assert any("another domain" in text for text in modeltool.evaluate(model, (PIXELS // 4, Y)).warnings)
    assert modeltool.recalibrate_bn(model, PIXELS // 4, mean=0, std=1).samples
    assert modeltool.evaluate(randomised(model), (PIXELS, Y)).samples == 120


def test_labels_refuse_a_guessed_normalisation():
    path = plain_export(brightest_channel(threshold=125), UNIT[:1])  # it takes 0..255
    with pytest.raises(InputError, match=r"labels.*--std 0.003922"):
        modeltool.evaluate(path, (PIXELS, Y))
    assert modeltool.evaluate(path, (PIXELS, Y), pixel_max=255).top1 == 100


def test_labels_refuse_rgb_for_a_model_that_takes_bgr():
    path = plain_export(brightest_channel(), UNIT[:1])
    with pytest.raises(InputError, match=r"labels.*--color bgr"):
        modeltool.evaluate(path, (PIXELS[..., ::-1], Y), mean=0, std=1)
    assert modeltool.evaluate(path, (PIXELS[..., ::-1], Y), mean=0, std=1, color="bgr").top1 == 100
    assert modeltool.evaluate(path, (PIXELS[..., ::-1], Y), mean=0, std=1, color="rgb").top1 < 50


@pytest.mark.parametrize("command", [("compare", "m.pth", "m.onnx"), ("eval", "m.pth", "--baseline", "m.onnx")])
def test_a_checkpoint_borrows_the_preprocessing_that_its_result_records(command, shared_exports):
    torch.save(with_statistics_of(UNIT * 2 - 1), "m.pth")
    np.savez("d.npz", x=PIXELS, y=Y)
    cli_json("export", "m.pth", "--trust-pickle", "--data", "d.npz", "--mean", 0.5, "--std", 0.5)
    report = cli_json(*command, "--trust-pickle", "--data", "d.npz")
    assert report["passed"] and not any("normalisation" in text for text in report["warnings"])


@pytest.mark.parametrize("names", [("red", "green", "blue"), ("a", "c", "b")])
def test_class_folders_in_another_order_are_refused(names):
    for at in range(12):
        Path("set", names[Y[at]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[at]).save(f"set/{names[Y[at]]}/{at}.png")
    with pytest.raises(InputError, match=r"not in the model's order.*--classes"):
        modeltool.evaluate(brightest_channel(), "set")
    Path("classes.txt").write_text("\n".join(names))
    assert modeltool.evaluate(brightest_channel(), "set", classes="classes.txt").top1 == 100


@pytest.mark.parametrize(
    ("calib", "scored", "sizes"),
    [((0, 50), (45, 100), (45, 55)), ((0, 10), (0, 100), (10, 90)), ((0, 100), (0, 100), (50, 50))],
)
def test_no_sample_both_calibrates_and_is_scored(calib, scored, sizes):
    kept = without_overlap(*(opened(np.arange(*span, 1.0)[:, None]) for span in (calib, scored)))
    assert tuple(data.size for data in kept) == sizes
    assert sorted(rows(kept[0]) + rows(kept[1])) == [[number] for number in range(100)]


def test_nothing_left_to_score_is_refused():
    with pytest.raises(InputError, match="--calib"):
        without_overlap(opened(np.ones((9, 2))), opened(np.ones((5, 2))))


def test_renamed_columns_need_their_order_stated():
    Path("t.csv").write_text("y1,x1\n1,2\n3,4\n")
    spec = InputSpec(columns=("x", "y"))
    with pytest.raises(InputError, match="--input-key"):
        opened("t.csv", spec)
    assert rows(opened("t.csv", spec, input_key=("x1", "y1"))) == [[2, 1], [4, 3]]


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1251", "кот"), ("gbk", "小狗"), ("shift_jis", "ねこ"), ("cp1252", "é")]
)
def test_an_encoding_is_never_guessed(encoding, name):
    text = f"a,label\n1,{name}\n2,z\n"
    Path("t.csv").write_bytes(text.encode(encoding))
    assert "--encoding" in refused("data-stats", "t.csv")
    assert name in cli_json("data-stats", "t.csv", "--encoding", encoding)["class_counts"]
    for marked in ("utf-8-sig", "utf-16", "utf-32"):
        Path("t.csv").write_bytes(text.encode(marked))
        assert name in cli_json("data-stats", "t.csv", "--encoding", encoding)["class_counts"]


@pytest.mark.parametrize(
    "text",
    ["id,a,b\n#1,1,2\n# a remark\n#2,3,4\n", "#,a,b\n7,1,2\n8,3,4\n", "# id,a,b\n7,1,2\n8,3,4\n", "#note\n1,2\n3,4\n"],
)
def test_a_row_may_start_with_a_hash(text):
    Path("t.csv").write_text(text)
    assert rows(opened("t.csv")) == [[1, 2], [3, 4]]


def test_sixteen_bits_are_kept():
    levels = np.arange(16, dtype=np.uint16).reshape(4, 4) * 7
    Image.fromarray(levels).save("deep.png")
    np.testing.assert_allclose(rows(opened("deep.png"))[0], np.stack([levels / 65535] * 3), rtol=1e-6)


def test_a_long_aiff_is_read_whole():
    Path("clips").mkdir()
    soundfile.write("clips/a.aiff", np.zeros(45_000), 1000)
    assert len(rows(opened("clips", InputSpec((TensorSpec("x", (1, FREE)),), sample_rate=1000)))[0]) == 45_000


@pytest.mark.parametrize(("kind", "longest"), [("Bert", 700), ("Roberta", 698)])
def test_text_is_cut_only_where_the_model_ends(kind, longest):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    config = getattr(transformers, f"{kind}Config")(vocab_size=6, max_position_embeddings=700, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained("m")
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "a"]
    transformers.BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained("m")
    Path("t.txt").write_text("a " * 900)
    assert len(rows(opened("t.txt", modeltool.inspect("m").manifest.inputs))[0]) == longest
