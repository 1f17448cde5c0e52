"""`prune` from the command line, from Python and in a run."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from couplings import BLOCKS
from graphs import conv, initializers
from support import Wired, cli, cli_json, decibels, plain_export, randomised, refused, run_onnx
from texts import TEXTS, tiny_bert
from torch import nn

import modeltool
from modeltool.pruning import engine
from modeltool.training import loop

SHAPE = (3, 16, 16)


def pictures(count, seed):
    """Smooth ones, whose colours differ."""
    corners = torch.from_numpy(np.random.default_rng(seed).standard_normal((count, 3, 2, 2), np.float32))
    return nn.functional.interpolate(corners, SHAPE[1:], mode="bilinear").numpy()


@pytest.fixture
def redundant():
    """m.onnx has 64 channels a layer, of which 16 would do: the others are multiples of those."""

    def repeated(layer):
        gains = torch.rand(64) + 0.5
        layer.weight.data = 2 * layer.weight.data[:16].repeat(4, 1, 1, 1) * gains.view(-1, 1, 1, 1)
        layer.bias.data = layer.bias.data[:16].repeat(4) * gains
        return nn.Sequential(layer, nn.ReLU())

    body = nn.Sequential(*(repeated(conv(width, 64)) for width in (3, 64, 64)), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model, x = nn.Sequential(body, nn.Linear(64, 4)).eval(), pictures(400, 1)
    model[1].bias.data -= model(torch.from_numpy(x)).mean(0)
    plain_export(model, torch.from_numpy(x[:2]), "m.onnx", output_names=["logits"])
    np.save("calib.npy", pictures(300, 0))
    np.savez("test.npz", x=x, y=run_onnx("m.onnx", x)[0].argmax(1))
    return x


def widths(path):
    graph = onnx.load(path).graph
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    return [shapes[node.input[1]][0] for node in graph.node if node.op_type == "Conv"]


def test_channels_that_others_predict_go_without_a_loss(redundant):
    arguments = ["--calib", "calib.npy", "--data", "test.npz", "--speedup", 2, "--steps", 10]
    text = cli("prune", "m.onnx", *arguments, "--verbose").stdout
    wanted, found = (run_onnx(path, redundant)[0] for path in ("m.onnx", "m.pruned.onnx"))
    assert decibels(wanted, found) > 20 and (wanted.argmax(1) == found.argmax(1)).mean() > 0.97
    assert max(widths("m.pruned.onnx")) <= 64 and sum(widths("m.pruned.onnx")) < 150
    assert all(width % 16 == 0 for width in widths("m.pruned.onnx")) and "outputs of the model" in text
    before, after = (onnx.load(path).graph for path in ("m.onnx", "m.pruned.onnx"))
    assert (before.input, [one.name for one in before.output]) == (after.input, [one.name for one in after.output])
    assert not {node.op_type for node in after.node} & {"QuantizeLinear", "DequantizeLinear"}
    page = Path("m.pruned.report.html").read_text()
    assert page.count('class="whole"') == 4 and 'class="result"' in page and 'class="round"' in page
    # It is judged as a model that comes near, and goes on to int8.
    cli("compare", "m.onnx", "m.pruned.onnx", "--data", "test.npz")
    assert cli_json("quantize", "m.pruned.onnx", "--calib", "calib.npy", "--effort", "fast")["integer_layers"]


def test_the_cost_model_reaches_the_speed_that_was_asked_and_little_more(redundant):
    pruning = modeltool.prune("m.onnx", "calib.npy", speedup=1.5, steps=1).pruning
    assert 1.5 <= pruning.estimated_speedup < 1.9
    assert [layer.after for layer in pruning.layers[:3]] == widths("m.pruned.onnx")


def test_without_a_speed_it_goes_further_the_more_it_may_lose(redundant):
    strict, loose = (modeltool.prune("m.onnx", "calib.npy", max_drop=drop, steps=20) for drop in (1, 15))
    assert strict.passed and 2 < strict.pruning.estimated_speedup < loose.pruning.estimated_speedup


def test_a_model_that_pruning_ruins_is_rejected(redundant):
    report = cli_json(
        "prune", "m.onnx", "--calib", "calib.npy", "--speedup", 5.5, "--steps", 1, "--max-drop", 0.01, status=1
    )
    assert report["output"] == "m.pruned.rejected.onnx" and not Path("m.pruned.onnx").exists()
    assert "FAILED" in Path(report["page"]).read_text()


def test_a_speed_out_of_reach_is_refused_with_the_most_that_can_be_had(redundant, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engine, "Rounds", None)  # before any round
        most = re.search(
            r"at most ([\d.]+) times", refused("prune", "m.onnx", "--calib", "calib.npy", "--speedup", 500)
        )[1]
    assert modeltool.prune("m.onnx", "calib.npy", speedup=float(most), steps=1).pruning.estimated_speedup >= float(most)


def test_the_most_that_can_be_had_counts_the_branches_that_can_go():
    def block():
        return Wired(lambda m, x: x + m.b(m.a(x).relu()), a=conv(32, 32), b=conv(32, 32))

    model = plain_export(nn.Sequential(conv(3, 32), block(), block(), conv(32, 2)).eval(), torch.randn(2, *SHAPE))
    np.save("calib.npy", pictures(64, 0))
    most = float(re.search(r"at most ([\d.]+)", refused("prune", model, "--calib", "calib.npy", "--speedup", 500))[1])
    pruning = modeltool.prune(model, "calib.npy", speedup=most, steps=1, minutes=0.1, floors=False).pruning
    assert pruning.estimated_speedup >= most and [layer.after for layer in pruning.layers[1:5]] == [0] * 4


def test_a_branch_stays_if_the_model_would_be_much_faster_than_asked_without_it():
    deep = nn.Sequential(conv(32, 8), nn.ReLU(), conv(8, 128), nn.ReLU(), conv(128, 128), nn.ReLU(), conv(128, 32))
    deep[-1].weight.data /= 100
    model = nn.Sequential(conv(3, 32), Wired(lambda m, x: x + m.deep(x), deep=deep), conv(32, 2)).eval()
    source = plain_export(model, torch.randn(2, *SHAPE))
    pruning = modeltool.prune(source, pictures(64, 0), speedup=1.3, steps=1, minutes=0.1, floors=False).pruning
    assert 1.3 <= pruning.estimated_speedup < 1.5


def test_a_model_with_nothing_to_remove_is_refused_with_the_reason():
    plain_export(nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 3)), torch.zeros(2, 8), "m.onnx")
    np.save("calib.npy", torch.randn(60, 8))
    assert "a LayerNormalization needs all" in refused("prune", "m.onnx", "--calib", "calib.npy", "--speedup", 2)
    assert "--calib" in refused("prune", "m.onnx", "--speedup", 2)


@pytest.mark.parametrize(
    ("name", "free_batch"), [("split", True), ("depthwise", False), ("transposed", True), ("squeeze and excite", False)]
)
def test_other_graphs_go_through_the_rounds_and_the_training(name, free_batch):
    model, shape = BLOCKS[name][0]()
    path, x = plain_export(model, torch.randn(2, *shape), free_batch=free_batch), torch.randn(48, *shape)
    report = modeltool.prune(path, x, speedup=1.02, steps=4, floors=False)
    assert report.pruning.weights_after < report.pruning.weights_before and report.pruning.training.steps == 4
    assert decibels(model(x[:2]).detach(), run_onnx(report.output, x[:2])[0]) > 10


def test_a_checkpoint_with_two_outputs_keeps_both_and_its_manifest():
    def heads(m, x):
        features = m.body(x).mean((2, 3))
        return {"kind": m.kind(features), "size": m.size(features)}

    body = nn.Sequential(conv(3, 48), nn.BatchNorm2d(48), nn.ReLU(), conv(48, 48), nn.ReLU())
    model = randomised(Wired(heads, body=body, kind=nn.Linear(48, 3), size=nn.Linear(48, 1)))
    photos = (pictures(120, 0) * 50 + 128).clip(0, 255).astype("uint8").transpose(0, 2, 3, 1)
    options = {"input_shape": (1, *SHAPE), "mean": 0.5, "std": 0.25, "floors": False}
    modeltool.prune(model, photos, speedup=1.3, steps=10, output="p.onnx", **options)
    description = json.loads(Path("p.model.json").read_text())
    assert [output["name"] for output in description["outputs"]] == ["kind", "size"]
    assert modeltool.inspect("p.onnx").manifest.inputs.preprocess.std[0] == 0.25


def killed_after(count, monkeypatch, **options):
    step, taken = loop._Run._step, []

    def killed(run, group):
        if len(taken) == count:
            raise KeyboardInterrupt
        taken.append(step(run, group))
        return taken[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(loop._Run, "_step", killed)
        modeltool.prune("m.onnx", "calib.npy", **options)


def test_training_that_was_killed_resumes(redundant, monkeypatch):
    options = {"speedup": 5.5, "steps": 40, "floors": False}
    killed_after(25, monkeypatch, **options)
    assert modeltool.prune("m.onnx", "calib.npy", **options).pruning.training.resumed_at > 20
    assert not list(Path().glob("*.state"))


def test_a_search_for_the_fastest_model_resumes_in_the_round_where_it_was_killed(redundant, monkeypatch):
    options = {"max_drop": 0.05, "steps": 40, "floors": True}
    whole = modeltool.prune("m.onnx", "calib.npy", output="whole.onnx", **options)
    killed_after(25, monkeypatch, **options)  # in the first long training
    narrower, starts = engine.Rounds.narrower, []
    monkeypatch.setattr(engine.Rounds, "narrower", lambda *given: starts.append(given[1].speedup) or narrower(*given))
    resumed = modeltool.prune("m.onnx", "calib.npy", **options)
    assert resumed.passed and all(speedup > 1.5 for speedup in starts) and not list(Path().glob("*.state"))
    assert resumed.pruning.points[:3] == whole.pruning.points[:3] and len(resumed.pruning.points) > 3
    assert decibels(run_onnx("m.onnx", redundant)[0], run_onnx(resumed.output, redundant)[0]) > 20


@pytest.mark.cuda
def test_on_a_gpu(redundant):
    report = modeltool.prune("m.onnx", "calib.npy", speedup=2, steps=10, device="cuda")
    assert decibels(*(run_onnx(path, redundant)[0] for path in ("m.onnx", report.output))) > 20


@pytest.mark.parametrize("quantizes", [True, False])
def test_a_run_prunes_before_it_quantizes_and_is_judged_against_the_original(redundant, quantizes):
    config = (
        '[model]\npath = "m.onnx"\n[data]\ncalib = "calib.npy"\ndata = "test.npz"\n[prune]\nspeedup = 2\nsteps = 10\n'
    )
    config += f'[quantize]\neffort = "fast"\nenabled = {str(quantizes).lower()}\n'
    # The labels are the model's own answers, so every near tie that rounding turns counts as a loss.
    Path("modeltool.toml").write_text(f"{config}[gates]\nmax_drop = 3\n")
    report = cli_json("run")
    assert report["output"] == f"modeltool-out/m.{'int8' if quantizes else 'pruned'}.onnx"
    assert [stage["name"] for stage in report["stages"]][1:3] == ["float ONNX", "pruned"]
    assert report["eval"]["baseline"]["baseline"] == 100 and widths("modeltool-out/m.onnx") == [64] * 3
    assert 'id="widths"' in Path("modeltool-out/report.html").read_text()
    assert "prune" in cli_json("run")["reused"]


def test_a_grouped_convolution_goes_on_shrinking_after_its_last_group():
    layers = [conv(3, 64), nn.ReLU(), conv(64, 64, groups=2), nn.ReLU(), conv(64, 4, 1)]
    layers[-1].weight.data[:, 16:] = 0  # so the second group is free to go, and then half of the first
    plain_export(nn.Sequential(*layers).eval(), torch.randn(2, *SHAPE), "m.onnx")
    np.save("calib.npy", pictures(64, 0))
    modeltool.prune("m.onnx", "calib.npy", steps=1)
    assert widths("m.pruned.onnx")[1] == 16


def test_a_text_classifier_computes_one_token_in_its_last_block_and_trains_on_whole_batches(monkeypatch):
    sizes = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 2048, "initializer_range": 0.08}
    model, tokenizer = tiny_bert("BertForSequenceClassification", "model", **sizes)
    Path("texts.txt").write_text("\n".join(TEXTS))
    step, counts = loop._Run._step, []
    monkeypatch.setattr(loop._Run, "_step", lambda run, group: counts.append(len(group[0])) or step(run, group))
    report = modeltool.prune("model", "texts.txt", speedup=1.3, steps=6, floors=False)
    assert np.mean(counts) > 3 and report.pruning.training.augmentation == ("cutmix", "mixup")
    assert any(node.op_type == "Slice" and "_row" in node.output[0] for node in onnx.load(report.output).graph.node)
    given = tokenizer(TEXTS, padding=True, return_tensors="pt")
    found = run_onnx(report.output, *(given[name] for name in ("input_ids", "attention_mask", "token_type_ids")))[0]
    assert decibels(model(**given).logits.detach(), found) > 6


def with_an_expectation():
    """It gives the mean of a distribution at each position, as the head of a YOLO does."""
    mean = nn.Conv2d(16, 1, 1, bias=False)
    mean.weight.data = torch.arange(16.0).view(1, 16, 1, 1)
    layers = conv(3, 64), nn.ReLU(), conv(64, 64), nn.ReLU(), conv(64, 16), nn.Softmax(1), mean
    return plain_export(nn.Sequential(*layers).eval(), torch.randn(2, *SHAPE))


def test_the_weights_of_a_formula_stay_as_they_are():
    report = modeltool.prune(with_an_expectation(), pictures(200, 0), speedup=1.5, steps=30, floors=False)
    assert report.pruning.training.best_step > 0
    (ramp,) = (array for array in initializers(report.output).values() if array.shape == (1, 16, 1, 1))
    assert ramp.ravel().tolist() == list(range(16))


def test_only_a_model_with_one_answer_for_each_picture_gets_the_strongest_augmentation(redundant):
    def used(model, speedup=5.5, **options):
        pruning = modeltool.prune(model, "calib.npy", speedup=speedup, steps=1, floors=False, **options).pruning
        return set(pruning.training.augmentation)

    assert used(with_an_expectation(), 1.5) == {"zoom", "crop", "flip"}
    assert used("m.onnx") == {"rotate", "zoom", "crop", "flip", "jitter", "mixup", "cutmix"}
    assert used("m.onnx", augmentation="flip") == {"flip"}
