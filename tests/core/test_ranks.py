"""Two gloo ranks give what one process gives, on a sample count that does not divide evenly."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import NET, cli_json


def on_two_ranks(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    done = subprocess.run([*launcher, "-m", "modeltool", *arguments, "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_eval(arrays):
    x, y = arrays
    np.savez("data.npz", x=x, y=np.where(np.arange(101) % 7, y, (y + 1) % 4))
    command = ("eval", "net.pth", "--arch", NET, "--data", "data.npz", "--batch-size", "8")
    shared, alone = on_two_ranks(*command), cli_json(*command)
    assert (shared["samples"], shared["top1"]) == (101, alone["top1"])
    assert shared["loss"] == pytest.approx(alone["loss"])


def test_exact_recalibration(arrays):
    command = ("recalibrate-bn", "net.pth", "--arch", NET, "--calib", "data.npz", "--exact", "--no-floors")
    assert on_two_ranks(*command, "--batch-size", "8", "-o", "shared.pth")["samples"] == 101
    cli_json(*command, "-o", "alone.pth")
    torch.testing.assert_close(torch.load("shared.pth"), torch.load("alone.pth"))
