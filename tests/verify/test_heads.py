"""Models with several outputs that have labels: each is scored on its own column, or the command refuses."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader

import modeltool
from modeltool import InputError

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((120, 4)).astype("f")
# A fifth of the classes and all the widths are off, so that a figure from another column cannot match by chance.
SHAPE = np.where(np.arange(120) % 5, X[:, :2].argmax(1), X[:, :2].argmin(1))
WIDTH = (10 * X[:, 3] + RANDOM.uniform(-2, 2, 120)).astype("f")
EXPECTED = {
    "top1": 100 * metrics.accuracy_score(SHAPE, X[:, :2].argmax(1)),
    "mae": metrics.mean_absolute_error(WIDTH, 10 * X[:, 3]),
}


class TwoHeads(nn.Module):
    def __init__(self, names=("shape", "width"), gain=10.0):
        super().__init__()
        self.names, self.shape, self.width = names, nn.Linear(4, 2, bias=False), nn.Linear(4, 1, bias=False)
        self.shape.weight.data, self.width.weight.data = torch.eye(2, 4), torch.tensor([[0.0, 0, 0, gain]])

    def forward(self, x):
        outputs = self.shape(x), self.width(x)
        return dict(zip(self.names, outputs, strict=True)) if self.names else outputs


def table(name, **columns):
    rows = zip(*columns.values(), strict=True)
    Path(name).write_text("\n".join([",".join(columns), *(",".join(map(str, row)) for row in rows)]))
    return name


def features(**labels):
    return table("t.csv", **dict(zip("abcd", X.T, strict=True)), **labels)


def arrays(**labels):
    np.savez("t.npz", x=X, **labels)
    return "t.npz"


def parquet(**labels):
    pyarrow = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table({"x": X.tolist(), **labels}), "t.parquet")
    return "t.parquet"


def dicts(**labels):
    return DataLoader([{"x": X[at], **{key: labels[key][at] for key in labels}} for at in range(len(X))], 16)


def pairs_with_a_dict(**labels):
    return DataLoader([(X[at], {key: labels[key][at] for key in labels}) for at in range(len(X))], 16)


def stream(**labels):
    return iter(dicts(**labels))


FORMS = [features, arrays, parquet, dicts, pairs_with_a_dict, stream]


def assert_each_head(report, shape="shape", width="width"):
    assert report.metrics[f"{shape}.top1"] == pytest.approx(EXPECTED["top1"])
    assert report.metrics[f"{width}.mae"] == pytest.approx(EXPECTED["mae"], rel=1e-4)
    assert {name: head.task for name, head in report.heads.items()} == {shape: "classification", width: "regression"}


@pytest.mark.parametrize("form", FORMS)
def test_columns_pair_with_outputs_by_name_in_any_order(form):
    assert_each_head(modeltool.evaluate(TwoHeads(), form(width=WIDTH, shape=SHAPE), input_shape="1x4"))


@pytest.mark.parametrize("form", FORMS)
def test_other_names_are_refused_until_the_keys_pair_them(form):
    with pytest.raises(InputError, match="--label-key"):
        modeltool.evaluate(TwoHeads(None), form(size=WIDTH, kind=SHAPE), input_shape="1x4")
    keys = {"label_key": ["size", "kind"], "output_key": ["output_1", "output_0"]}
    report = modeltool.evaluate(TwoHeads(None), form(size=WIDTH, kind=SHAPE), input_shape="1x4", **keys)
    assert_each_head(report, "output_0", "output_1")


def test_words_such_as_label_and_logits_do_not_keep_a_pair_apart():
    report = modeltool.evaluate(TwoHeads(("shape_logits", "pred_width")), arrays(Shape_Label=SHAPE, y_width=WIDTH))
    assert_each_head(report, "shape_logits", "pred_width")
    assert_each_head(modeltool.evaluate(TwoHeads(("logits", "width")), arrays(label=SHAPE, width=WIDTH)), "logits")


def test_the_labels_of_a_tuple_go_by_their_number():
    loader = DataLoader(list(zip(X, SHAPE, WIDTH, strict=True)), 16)
    with pytest.raises(InputError, match="--output-key"):
        modeltool.evaluate(TwoHeads(), loader, input_shape="1x4")
    keys = {"label_key": ["2", "3"], "output_key": ["shape", "width"]}
    assert_each_head(modeltool.evaluate(TwoHeads(), loader, input_shape="1x4", **keys))


def test_one_column_is_scored_on_the_output_of_its_name_under_plain_keys():
    report = modeltool.evaluate(TwoHeads(), arrays(width=WIDTH))
    assert report.metrics["mae"] == pytest.approx(EXPECTED["mae"], rel=1e-4) and not report.heads


def test_one_array_with_the_labels_of_both_heads_is_not_scored_on_the_first():
    data = arrays(y=np.c_[SHAPE, WIDTH])
    with pytest.raises(InputError, match="--output-key"):
        modeltool.evaluate(TwoHeads(), data)
    assert_each_head(modeltool.evaluate(TwoHeads(), data, output_key=["shape", "width"]))


def test_labels_that_another_output_predicts_are_not_scored_on_the_first():
    class Pair(nn.Module):
        def forward(self, x):
            return x[:, :2], x[:, 2:]

    data = arrays(y=X[:, 2:].argmax(1))
    with pytest.raises(InputError, match="--output-key output_1"):
        modeltool.evaluate(Pair(), data)
    assert modeltool.evaluate(Pair(), data, output_key="output_1").top1 == 100


def test_ids_names_and_an_embedding_beside_the_labels_need_no_flag():
    class WithFeatures(nn.Module):
        def forward(self, x):
            return x[:, :2], x.repeat(1, 16)

    data = arrays(y=SHAPE, row=np.arange(120), names=[f"{at}.png" for at in range(120)], camera=np.arange(120) % 3)
    assert modeltool.evaluate(WithFeatures(), data).top1 == pytest.approx(EXPECTED["top1"])


def test_a_column_that_may_hold_labels_is_named_and_not_passed_over():
    model, data = TwoHeads().shape, arrays(verdict=SHAPE)
    with pytest.raises(InputError, match="--label-key verdict"):
        modeltool.quantize(model, X[:40] + 1, data=data, output="q.onnx")
    assert modeltool.evaluate(model, data, label_key="verdict").top1 == pytest.approx(EXPECTED["top1"])
    with pytest.raises(InputError, match="no labels"):
        modeltool.evaluate(model, data, label_key="none")


class Colours(nn.Module):
    def forward(self, x):
        means = x.mean((2, 3))
        return {"colour": means[:, :2], "blue": 255 * means[:, 2:]}


@pytest.mark.parametrize("header", ["path,colour,blue", "path,blue,colour"])
def test_a_label_list_gives_names_to_one_head_and_numbers_to_another(header):
    pixels = RANDOM.integers(0, 256, (12, 3), "uint8")
    for at, pixel in enumerate(pixels):
        Image.new("RGB", (4, 4), tuple(pixel)).save(f"{at}.png")
    columns = {
        "path": [f"{at}.png" for at in range(12)],
        "colour": np.array(["a red", "green"])[pixels[:, :2].argmax(1)],
        "blue": pixels[:, 2] + 3.0,
    }
    data = table("list.csv", **{name: columns[name] for name in header.split(",")})
    report = modeltool.evaluate(Colours(), data, mean=0, std=1, predictions="p.csv")
    assert report.metrics["colour.top1"] == 100 and report.metrics["blue.mae"] == pytest.approx(3, abs=1e-3)
    assert Path("p.csv").read_text().startswith("sample,colour.label,colour.prediction,colour.correct,blue.label")


def test_a_loss_in_the_second_head_alone_fails_the_limit():
    data = arrays(shape=SHAPE, width=WIDTH)
    report = modeltool.evaluate(TwoHeads(gain=5), data, baseline=TwoHeads(None), max_drop=1)
    assert not report.passed and [limit.passed for limit in report.verdicts] == [True, False]
    assert report.baseline.metric == "width.mae"
    worse = metrics.mean_absolute_error(WIDTH, 5 * X[:, 3]) - EXPECTED["mae"]
    assert report.heads["width"].baseline.difference == pytest.approx(worse, rel=1e-4)


def test_a_metric_of_the_users_gets_every_output_and_every_column():
    def error(outputs, targets):
        return np.abs(outputs["width"][:, 0] - targets["width"]).mean() + (targets["shape"] != SHAPE).sum()

    report = modeltool.evaluate(TwoHeads(), arrays(shape=SHAPE, width=WIDTH), metric=error)
    assert report.metrics["error"] == pytest.approx(EXPECTED["mae"], rel=1e-4)


def test_training_teaches_each_head_its_own_column():
    model, truth = TwoHeads(gain=8), X[:, 1:3].argmax(1)
    data, options = arrays(width=10 * X[:, 3], shape=truth), {"output": "f.pth", "steps": 60, "lr": 0.1}
    report = modeltool.finetune(model, data, **options)
    model.load_state_dict(torch.load(report.output))
    found = {name: values.detach().numpy() for name, values in model(torch.tensor(X)).items()}
    assert (found["shape"].argmax(1) == truth).mean() > 0.9 and np.abs(found["width"][:, 0] - 10 * X[:, 3]).mean() < 0.4
    with pytest.raises(InputError, match="mse for 'width'"):
        modeltool.finetune(model, data, losses={"cross_entropy": 1}, **options)


def test_training_on_one_named_column_leaves_the_other_head_alone():
    report = modeltool.finetune(TwoHeads(gain=8), arrays(width=WIDTH), output="f.pth", steps=20, lr=0.05, floors=False)
    trained = torch.load(report.output)
    assert trained["width.weight"][0, 3] > 8.2 and torch.allclose(trained["shape.weight"], torch.eye(2, 4), atol=0.05)


def test_a_run_gates_each_head_and_its_cache_keeps_them():
    graph = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[N,4] x) => (float[N,2] shape, float[N,1] width)
        <float[4,2] a = {1,0,0,1,0,0,0,0}, float[4,1] b = {0,0,0,10}> { shape = MatMul(x, a) width = MatMul(x, b) }""")
    onnx.save(graph, "m.onnx")
    config = 'version = 1\n[model]\npath = "m.onnx"\n[quantize]\nenabled = false\n'
    config += f'[data]\ndata = "{arrays(shape=SHAPE, width=WIDTH)}"\n'
    gates = '[gates]\nmin_metrics = { "shape.top1" = 70 }\nmax_metrics = { width.mae = 0.5 }\n'
    Path("modeltool.toml").write_text(config + gates)
    for _ in range(2):
        report = modeltool.run()
        assert_each_head(report.eval)
        assert [gate.name for gate in report.gates if not gate.passed] == ["max width.mae"]
    assert "score-result" in report.reused and json.dumps(report.to_dict())

    earlier = report.to_dict() | {"passed": True}
    earlier["eval"]["metrics"]["width.mae"] -= 0.75
    Path("earlier.json").write_text(json.dumps(earlier))
    Path("modeltool.toml").write_text(config + '[gates]\nbaseline = "earlier.json"\n')
    assert [gate.name for gate in modeltool.run().gates if not gate.passed] == ["regression in width.mae"]
