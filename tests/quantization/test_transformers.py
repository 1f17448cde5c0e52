"""Linear layers with outliers, dynamic scaling, attention, embeddings, and text as data."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import between, conv, initializers, kernels, quantized
from support import Wired, cli, cli_json, decibels, plain_export, refused, run_onnx
from torch import nn

import modeltool
from modeltool.quantization import calibrated


def block():
    def wiring(m, x):
        h = m.norm(x)
        x = x + m.out(((m.q(h) @ m.k(h).transpose(1, 2)) / 8).softmax(-1) @ m.v(h))
        return m.down(nn.functional.gelu(m.up(x)))

    return Wired(wiring, norm=nn.LayerNorm(32), **{n: nn.Linear(32, 32) for n in ("q", "k", "v", "out", "up", "down")})


def fidelity(model, draw=torch.randn, **options):
    x = draw(8, 10, 32)
    report = modeltool.quantize(plain_export(model, x), draw(64, 10, 32), **options)
    return report, decibels(model(x).detach(), run_onnx(report.output, x)[0])


def test_smoothing_takes_outlier_channels_out():
    model = block()
    model.norm.weight.data[:2], model.norm.bias.data[2] = 60, 200
    for layer in (model.q, model.k, model.v):
        layer.weight.data[:, :3] /= 60
    model.out.weight.data *= 10
    report, found = fidelity(model, dynamic=False)
    assert report.smoothed_tensors >= 1 and found > 30  # one step of the plain grid would be about 1.5 σ
    floats = modeltool.dequantize(report.output).output
    x = torch.randn(4, 10, 32)
    assert decibels(model(x).detach(), run_onnx(floats, x)[0]) > 35


def test_tokens_of_very_different_size_get_dynamic_scaling():
    def draw(*shape):
        return torch.randn(shape) * torch.tensor([200.0] + [1] * 9)[:, None]

    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32))
    (report, chosen), (_, static) = fidelity(model, draw), fidelity(model, draw, dynamic=False, floors=False)
    assert "int8-dynamic" in report.precisions and chosen > static + 15


@pytest.mark.parametrize("shape", [(10, 32), (32,)])
def test_dynamic_needs_no_data_and_no_sample_depends_on_its_batch(shape):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)), torch.randn(6, *shape)
    x[0], x[1] = 1000 * x[0], 0
    output = modeltool.quantize(plain_export(model, x), dynamic=True).output
    found = run_onnx(output, x)[0]
    assert all(decibels(model(row).detach(), result) > 30 for row, result in zip(x, found, strict=True))
    np.testing.assert_allclose(run_onnx(output, x[2:3])[0], found[2:3], atol=1e-6)
    assert not {"Gemm", "MatMul", "FusedGemm"} & set(kernels(output))


@pytest.mark.parametrize(
    ("activation", "minima"),
    [
        (nn.functional.relu, 1),
        (nn.functional.gelu, 1),
        (lambda x: 0.5 * x * (1 + torch.erf(x / 2**0.5)), 1),
        (lambda x: 0.5 * x * (1 + torch.erf(x / 9)), 2),  # no GELU: it goes below −1
    ],
)
def test_a_row_after_a_bounded_activation_needs_no_minimum(activation, minima):
    model = Wired(lambda m, x: m.b(activation(m.a(x))), a=nn.Linear(32, 64), b=nn.Linear(64, 8))
    x = 8 * torch.randn(6, 10, 32)
    output = modeltool.quantize(plain_export(model, x), dynamic=True).output
    assert kernels(output)["ReduceMin"] == minima
    assert decibels(model(x).detach(), run_onnx(output, x)[0]) > 30


def test_attention_runs_on_integers_when_asked():
    counts = []
    for attention in (False, True):
        report, found = fidelity(block(), attention=attention)
        counts.append(sum(count for name, count in kernels(report.output).items() if name in ("MatMul", "FusedMatMul")))
        assert found > 28
    assert counts == [2, 0] and report.integer_share == 100


def with_heads():
    def wiring(m, x):
        q, k, v = (layer(x).view(*x.shape[:2], 4, 8).transpose(1, 2) for layer in (m.q, m.k, m.v))
        return m.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    return Wired(wiring, **{name: nn.Linear(32, 32) for name in ("q", "k", "v", "out")}).eval()


def test_attention_reads_its_heads_where_they_lie():
    model, x = with_heads(), torch.randn(10, 10, 32)  # as many samples as tokens, so that no shape tells the order
    output = modeltool.quantize(model, torch.randn(64, 10, 32), output="heads.onnx").output
    assert kernels(output)["Transpose"] == 2  # of the input and of the result
    floats = modeltool.dequantize(output).output
    for path, inputs in ((output, x), (output, x[:1]), (output, x[:3]), (floats, x)):
        assert decibels(model(inputs).detach(), run_onnx(path, inputs)[0]) > 30
    for path in (output, floats):
        layers = {
            row.name: row.fidelity_db
            for row in modeltool.compare(model, path, data=x, layers=True).comparisons[0].layers
        }
        assert min(layers[name] for name in "qv") > 30


def test_a_large_embedding_table_becomes_int8():
    model, ids = nn.Sequential(nn.Embedding(2**15, 32), nn.Linear(32, 8)), torch.randint(2**15, (60, 5))
    report = modeltool.quantize(plain_export(model, ids[:2]), ids[:50])
    assert report.size_bytes < 0.3 * report.source_bytes
    for path in (report.output, floats := modeltool.dequantize(report.output).output):
        assert decibels(model(ids[50:]).detach(), run_onnx(path, ids[50:])[0]) > 33
    assert all(one.dtype != np.int8 for one in initializers(floats).values())


WORDS = ["good", "bad", "film", "very", "not", "plot", ",", '"']


@pytest.fixture
def bert():
    """A small transformers folder, and texts with the labels that the model itself gives them."""
    transformers = pytest.importorskip("transformers")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.DistilBertTokenizer(vocab={word: at for at, word in enumerate(vocabulary)})
    config = transformers.DistilBertConfig(
        vocab_size=len(vocabulary), dim=32, hidden_dim=64, n_layers=1, n_heads=2, initializer_range=0.3
    )
    model, random = transformers.DistilBertForSequenceClassification(config).eval(), np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS, random.integers(2, 9))) for _ in range(80)]
    logits = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts]).detach()
    model.classifier.bias.data -= logits.mean(0)
    for part in (model, tokenizer):
        part.save_pretrained("bert")
    return texts, (logits - logits.mean(0)).argmax(1).tolist()


def test_text_files_are_data(bert):
    rows = list(zip(*bert, strict=True))
    quoted = [text.replace('"', '""') for text, _ in rows]
    Path("a.tsv").write_text("sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows))
    Path("a.csv").write_text(
        "\ufefflabel,Text\r\n" + "".join(f'{row[1]},"{text}"\r\n' for text, row in zip(quoted, rows, strict=True))
    )
    Path("a.jsonl").write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows))
    for name in ("a.tsv", "a.csv", "a.jsonl"):
        report = cli_json("eval", "bert", "--data", name)
        assert (report["top1"], report["samples"]) == (100, 80)
    Path("tab.csv").write_text("A title\ntext;label\ngood\tfilm, very;0\n;1\n")
    assert "Line 4" in refused("eval", "bert", "--data", "tab.csv")
    Path("odd.csv").write_text("a,b\n1,2\n")
    assert "text column" in refused("eval", "bert", "--data", "odd.csv")


def test_a_text_model_quantizes_for_any_length(bert):
    Path("calib.txt").write_text("\n".join(bert[0][:60]))
    Path("other.txt").write_text("\n".join(bert[0][60:]))
    cli("quantize", "bert", "--calib", "calib.txt")
    report = cli_json("compare", "bert", "bert.int8.onnx", "--data", "other.txt", "--min-fidelity", 20)
    assert report["passed"]
    assert str(Path.cwd()).encode() not in Path("bert.int8.onnx").read_bytes()
    assert "--tokenizer" in refused("compare", "bert.int8.onnx", "--data", "other.txt")


def test_a_text_classifier_runs_in_few_passes_and_can_be_undone(bert):
    Path("calib.txt").write_text("\n".join(bert[0][:60]))
    Path("other.txt").write_text("\n".join([*bert[0][60:], "good " * 30]))
    report = modeltool.quantize("bert", "calib.txt")
    assert "one token" in {record.name for record in report.rewrites}
    assert report.kernels["Transpose"] <= 4
    assert not {"Erf", "SkipLayerNormalization", "MatMulInteger", "Reciprocal"} & set(report.kernels)
    floats = modeltool.dequantize(report.output).output
    assert modeltool.compare("bert", floats, data="other.txt", min_fidelity=25).passed


@pytest.mark.parametrize("dynamic", [None, True])
def test_the_forms_for_speed_compute_what_plain_qdq_does(dynamic, monkeypatch):
    x = torch.randn(40, 10, 32)
    source = plain_export(block(), x[:2])
    fast = modeltool.quantize(source, x[8:], dynamic=dynamic, output="fast.onnx")
    monkeypatch.setattr(calibrated, "takes_transformer_forms", lambda *_: False)
    plain = modeltool.quantize(source, x[8:], dynamic=dynamic, output="rounded.onnx")
    assert fast.kernels != plain.kernels
    for undo in (lambda path: path, lambda path: modeltool.dequantize(path).output):
        with np.errstate(divide="ignore"):
            assert decibels(*(run_onnx(undo(report.output), x[:8])[0] for report in (plain, fast))) > 55


def test_a_spelled_out_layer_norm_keeps_its_tiny_epsilon_and_its_fusion():
    model = block()
    model.norm.eps, model.norm.weight.data[:2], model.norm.bias.data[2] = 1e-12, 9, 1
    source, x = plain_export(model, torch.randn(2, 10, 32), opset_version=13), torch.zeros(1, 10, 32)
    output = modeltool.quantize(source, torch.randn(32, 10, 32)).output
    assert np.isfinite(run_onnx(output, x)[0]).all()
    for fused in ("LayerNormalization", "Gelu"):
        assert sum(count for name, count in kernels(output).items() if name.endswith(fused)) == 1


def test_a_gelu_between_integer_convolutions_stays_one_operator():
    report, _ = quantized(between(lambda m, x: m.b(nn.functional.gelu(x)), b=conv()))
    assert report.kernels["Gelu"] == 1 and "Erf" not in report.kernels


@pytest.mark.parametrize("attention", [False, True])
def test_a_mask_may_hold_minus_infinity(attention):
    def wiring(m, x, mask):
        return m.out((m.q(x) @ x.transpose(1, 2) / 8 + mask).softmax(-1) @ x)

    model, x = Wired(wiring, q=nn.Linear(16, 16), out=nn.Linear(16, 16)), torch.randn(40, 6, 16)
    mask = torch.full((40, 6, 6), -torch.inf).triu(1)
    source = plain_export(model, (x[:2], mask[:2]))
    output = modeltool.quantize(source, {"in0": x[8:], "in1": mask[8:]}, attention=attention).output
    assert decibels(model(x[:8], mask[:8]).detach(), run_onnx(output, x[:8], mask[:8])[0]) > 30
    x[20, 0, 0] = -torch.inf
    with pytest.raises(modeltool.InputError, match="infinity"):
        modeltool.quantize(source, {"in0": x, "in1": mask})


def test_linear_layers_keep_their_integer_kernels_where_every_size_is_fixed():
    model, x = block(), torch.randn(40, 10, 32)
    report = modeltool.quantize(plain_export(model, x[:1], free_batch=False), x[1:], dynamic=False)
    assert len(report.integer_layers) == 6 and "Gemm" not in report.kernels
    for path in (report.output, modeltool.dequantize(report.output).output):
        assert decibels(model(x[:1]).detach(), run_onnx(path, x[:1])[0]) > 30
