import gc
import os
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from exports import exported_once, untraced
from nets import Net
from pretend_gpu import pretend_gpu
from support import ROOT, randomised
from windows_rules import refusals

from modeltool.exporter import export
from modeltool.stages import verify_quantized
from modeltool.verify.timing import interleaved

gc.set_threshold(100_000)  # tracing makes many objects, and collecting them so often takes a fifth of the time
torch.onnx.export = untraced(torch.onnx.export)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # or else ONNX Runtime's threads spin on the other worker's core
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw")) % len(cores)]])


@pytest.fixture(autouse=True)
def _gpu(request):
    """A test marked `cuda` gets a pretended GPU where there is no real one."""
    is_missing = request.node.get_closest_marker("cuda") and not torch.cuda.is_available()
    with pretend_gpu() if is_missing else nullcontext():
        yield


@pytest.fixture(autouse=True)
def _as_on_windows():
    """No test may see modeltool remove or replace a file that is open or mapped."""
    with refusals() as found:
        yield
    assert not found, "\n".join(found)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MODELTOOL_DEBUG", raising=False)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    """No test judges a speed, so the fewest rounds will do."""
    monkeypatch.setattr(verify_quantized, "interleaved", lambda calls, _: interleaved(calls, 0, 2))


@pytest.fixture
def shared_exports(monkeypatch):
    """Run the default exporter only once for each distinct module. The product checks the graph every time."""
    monkeypatch.setitem(export._EXPORTERS, "torch.export", exported_once)


@pytest.fixture
def net():
    """A small model, also saved as net.pth."""
    model = randomised(Net())
    torch.save(model.state_dict(), "net.pth")
    return model


@pytest.fixture
def arrays(net):
    """data.npz, labelled by the model itself, and a disjoint calib.npy."""
    random = np.random.default_rng(0)
    x, calib = (random.normal(random.normal(0, 2, (n, 3, 1, 1)), 1, (n, 3, 8, 8)).astype("float32") for n in (101, 64))
    net.head.bias.data -= net(torch.tensor(x)).mean(0)  # so that every class occurs
    torch.save(net.state_dict(), "net.pth")
    y = net(torch.tensor(x)).argmax(1).numpy()
    np.savez("data.npz", x=x, y=y)
    np.save("calib.npy", calib)
    return x, y


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("MODELTOOL_DATA", ROOT.parent / "shared/data"))
    if not folder.is_dir():
        pytest.skip("set MODELTOOL_DATA to the folder that docs/benchmarks.md describes")
    return folder
