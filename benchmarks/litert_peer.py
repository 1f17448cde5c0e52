"""The usual route to LiteRT: litert-torch converts a module, and ai-edge-quantizer rounds the result.

    PYTHONPATH=PEER python benchmarks/litert_peer.py NAME CALIB.npy OUTPUT.tflite

These pin an older ai-edge-litert, so they live in a folder of their own. The file takes NHWC floats and gives floats.
"""

import sys
from pathlib import Path

import deployed
import litert_torch
import networks
import numpy as np
import subjects
import timm
import torch
from ai_edge_quantizer import Quantizer, recipe
from torch.utils._pytree import tree_leaves


class ChannelsLast(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        output = tree_leaves(self.model(image.permute(0, 3, 1, 2)))[0]
        return output.permute(0, 2, 3, 1) if output.ndim == 4 else output


def module_for(name: str, calib: Path) -> torch.nn.Module:
    if name in subjects.TIMM:
        return timm.create_model(f"hf-hub:{subjects.TIMM[name]}", pretrained=True)
    if name == "lite0":
        return networks.efficientnet_lite0()
    return deployed.untrained(name, calib)


def convert(name: str, calib: Path, output: Path) -> None:
    images = np.ascontiguousarray(np.load(calib).transpose(0, 2, 3, 1))
    images = images if name in (*subjects.TIMM, "lite0") else images[:4]  # with random weights, only the speed counts
    converted = litert_torch.convert(ChannelsLast(module_for(name, calib)).eval(), (torch.from_numpy(images[:1]),))
    converted.export(str(float_file := output.with_suffix(".float.tflite")))
    quantizer = Quantizer(str(float_file), recipe.static_wi8_ai8())
    for end in ("INPUT", "OUTPUT"):
        quantizer.update_quantization_recipe(".*", end, algorithm_key="no_quantize")
    ranges = quantizer.calibrate({"serving_default": [{"args_0": image[None]} for image in images]}, num_threads=1)
    quantizer.quantize(ranges).export_model(str(output), overwrite=True)


if __name__ == "__main__":
    convert(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
