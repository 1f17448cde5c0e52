"""Fit the rates by which pruning prices a float graph, to the times of networks that are cut to random widths.

    python benchmarks/float_rates.py [--only-build]

None of these networks is among those on which pruning is scored.
"""

import dataclasses
import functools
import pickle
from pathlib import Path

import numpy as np
import subjects
import timm
import torch
from common import parser, print_machine, print_table
from scipy.optimize import least_squares

from modeltool.backends.costs import FloatRates
from modeltool.load.onnxfile.read import read_onnx
from modeltool.pruning.graphs import plain_graph
from modeltool.pruning.prices import Prices
from modeltool.pruning.widths import levels_of
from modeltool.verify.timing import interleaved

NETWORKS = {
    "resnet34": 96,
    "resnet26": 160,
    "darknet17": 64,
    "mobilenetv2_100": 160,
    "efficientnet_b1": 128,
    "regnety_004": 128,
    "cspdarknet53": 96,
    "tf_mobilenetv3_small_075": 224,
    "deit_tiny_patch16_224": 224,
    "vit_small_patch32_224": 192,
    "convnext_atto": 128,
    "cs3darknet_s": 96,
    "lcnet_100": 128,
    "resnet10t": 128,
    "mobilenetv4_conv_small": 128,
    "efficientnet_b0": 96,
    "deit3_small_patch16_224": 96,
}
SHARES = (1.0, 0.7, 0.5, 0.3)


def built(name: str, folder: Path) -> list[np.ndarray]:
    """Write the network at each share of its width. Gives the work of each file."""
    side, whole = NETWORKS[name], folder / f"{name}.onnx"
    size = {"img_size": side} if "patch" in name else {}
    x, random = torch.randn(1, 3, side, side), np.random.default_rng(0)
    model = timm.create_model(name, num_classes=10, **size).eval()
    torch.onnx.export(model, x, whole, dynamo=False, input_names=["x"], opset_version=18)
    graph, work = plain_graph(read_onnx(whole), {"x": x.numpy()}, torch.device("cpu")), []
    for share in SHARES:
        gone = [np.zeros(0, int)]
        for group in graph.coupling.groups if share < 1 else ():
            levels = np.array(levels_of(group, 16))
            wanted = share * random.uniform(0.6, 1.4) * levels[-1]
            gone.append(group.units[levels[np.abs(levels - wanted).argmin()] :])
        cut = graph.changed({}, np.concatenate(gone))
        cut.model.save(folder / f"{name}-{share}.onnx")
        prices = Prices(cut, FloatRates())
        work.append(prices.work(prices.whole))
    return work


def timed(name: str, folder: Path) -> np.ndarray:
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 3, NETWORKS[name], NETWORKS[name]), np.float32)}
    sessions = [subjects.session(folder / f"{name}-{share}.onnx") for share in SHARES]
    return np.quantile(
        interleaved([functools.partial(session.run, None, feeds) for session in sessions], 1.0), 0.25, axis=0
    )


def fitted_rates(work: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Pruning needs the ratios within a network, so those count most. A rate that the times leave open stays."""
    today = np.log(dataclasses.astuple(FloatRates()))

    def errors(logs: np.ndarray) -> np.ndarray:
        each = np.log(work @ np.exp(logs) / times)
        of_networks = each.mean(1, keepdims=True)
        return np.concatenate([each - of_networks, 0.3 * (of_networks - each.mean()), 0.2 * (logs - today)], None)

    return np.exp(least_squares(errors, today).x)


def main() -> None:
    arguments = parser(__doc__, needs_data=False)
    arguments.add_argument("--only-build", action="store_true", help="write the files, and time nothing")
    options = arguments.parse_args()
    (folder := options.work / "float-rates").mkdir(parents=True, exist_ok=True)
    for name in (name for name in NETWORKS if not (folder / f"{name}.pickle").exists()):
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(built(name, folder)))
    if options.only_build:
        return
    work = np.array([pickle.loads((folder / f"{name}.pickle").read_bytes()) for name in NETWORKS])
    # On a virtual machine, handing work to a thread takes twice as long in some minutes as in others.
    times = np.exp(np.log([[timed(name, folder) for name in NETWORKS] for _ in range(3)]).mean(0))
    fitted = fitted_rates(work, times)
    print_machine()
    names = [field.name for field in dataclasses.fields(FloatRates)]
    print_table(["rate", "fitted"], zip(names, (f"{rate:.3g}" for rate in fitted / fitted[0]), strict=True))
    predicted = work @ np.array(dataclasses.astuple(FloatRates()))
    gains = zip(NETWORKS, times[:, :1] / times, predicted[:, :1] / predicted, strict=True)
    rows = ([name, *(f"{a:.2f} / {b:.2f}" for a, b in zip(*both, strict=True))] for name, *both in gains)
    print_table(["speed-up, measured / by today's rates", *map(str, SHARES)], rows)


if __name__ == "__main__":
    main()
