"""What differs on Windows and macOS: a file in use cannot be removed, and processes are spawned."""

import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import NET, cli, cli_json, plain_export
from windows_rules import refusals

from modeltool.core.files import scratch_folder
from modeltool.load.onnxfile import write

ARCH = ["--arch", NET]
COMMANDS = {
    "export": ["export", "net.pth", *ARCH, "--data", "data.npz"],
    "quantize": ["quantize", "plain.onnx", "--calib", "calib.npy", "--no-floors"],
    "for OpenVINO": ["quantize", "plain.onnx", "--calib", "calib.npy", "--no-floors", "--target", "openvino"],
    "run": ["run", "job.toml"],
}
JOB = f"""[model]
path = "net.pth"
arch = "{Path(NET).as_posix()}"
[data]
calib = "calib.npy"
data = "data.npz"
[quantize]
effort = "fast"
[gates]
floors = false
"""


@pytest.fixture(autouse=True)
def project(net, arrays):
    plain_export(net, torch.tensor(arrays[0][:2]))
    Path("job.toml").write_text(JOB)


@pytest.mark.skipif(sys.platform != "linux", reason="the watch reads /proc")
def test_the_watch_sees_a_mapped_file_go():
    with refusals() as found, scratch_folder(Path()) as scratch:
        np.save(scratch / "a.npy", np.zeros(9))
        mapped = np.load(scratch / "a.npy", mmap_mode="r")
    assert len(mapped) and len(found) == 1 and "a.npy" in found[0]


def test_an_error_lets_go_of_the_files_that_its_frames_have_mapped():
    def failing(scratch):
        np.save(scratch / "a.npy", np.zeros(9))
        mapped = np.load(scratch / "a.npy", mmap_mode="r")
        raise ValueError(len(mapped))

    with refusals() as found, pytest.raises(ValueError, match="9"), scratch_folder(Path()) as scratch:
        failing(scratch)
    assert not found


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_model_with_its_weights_beside_it_is_written_and_replaced(command, monkeypatch, shared_exports):
    """As a model over 2 GB has them. The runtimes map such a file."""
    monkeypatch.setattr(write, "SINGLE_FILE_BYTES", 0)
    with refusals() as found:
        for _ in range(2):
            cli(*command)
    assert list(Path().rglob("*.onnx.data"))
    assert not found, "\n".join(found)


@pytest.mark.skipif(sys.platform != "linux", reason="the watch reads /proc")
def test_the_folder_of_a_killed_run_goes_after_its_lock_is_closed():
    Path(".modeltool-scratch-old").mkdir()
    Path(".modeltool-scratch-old/lock").touch()
    os.utime(".modeltool-scratch-old/lock", (0, 0))
    with refusals() as found, scratch_folder(Path()):
        assert not Path(".modeltool-scratch-old").exists()
    assert not found


DATASET = """
import numpy as np, torch
{imports}
class Samples(torch.utils.data.Dataset):
    def __init__(self, prepare=None):
        self.x, self.y = np.load("data.npz").values()
        self.prepare = prepare
    def __len__(self): return len(self.x)
    def __getitem__(self, at):
        assert self.prepare or torch.utils.data.get_worker_info()
        return self.x[at], self.y[at]
def loader(): return torch.utils.data.DataLoader(Samples({prepare}), batch_size=32, num_workers=1)
"""
FORMS = {
    "a file": {"imports": "", "prepare": ""},
    "with a relative import": {"imports": "from ..settings import SIZE", "prepare": ""},
    "with a lambda, which no worker can be sent": {"imports": "", "prepare": "lambda x: x"},
}


@pytest.fixture
def spawning():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_users_loader_is_read_by_spawned_workers(form, spawning):
    Path("code/my data").mkdir(parents=True)
    Path("code/settings.py").write_text("SIZE = 8")
    Path("code/my data/read-it.py").write_text(DATASET.format(**form))
    report = cli_json("eval", "plain.onnx", "--data", "code/my data/read-it.py:loader")
    assert report["samples"] == 101 and report["metrics"]["top1"] == 100
