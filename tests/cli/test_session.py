"""Whatever goes wrong around a command, the user gets one true message."""

import errno
import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Wired, refused

import modeltool
from modeltool.core import cpu

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")


@pytest.fixture(autouse=True)
def data():
    np.save("x.npy", np.ones((4, 3)))


@linux
@pytest.mark.parametrize("ending", ["data-stats x.npy >/dev/full", "data-stats x.npy --json >&-", "--help >/dev/full"])
def test_stdout_that_takes_nothing(ending):
    done = subprocess.run(f"'{sys.executable}' -m modeltool {ending}", shell=True, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "stdout" in done.stderr


def test_a_full_log_disk(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("run.log").touch()
    monkeypatch.setattr(logging.FileHandler, "flush", full)
    assert "run.log': No space" in refused("data-stats", "x.npy", "--log-file", "run.log")


def test_an_unreadable_config(monkeypatch):
    def forbidden(path, *_, **__):
        raise PermissionError(errno.EACCES, "Permission denied", path)

    Path("modeltool.toml").touch()
    monkeypatch.setattr("pathlib.Path.read_text", forbidden)  # root could read it whatever its mode
    assert "modeltool.toml': Permission denied" in refused("run")


@pytest.mark.parametrize("arguments", [("inspect", "a\n::error::b"), ("inspect", "a", "b\n::error::c")])
def test_a_name_cannot_start_a_line(arguments):
    assert "\n::" not in refused(*arguments)


def too_much(*_):
    return torch.empty(2**60, dtype=torch.uint8)


def too_much_on_a_gpu(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(("forward", "place"), [(too_much, "^Out of memory"), (too_much_on_a_gpu, "GPU")])
def test_running_out_of_memory_is_not_blamed_on_the_input(forward, place):
    with pytest.raises(modeltool.ModeltoolError, match=place) as caught:
        modeltool.evaluate(Wired(forward), (np.ones((4, 3)), np.zeros(4)), input_shape="1x3")
    assert "shape" not in str(caught.value) and "--batch-size" in str(caught.value)


def test_running_out_of_memory_in_a_factory():
    Path("sets.py").write_text("import numpy\ndef make():\n    return numpy.empty(2**60, 'uint8')")
    assert "Error: Out of memory" in refused("data-stats", "sets.py:make")


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_unless_the_user_chose(given, expected):
    others = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    code = "import modeltool, os; print(os.environ['ORT_DISABLE_TELEMETRY'], end='')"
    assert subprocess.check_output([sys.executable, "-c", code], env=others | given, text=True) == expected


@linux
def test_the_cpus_features_are_known_without_proc(monkeypatch):
    expected = cpu.this_cpu().features
    monkeypatch.setattr(cpu, "Path", lambda _: Path("missing"))
    assert cpu.this_cpu.__wrapped__().features == expected
