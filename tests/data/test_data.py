"""Every source gives the samples and labels that its author meant."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import NET, Wired, cli_json, refused
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchvision.transforms import v2

import modeltool

COLOURS = {"a red": (200, 10, 10), "b green": (10, 200, 10), "c blue": (10, 10, 200)}
LABELS = [0, 0, 1, 2, 2, 2]


def brightest(outputs=3, places=(0, 1, 2)):
    """Says which channel is brightest, at the given output positions."""
    head = nn.Linear(3, outputs, bias=False).requires_grad_(False)
    head.weight.zero_()[list(places), [0, 1, 2]] = 1
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def score(data, model=None, **options):
    return modeltool.evaluate(model or brightest(), data, input_shape="1x3x4x4", **options)


def assert_clean(report):
    assert (report.samples, report.top1) == (6, 100)


def pixels():
    return np.array([np.full((4, 4, 3), list(COLOURS.values())[label], np.uint8) for label in LABELS])


def png(array):
    file = io.BytesIO()
    Image.fromarray(array).save(file, "PNG")
    return file.getvalue()


def write_folders(root="images", names=tuple(COLOURS)):
    paths = [Path(root, names[label], f"é {at}.PNG") for at, label in enumerate(LABELS)]
    for path, array in zip(paths, pixels(), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png(array))
    return paths


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def model_inputs(data, shape, **options):
    """What the model is really given."""
    seen = []
    modeltool.evaluate(nn.Identity(), data, input_shape=shape, metric=lambda x, _: seen.append(x) or 0, **options)
    return seen[0]


def test_class_folders_ignore_stray_files():
    write_folders()
    for stray in (".DS_Store", "a red/Thumbs.db", "a red/._é 0.PNG", "b green/notes.txt"):
        Path("images", stray).write_bytes(b"\0junk")
    Path("images/.ipynb_checkpoints").mkdir()
    assert_clean(score("images"))


def test_fewer_folders_than_outputs_are_never_shifted():
    write_folders()
    model = brightest(5, (4, 0, 2))
    with pytest.raises(modeltool.InputError, match="--classes"):
        score("images", model)
    Path("classes.txt").write_text("b_green\nother\nC Blue\nmore\na red\n")
    assert_clean(score("images", model, classes="classes.txt"))


def test_numbered_and_wordnet_folders():
    write_folders("numbers", ("2", "10", "0"))
    assert_clean(score("numbers", brightest(11, (2, 10, 0))))
    write_folders("wordnet", ("n01443537", "n15075141", "n02123045"))
    assert_clean(score("wordnet", brightest(1000, (1, 999, 281))))


@pytest.mark.parametrize("delimiter", [",", ", ", ";", "\t", " "])
@pytest.mark.parametrize(
    ("top", "newline", "encoding", "slash"),
    [
        ([], "\n", "utf-8", "/"),
        ([("path", "label")], "\r\n", "utf-8-sig", "\\"),
        ([("My validation set", ""), ("", ""), ("File", "Class")], "\r\n", "cp1252", "/"),
        ([("path", "label")], "\r", "utf-16", "/"),
    ],
)
def test_lists_as_people_save_them(delimiter, top, newline, encoding, slash):
    rows = [(str(path).replace("/", slash), str(label)) for path, label in zip(write_folders(), LABELS, strict=True)]
    lines = [delimiter.join(row) for row in [*top, *rows[:2], ("", ""), *rows[2:], ("",)]]
    Path("list.csv").write_bytes(newline.join(lines).encode(encoding))
    assert_clean(score("list.csv", encoding="cp1252" if encoding == "cp1252" else None))


@pytest.mark.parametrize(
    ("line", "cause"), [("gone.png,1", "gone.png"), ("{0},", "Line 2"), ("{0},x", "Line 2"), ("{0},3", "0 to 2")]
)
def test_a_faulty_line_is_named(line, cause):
    path = write_folders()[0]
    Path("list.txt").write_text("\n".join(["{0},0", line, "{0},0"]).format(path))
    with pytest.raises(modeltool.InputError, match=cause):
        score("list.txt")


def test_an_undecodable_image_is_named_or_counted():
    write_folders()
    Path("images/a red/broken.jpg").write_bytes(b"not an image")
    with pytest.raises(modeltool.InputError, match=r"broken\.jpg.*--skip-unreadable"):
        score("images")
    report = score("images", skip_unreadable=True)
    assert_clean(report)
    assert len(report.skipped) == 1


def test_image_modes_and_orientation():
    grey = np.arange(0, 240, 15, dtype=np.uint8).reshape(4, 4)
    image, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    Path("flat").mkdir()
    for mode in ("L", "P", "RGBA", "LA", "CMYK"):
        image.convert(mode).save(f"flat/{mode}.tif")
    Image.fromarray(grey.astype(np.uint16) * 257).save("flat/deep.png")
    image.rotate(90).save("flat/turned.png", exif=turned)
    found = model_inputs("flat", "1x3x4x4", pixel_max=255)
    np.testing.assert_array_equal(found, np.broadcast_to(grey, (7, 3, 4, 4)))


@pytest.mark.parametrize("size", [(37, 50), (51, 33)])
def test_preprocessing_matches_torchvision(size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    image.save("one.png")
    statistics = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    steps = [v2.Resize(25, Image.Resampling.BICUBIC), v2.CenterCrop((20, 24)), v2.ToImage()]
    expected = v2.Compose([*steps, v2.ToDtype(torch.float32, True), v2.Normalize(**statistics)])(image)
    found = model_inputs("one.png", "1x3x20x24", resize=25, crop="20x24", interpolation="bicubic", **statistics)
    np.testing.assert_allclose(found[0], expected, atol=1e-6)


def test_bgr_letterbox_grey_and_a_function():
    Image.new("RGB", (8, 4), (255, 100, 0)).save("one.png")
    boxed = model_inputs("one.png", "1x3x4x4", letterbox=True, color="bgr", pixel_max=255)[0]
    assert boxed[:, :, 0].T.tolist() == [[114] * 3, [0, 100, 255], [0, 100, 255], [114] * 3]
    assert model_inputs("one.png", "1x1x4x8", pixel_max=255).max() == round(0.299 * 255 + 0.587 * 100)
    assert model_inputs("one.png", "1x2", preprocess=lambda image: np.float32(image.size)).tolist() == [[8, 4]]


X, Y = pixels(), np.array(LABELS)
PLANES = X.transpose(0, 3, 1, 2).astype(np.float32)
ARCHIVES = {
    "NHWC bytes": ((), {"x": X, "y": Y}, {}),
    "NCHW bytes": ((), {"images": X.transpose(0, 3, 1, 2), "labels": Y[:, None]}, {}),
    "NHWC floats": ((), {"data": X / 255, "target": np.eye(3)[Y]}, {}),
    "flat rows": ((), {"x": PLANES.reshape(6, -1), "y": Y}, {}),
    "column order": ((), {"x": np.asfortranarray(PLANES), "y": Y}, {}),
    "names": ((), {"x": X, "y": np.array(list(COLOURS))[Y]}, {}),
    "unnamed": ((X, Y), {}, {}),
    "keras": ((X[:2], Y[:2], X, Y), {}, {}),
    "scikit-learn": ((X[:2], X, Y[:2], Y), {}, {}),
    "splits": ((), {"x_train": X, "y_train": Y, "x_test": X[:2], "y_test": Y[:2]}, {"split": "train"}),
    "own names": ((), {"p": X, "q": Y, "r": Y * 0}, {"input_key": "p", "label_key": "q"}),
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("case", ARCHIVES)
def test_array_archives(case, save):
    positional, named, options = ARCHIVES[case]
    save("data.npz", *positional, **named)
    assert_clean(score("data.npz", **options))


def test_npy_and_saved_tensors():
    np.save("x.npy", X), np.save("y.npy", Y)
    torch.save((torch.tensor(PLANES), torch.tensor(Y)), "data.pt")
    assert_clean(score("x.npy", labels="y.npy"))
    assert_clean(score("data.pt"))
    np.testing.assert_array_equal(model_inputs((PLANES - 20, Y), "1x3x4x4", mean=20, pixel_max=255), PLANES - 20)
    with pytest.raises(modeltool.InputError, match="not normalised"):
        score("data.pt", mean=5)


def test_tar_archives_and_shards():
    write_tar("folders.tar", {f"./val/{list(COLOURS)[y]}/{at}.png": png(X[at]) for at, y in enumerate(Y)})
    assert_clean(score("folders.tar"))
    for shard in (0, 1):
        parts = [{f"{at}.png": png(X[at]), f"{at}.cls": b"%d" % Y[at]} for at in range(shard, 6, 2)]
        write_tar(f"shard-0{shard}.tar", parts[0] | parts[1] | parts[2])
    assert_clean(score("shard-{00..01}.tar"))
    Path("cut.tar").write_bytes(Path("folders.tar").read_bytes()[:3072])
    with pytest.raises(modeltool.InputError, match="cut off"):
        score("cut.tar")


def test_parquet_as_hugging_face_writes_it():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    features = {"info": {"features": {"label": {"names": list(COLOURS)[::-1], "_type": "ClassLabel"}}}}
    columns = {"image": [{"bytes": png(x), "path": None} for x in X], "label": 2 - Y}
    table = pyarrow.table(columns, metadata={"huggingface": json.dumps(features)})
    Path("set/data").mkdir(parents=True)
    parquet.write_table(table, "set/data/test-00000-of-00001.parquet", row_group_size=4)
    parquet.write_table(table[:2], "set/data/train-00000-of-00001.parquet")
    Path("classes.txt").write_text("\n".join(COLOURS))
    assert_clean(score("set", classes="classes.txt"))


@pytest.mark.parametrize(("delimiter", "point"), [(",", "."), (";", ",")])
def test_csv_features(delimiter, point):
    rows = [["id", "r", "g", "b", "label"]]
    rows += [[str(at), *(f"{v / 7:.2f}".replace(".", point) for v in X[at, 0, 0]), str(y)] for at, y in enumerate(Y)]
    Path("table.csv").write_text("\n".join(map(delimiter.join, rows)))
    assert_clean(modeltool.evaluate(brightest()[2], "table.csv"))


class Stream(IterableDataset):
    def __iter__(self):
        return zip(PLANES, Y, strict=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: TensorDataset(torch.tensor(PLANES), torch.tensor(Y)),
        lambda: DataLoader(list(zip(PLANES, Y, strict=True)), 4, shuffle=True, drop_last=True),
        lambda: DataLoader([{"pixel_values": x, "labels": y} for x, y in zip(PLANES, Y, strict=True)], 4),
        lambda: iter([(PLANES[:4], Y[:4]), (PLANES[4:], Y[4:])]),
        Stream,
    ],
)
def test_datasets_and_loaders(make):
    assert_clean(score(make()))


def test_a_factory_with_several_inputs():
    Path("sets.py").write_text(
        "import torch\nfrom torch.utils.data import TensorDataset\n"
        "def make():\n    y = torch.arange(6) % 3\n    return TensorDataset(torch.ones(6, 3), -torch.eye(3)[y], y)\n"
    )
    assert_clean(modeltool.evaluate(Wired(lambda m, a, b: a - b), "sets.py:make"))


def test_limit_is_seeded_and_in_proportion():
    np.savez("data.npz", x=np.arange(100.0)[:, None], y=np.repeat([0, 1, 2], [80, 10, 10]))
    assert modeltool.data_stats("data.npz", limit=20).class_counts == {"0": 16, "1": 2, "2": 2}
    means = [modeltool.data_stats("data.npz", limit=12, seed=seed).mean for seed in (1, 1, 2)]
    assert means[0] == means[1] != means[2]


def test_data_stats():
    write_folders()
    report = cli_json("data-stats", "images")
    assert report["mean"] == pytest.approx((X / 255).mean((0, 1, 2)))
    assert report["std"] == pytest.approx((X / 255).std((0, 1, 2)))
    assert report["class_counts"] == dict(zip(COLOURS, (2, 1, 3), strict=True))


def test_holdout_is_disjoint(net, arrays):
    held = modeltool.recalibrate_bn(net, data="data.npz", holdout=30)
    assert (held.samples, held.after.samples) == (30, 71)


def test_a_wrong_normalisation_shows_in_the_first_bn(net, arrays):
    x, y = arrays
    net = modeltool.recalibrate_bn(net, "calib.npy").model
    warned = [any("first BN" in w for w in modeltool.evaluate(net, (x * k, y)).warnings) for k in (1, 0.22, 255)]
    assert warned == [False, True, True]


@pytest.mark.parametrize("name", ["empty", "empty.npz", "missing", "blank.txt"])
def test_empty_data_is_refused(net, name):
    Path("empty").mkdir(), Path("blank.txt").touch()
    np.savez("empty.npz", x=np.zeros((0, 3, 8, 8)), y=np.zeros(0))
    assert name in refused("quantize", "net.pth", "--arch", NET, "--calib", name)
