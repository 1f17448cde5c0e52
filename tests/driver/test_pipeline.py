"""init, the config, the gates and the cache."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import ROOT, cli, cli_json, refused

import modeltool
from modeltool.core.files import sha256

BASE = """[model]
path = "net.pth"
arch = "mine.py:Net"
[data]
data = "data.npz"
calib = "calib.npy"
"""
OUT = Path("modeltool-out")
EVERY_STAGE = {"score-original", "export", "score-float", "quantize", "score-result", "drift"}


@pytest.fixture(autouse=True)
def project(net, arrays, shared_exports):
    # The labels are the model's own, so each tie that rounding turns would cost a point. Clear samples replace those.
    x, y = arrays
    best = net(torch.tensor(x)).detach().topk(2).values
    clear = np.resize(np.argsort((best[:, 1] - best[:, 0]).numpy())[:85], len(x))
    np.savez("data.npz", x=x[clear], y=y[clear])
    shutil.copy(ROOT / "tests/nets.py", "mine.py")
    configure()


def configure(more=""):
    Path("modeltool.toml").write_text(BASE + more)


def gates(status=0):
    return {gate["name"]: gate for gate in cli_json("run", status=status)["gates"]}


def assert_whole():
    manifest = json.loads((OUT / "manifest.json").read_text())
    assert {"report.json", "report.html", "report.md", "junit.xml", manifest["model"]} <= manifest["outputs"].keys()
    assert all(sha256(OUT / name) == digest for name, digest in manifest["outputs"].items())
    return manifest


def test_every_gate_passes_and_fails_at_its_limit():
    limits = {
        "min_top1": (80, 100),
        "max_drop": (20, -1),
        "min_fidelity": (20, 90),
        "max_size_mb": (1, 1e-3),
        "min_speedup": (1e-3, 1e3),
        "min_integer_share": (90, 100),
        "max_parity_error": (1e-4, 1e-12),
        "min_part_fidelity": (15, 90),
    }
    data = dict(np.load("data.npz"))
    data["y"][0] ^= 1
    np.savez("data.npz", **data)
    configure(
        "[gates]\nmax_metrics = { loss = 9 }\n" + "".join(f"{name} = {loose}\n" for name, (loose, _) in limits.items())
    )
    assert limits.keys() - gates().keys() == {"max_parity_error"}
    assert assert_whole()["inputs"]["model"]["sha256"] == sha256(Path("net.pth"))
    shipped = (OUT / "net.int8.onnx").read_bytes()
    configure(
        "[gates]\nmin_metrics = { miou = 1 }\n" + "".join(f"{name} = {tight}\n" for name, (_, tight) in limits.items())
    )
    found = gates(status=1)
    failed = {name: gate["advice"] for name, gate in found.items() if not gate["passed"]}
    assert failed.keys() == {*limits, "min miou", "parity onnxruntime:cpu"} - {"max_parity_error"}
    assert all(failed.values())
    assert "not measured" in found["min miou"]["note"]
    assert assert_whole()["model"] == "net.int8.rejected.onnx"
    assert not (OUT / "net.int8.onnx").exists() and not (OUT / "net.onnx").exists()
    assert (OUT / "net.int8.previous.onnx").read_bytes() == shipped


def test_a_gate_that_cannot_be_measured_fails():
    Path("modeltool.toml").write_text(
        BASE.replace('data = "data.npz"\n', "") + "[gates]\nmax_drop = 50\nmin_top1 = 1\n"
    )
    found = gates(status=1)
    assert found["min_top1"]["note"].startswith("not measured") and not found["min_top1"]["passed"]
    assert found["max_drop"]["passed"] and "estimated" in found["max_drop"]["note"]  # that one needs no labels
    report = modeltool.run()
    assert report.fidelity_db == pytest.approx(report.quantize.fidelity_db, abs=0.01)  # both on held-back samples


def test_a_missed_budget_fails_the_run():
    configure("[quantize]\nmax_size = 0.0001\n")
    assert not gates(status=1)["max_size"]["passed"] and assert_whole()["model"] == "net.int8.rejected.onnx"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_required_device_is_never_a_pass():
    configure('[gates]\ndevices = ["cuda"]\n')
    assert not gates(status=3)["device torch:cuda"]["passed"] and not (OUT / "net.int8.onnx").exists()


def test_regression_from_an_earlier_report():
    cli("run")
    shutil.copy(OUT / "report.json", "base.json")
    gate = '[gates]\nbaseline = "base.json"\n'
    configure(gate)
    assert [one["value"] for name, one in gates().items() if "regression" in name] == [0, 0, 0, 0]
    configure(gate + '[quantize]\noverride = "*=int2"\n')
    assert gates(status=1)["regression in fidelity"]["value"] > 5
    configure(gate)
    np.savez("data.npz", **{name: array[:50] for name, array in dict(np.load("data.npz")).items()})
    assert "other data" in gates(status=1)["regression in accuracy"]["note"]
    Path("base.json").unlink()
    assert "not the report.json" in gates(status=1)["regression in size"]["note"]


def test_a_rerun_redoes_only_what_changed():
    def redone():
        return EVERY_STAGE - set(modeltool.run().reused)

    first = modeltool.run()
    os.utime("net.pth")
    second = modeltool.run()
    assert not first.reused and set(second.reused) == EVERY_STAGE
    assert (second.eval, second.absorb, second.drift) == (first.eval, first.absorb, first.drift)
    assert second.quantize.speed != first.quantize.speed
    configure('[quantize]\neffort = "fast"\n')
    assert redone() == {"quantize", "score-result"}
    np.save("calib.npy", np.load("calib.npy")[:40])
    assert redone() - {"score-float"} == {"quantize", "score-result", "drift"}  # samples may change its description
    data = dict(np.load("data.npz"))
    np.savez("data.npz", x=data["x"], y=np.roll(data["y"], 1))
    assert redone() == {"score-original", "score-float", "score-result"}
    Path("mine.py").write_text(Path("mine.py").read_text().replace(".relu()", ".abs()"))
    assert redone() == EVERY_STAGE


def test_a_file_that_the_factory_imports_counts_too():
    Path("gain_setting.py").write_text("GAIN = 1\n")
    Path("mine.py").write_text("from gain_setting import GAIN\n" + Path("mine.py").read_text())
    modeltool.run()
    Path("gain_setting.py").write_text("GAIN = 2\n")
    assert "export" not in modeltool.run().reused


def test_recalibration_is_a_stage_of_its_own():
    configure("[recalibrate]\n[quantize]\nenabled = false\n[gates]\nmax_metric_loss = 100\n")
    first, second = modeltool.run(), modeltool.run()
    assert "recalibrate" in second.reused and second.drift == first.drift and second.passed
    expected = modeltool.recalibrate_bn("net.pth", "calib.npy", arch="mine.py:Net").output
    assert modeltool.compare(expected, second.output, arch="mine.py:Net").passed


def test_the_cache_does_not_change_the_bytes():
    assert modeltool.run().output.read_bytes() == modeltool.run(cache=False).output.read_bytes()


def test_a_damaged_cache_is_noticed():
    expected = modeltool.run().output.read_bytes()
    for path in (
        *Path(".modeltool-cache").glob("quantize-*/model"),
        *Path(".modeltool-cache").glob("drift-*/index.json"),
    ):
        path.write_bytes(path.read_bytes()[:-9] + b"x" * 9)
    report = modeltool.run()
    assert EVERY_STAGE - set(report.reused) == {"quantize", "drift"} and report.output.read_bytes() == expected


def test_a_full_disk_at_any_write_keeps_the_last_model_whole(monkeypatch):
    cli("run")
    shipped, real = (OUT / "net.int8.onnx").read_bytes(), Path.write_text
    for name in ("plan.json", "report.html", "manifest.json", "history.csv"):

        def write_text(path, text, *arguments, name=name, **options):
            real(path, text[:20] if path.name == name else text, *arguments, **options)
            if path.name == name:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(Path, "write_text", write_text)
        assert "No space left" in cli("run", status=2).stderr
        assert (OUT / "net.int8.previous.onnx").read_bytes() == shipped and not (OUT / "net.int8.onnx").exists()
        assert not (OUT / "junit.xml").exists() or "<error" in (OUT / "junit.xml").read_text()


def start(prelude=""):
    return subprocess.Popen(
        [sys.executable, "-c", f"{prelude}\nfrom modeltool.cli.main import main; main(['run'])"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_writes_that_the_system_really_cuts_short_poison_nothing():
    process = start("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))")
    assert "File too large" in process.communicate()[1] and process.returncode == 2 and not OUT.exists()
    assert modeltool.run().passed and assert_whole()


def test_a_kill_while_the_cache_is_written_leaves_nothing_that_counts():
    rename = "lambda old, new: os.kill(os.getpid(), 9) if 'quantize' in new.name else os.rename(old, new)"
    process = start(f"import os, pathlib; pathlib.Path.rename = {rename}")
    process.communicate()
    assert process.returncode == -signal.SIGKILL and not OUT.exists()
    left = list(Path().rglob(".modeltool-scratch-*"))
    for folder in left:
        os.utime(folder / "lock", (time.time() - 60,) * 2)
    report = modeltool.run()
    assert "export" in report.reused and "quantize" not in report.reused and assert_whole()
    assert len(left) >= 2 and not any(folder.exists() for folder in left)


def test_two_runs_at_once():
    for process in [start(), start()]:
        assert process.communicate()[1].count("Error") == process.returncode == 0
    assert assert_whole() and len((OUT / "history.csv").read_text().splitlines()) == 3
    assert set(modeltool.run().reused) == EVERY_STAGE


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("[gates]\nmax_dorp = 1", "Did you mean 'max_drop'"),
        ("[gate]", "Did you mean 'gates'"),
        ("[gates]\neffort = 'best'", "belongs under [quantize]"),
        ("[gates]\nmin_top1 = 'high'", "min_top1"),
        ("[gates]\nbackends = 'torch:gpu'", "Unknown backend"),
        ("[quantize]\ndynamic = true\nweights_only = true", "does not go with"),
        ("classes = 'gone.txt'", "does not exist"),
        ("[gates", "not valid TOML"),
    ],
)
def test_a_bad_config_is_refused_before_any_work(more, message):
    configure(more)
    assert message in refused("run", "--dry-run")


def test_a_dry_run_shows_the_plan_and_paths_follow_the_file(monkeypatch):
    configure("[gates]\nmax_drop = 1\n")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    plan = cli_json("run", "..", "--dry-run")
    assert plan["output"] == "../modeltool-out/net.int8.onnx"
    assert plan["gates"] == ["parity", "the floors", "max_drop = 1"]
    assert "would write" in cli("run", "..", "--dry-run").stdout and not Path("..", OUT).exists()


def test_the_config_applies_to_its_model_and_to_what_was_made_from_it():
    assert cli_json("quantize", "--bits", 8)["output"] == "net.int8.onnx"
    assert cli_json("eval", "net.int8.onnx")["samples"] == 101
    assert cli_json("eval", "--limit", 8)["samples"] == 8
    torch.save(torch.nn.Linear(2, 2).state_dict(), "other.pth")
    assert "--data" in refused("eval", "other.pth")


@pytest.mark.parametrize(
    "flags", [["--input-shape", "1x3x8x8"], ["--data", "data.npz"], ["--calib", "calib.npy", "--arch-arg", "width=8"]]
)
def test_init_writes_a_config_that_works(flags):
    assert "--force" in refused("init", "net.pth")
    cli("init", "net.pth", "--arch", "mine.py:Net", *flags, "-o", "ci/modeltool.toml")
    assert len(Path("ci/modeltool.toml").read_text().splitlines()) < 30
    report = modeltool.run("ci")
    assert report.fidelity_db > 25 and report.output.parent == "ci" / OUT
    assert (report.eval is not None) == ("--data" in flags)


@pytest.mark.parametrize(
    ("target", "flags", "name"),
    [("litert", ["--calib", "calib.npy"], "net.int8.tflite"), ("fp16", ["--input-shape", "1x3x8x8"], "net.fp16.onnx")],
)
def test_init_takes_a_target(target, flags, name):
    command = "init", "net.pth", "--arch", "mine.py:Net", "--force"
    assert "--calib" in refused(*command, "--input-shape", "1x3x8x8", "--target", "qnn")
    cli(*command, *flags, "--target", target)
    assert Path(cli_json("run", "--dry-run")["output"]).name == name


@pytest.mark.parametrize("more", ["", "[quantize]\nbits = 4\n"])
@pytest.mark.parametrize("is_integer", [False, True])
def test_run_writes_the_model_that_quantize_writes(more, is_integer):
    if is_integer:
        os.replace(modeltool.quantize("net.pth", arch="mine.py:Net").output, "net.pth")
    configure(more)
    graphs = [onnx.load(cli_json(command)["output"]).graph for command in ("quantize", "run")]
    assert graphs[0].node == graphs[1].node and graphs[0].initializer == graphs[1].initializer


def test_a_float16_model_that_overflows_on_the_data_fails():
    configure('[quantize]\ntarget = "fp16"\n[gates]\nmax_drop = 100\n')
    assert "float16" in cli_json("run")["quantize"]["backend"]
    data = dict(np.load("data.npz"))
    np.savez("data.npz", x=data["x"] * 3e4, y=data["y"])
    cli("run", status=1)
