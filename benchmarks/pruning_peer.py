"""Training on the flowers' labels: to fine-tune a model for the pruning benchmark, and after Torch-Pruning."""

import copy
import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import subjects
import torch
from PIL import Image
from torch import nn

from modeltool.backends.costs import FloatRates
from modeltool.load.onnxfile.read import read_onnx
from modeltool.pruning.graphs import plain_graph
from modeltool.pruning.prices import Prices

SIDE = 128


def flowers(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    paths = sorted(folder.glob("*/*"))
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    return subjects.stacked(map(Image.open, paths), [], subjects.IMAGENET), labels


def train(model: nn.Module, data: Path, rate: float, done: Callable[[int], float], device: str = "cpu") -> int:
    """AdamW with a warm-up and a cosine, crops and flips. `done` gives the share that is over after so many steps."""
    x, y = (torch.from_numpy(array).to(device) for array in flowers(data / "flowers/train"))
    optimizer, steps = torch.optim.AdamW(model.to(device).train().parameters(), rate, weight_decay=0.01), 0
    in_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))  # as modeltool trains
    while (share := done(steps)) < 1:
        optimizer.param_groups[0]["lr"] = rate * min(10 * share + 0.01, (1 + math.cos(math.pi * share)) / 2)
        chosen, (top, left) = torch.randint(len(x), (32,)), torch.randint(33, (2,))
        batch = nn.functional.pad(x[chosen], (16,) * 4, "reflect")[..., top : top + SIDE, left : left + SIDE]
        batch = torch.where(torch.rand(32, 1, 1, 1, device=device) < 0.5, batch.flip(3), batch)
        with torch.autocast("cpu", torch.bfloat16, in_bfloat16):
            scores = model(batch.contiguous(memory_format=torch.channels_last))
        nn.functional.cross_entropy(scores.float(), y[chosen], label_smoothing=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    model.cpu().eval()
    return steps


def export(model: nn.Module, file: Path) -> float:
    """Write the model, and give its time by modeltool's cost model."""
    x = torch.zeros(1, 3, SIDE, SIDE)
    torch.onnx.export(model.eval(), x, file, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}})
    return Prices(plain_graph(read_onnx(file), {"x": x.numpy()}, torch.device("cpu")), FloatRates()).time()


def torch_pruning(model: nn.Module, data: Path, speedup: float, seconds: float, file: Path) -> int:
    """Prune by magnitude, in blocks of 16, to the same speed, and train on the labels for the same time."""
    import torch_pruning as tp

    def pruned(ratio: float) -> nn.Module:
        result = copy.deepcopy(model)
        settings = {"pruning_ratio": ratio, "round_to": 16, "ignored_layers": [result.get_classifier()]}
        tp.pruner.BasePruner(
            result, torch.zeros(1, 3, SIDE, SIDE), tp.importance.GroupMagnitudeImportance(), **settings
        ).step()
        return result

    low, high, whole = 0.0, 0.9, export(model, file)
    for _ in range(6):
        middle = (low + high) / 2
        low, high = (low, middle) if whole / export(pruned(middle), file) > speedup else (middle, high)
    # Blocks make the speed jump, so the peer gets whichever side of the jump is nearer.
    result = min(map(pruned, (low, high)), key=lambda one: abs(math.log(whole / export(one, file) / speedup)))
    start = time.monotonic()
    steps = train(result, data, 1e-3, lambda _: (time.monotonic() - start) / seconds)
    export(result, file)
    return steps
