"""How the time and the memory of `quantize` grow: with ten times the nodes, and with large images."""

import sys
from pathlib import Path

import numpy as np
import torch
from common import MODELTOOL, ROOT, parser, print_machine, print_table, succeeded
from torch import nn

_SAMPLES = 32


def saved(model: nn.Module, shape: tuple[int, ...], stem: Path) -> tuple[Path, Path]:
    file, calib = stem.with_suffix(".onnx"), stem.with_suffix(".npy")
    np.save(calib, np.random.default_rng(0).standard_normal((_SAMPLES, *shape), np.float32))
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(model.eval(), torch.zeros(1, *shape), file, dynamo=False, **names)
    return file, calib


def chain(depth: int) -> nn.Module:
    layers = [nn.Conv2d(16, 16, 3, padding=1) for _ in range(depth)]
    for layer in layers:  # near the identity, so that the signal lasts
        layer.weight.data = nn.init.dirac_(torch.empty_like(layer.weight)) + 0.01 * layer.weight.data
        layer.bias.data *= 0.01
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))


def main() -> None:
    work = parser(__doc__, needs_data=False).parse_args().work
    work.mkdir(parents=True, exist_ok=True)
    print_machine()
    rows = []
    for depth in (50, 500):
        files = saved(chain(depth), (16, 16, 16), work / f"chain-{depth}")
        done = succeeded(sys.executable, ROOT / "benchmarks/tools.py", "modeltool-default", *files, work / "out.onnx")
        rows.append((f"{2 * depth} nodes", f"{float(done.stdout):.1f}", f"{done.peak_bytes / 1e9:.2f}"))
    sizes = ((3, 16), (16, 16), (16, 3))
    large = nn.Sequential(*(part for pair in sizes for part in (nn.Conv2d(*pair, 3, padding=1), nn.ReLU())))[:-1]
    file, calib = saved(large, (3, 1024, 1024), work / "large")
    done = succeeded(*MODELTOOL, "quantize", file, "--calib", calib, "-o", work / "out.onnx")
    rows.append(("three convolutions at 1024×1024", f"{done.seconds:.1f}", f"{done.peak_bytes / 1e9:.2f}"))
    print_table(("model", "seconds", "peak GB"), rows)


if __name__ == "__main__":
    main()
