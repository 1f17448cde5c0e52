"""Quantize many small networks for NPUs. Each must run whole in the vendor's tools, or be refused with its node.

    python benchmarks/npu_architectures.py [--names NAME ...] [--targets TARGET ...] [--bits 8 16]

It needs the extras micro, vela and qnn. Results are kept in the work folder, so a second run goes on where the first
stopped. The weights are random, and BatchNorm is fitted to the samples.
"""

import functools
import itertools
import json
import logging
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import subjects
import timm
import torch
import torchvision
from common import ROOT, parser, print_machine, print_table
from torch import nn

import modeltool
from modeltool.backends.table import open_runner
from modeltool.formats.table import read_model

sys.path.append(str(ROOT / "tests/backends"))
from npu_nets import Spotter
from npu_patterns import PATTERNS

Network = tuple[Callable[[], nn.Module], tuple[int, ...]]  # how to build it, and the shape of a sample

SAMPLES, JUDGED, PICTURE, NPU = 32, 8, (3, 64, 64), "ethos-u65-256"
BACKENDS = {"litert-int8": ("litert:cpu", "micro:cpu"), "qnn": ("onnxruntime:cpu", "qnn:npu")}
AMPLE_DB, MOST_LOSS_DB = 35, 3
TORCHVISION = ("squeezenet1_1", "shufflenet_v2_x0_5", "mnasnet0_5", "regnet_y_400mf", "googlenet")
TIMM = (
    *("mobilenetv2_035", "mobilenetv4_conv_small_035", "lcnet_035", "tinynet_e", "ghostnet_050", "mixnet_s"),
    *("tf_mobilenetv3_small_minimal_100", "repghostnet_050", "rexnet_100", "hgnetv2_b0", "starnet_s050"),
    *("test_resnet", "test_efficientnet", "test_efficientnet_gn", "test_byobnet", "test_nfnet", "test_convnext"),
    *("test_vit", "dla46x_c", "mobilevit_xxs", "levit_128s", "efficientvit_b0"),
)


def _segmenter(name: str) -> nn.Module:
    import segmentation_models_pytorch

    return segmentation_models_pytorch.create_model(name, "tu-mobilenetv2_035", encoder_weights=None, classes=3)


class _Yolo(nn.Module):
    def __init__(self, name: str) -> None:
        from ultralytics.nn.tasks import DetectionModel

        super().__init__()
        self.network = DetectionModel(f"{name}.yaml", nc=3, verbose=False)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.network(image)[0]


def networks() -> dict[str, Network]:
    found: dict[str, Network] = {"spotter": (functools.partial(Spotter, 64, 4), (1, 49, 10)), **PATTERNS}
    for name in TORCHVISION:
        found[name] = functools.partial(torchvision.models.get_model, name, num_classes=10), PICTURE
    for name in TIMM:
        size = {"img_size": PICTURE[1]} if name in ("test_vit", "levit_128s") else {}
        found[name] = functools.partial(timm.create_model, name, num_classes=10, **size), PICTURE
    for name in ("unet", "linknet", "deeplabv3plus"):
        found[name] = functools.partial(_segmenter, name), PICTURE
    for name in ("yolov8n", "yolo11n"):
        found[name] = functools.partial(_Yolo, name), PICTURE
    return found


def samples(shape: tuple[int, ...]) -> np.ndarray:
    """Each has a level of its own in each channel, or pooling would leave the same features of all."""
    random, count = np.random.default_rng(0), SAMPLES + JUDGED
    levels = random.uniform(-1, 1, (count, shape[0], *[1] * len(shape[1:])))
    return random.normal(levels, size=(count, *shape)).astype(np.float32)


def export(network: Network, file: Path) -> None:
    torch.manual_seed(0)
    model, inputs = network[0]().eval(), torch.tensor(samples(network[1]))
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.train().momentum = None
            norm.weight.data.uniform_(0.3, 1)
            norm.bias.data.normal_(0.3, 0.3)
    with torch.no_grad():
        model(inputs[:SAMPLES])
    torch.onnx.export(model.eval(), (inputs[:1],), file, external_data=False, verbose=False)


def first_outputs(file: Path, backend: str, inputs: np.ndarray) -> np.ndarray:
    runner = open_runner(read_model(file), backend)
    return np.stack([next(iter(runner({"x": row[None]}).values())) for row in inputs])


def tried(source: Path, inputs: np.ndarray, target: str, bits: int) -> dict[str, Any]:
    options = {"target": target, "activation_bits": bits, "npu": NPU, "floors": False}
    calib, unseen = inputs[:SAMPLES], inputs[SAMPLES:]
    try:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "model.onnx" if target == "qnn" else "model.tflite")
            report = modeltool.quantize(source, calib, data=unseen[:2], output=output, **options)
            usual, emulated = (first_outputs(report.output, backend, unseen) for backend in BACKENDS[target])
    except Exception as error:
        is_refusal = isinstance(error, modeltool.InputError) and "integers alone" in str(error)
        return {"result": "refused" if is_refusal else "fault", "note": str(error).replace(str(source.parent), "")}
    expected, left = first_outputs(source, "onnxruntime:cpu", unseen), report.device.footprint.cpu_operators
    ours, theirs = (round(float(subjects.fidelity(expected, found)), 1) for found in (usual, emulated))
    figures = {"CPU": ours, "emulator": theirs}
    if left is None:
        return {"result": "fault", "note": "Vela fails"}
    if theirs < min(AMPLE_DB, ours - MOST_LOSS_DB):
        return {"result": "departs", **figures}
    return {"result": "partly on the CPU", "note": left, **figures} if left else {"result": "whole", **figures}


def main() -> None:
    arguments = parser(__doc__, needs_data=False)
    arguments.add_argument("--names", nargs="+", default=list(networks()))
    arguments.add_argument("--targets", nargs="+", default=list(BACKENDS))
    arguments.add_argument("--bits", nargs="+", type=int, default=[8, 16])
    options = arguments.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    (work := options.work / "npu-architectures").mkdir(parents=True, exist_ok=True)
    results: dict[tuple[str, int], Counter[str]] = {}
    for name, target, bits in itertools.product(options.names, options.targets, options.bits):
        network, source, record = networks()[name], work / f"{name}.onnx", work / f"{name}.{target}.{bits}.json"
        if not source.exists():
            export(network, source)
        if not record.exists():
            record.write_text(json.dumps(tried(source, samples(network[1]), target, bits)))
            print(name, target, bits, record.read_text(), flush=True)
        results.setdefault((target, bits), Counter())[json.loads(record.read_text())["result"]] += 1
    print_machine("ai-edge-litert", "ethos-u-vela", "tflite-micro", "onnxruntime-qnn")
    kinds = ("whole", "refused", "partly on the CPU", "departs", "fault")
    rows = ((*way, *(found[kind] for kind in kinds)) for way, found in results.items())
    print_table(("target", "bits", *kinds), rows)


if __name__ == "__main__":
    main()
