"""The row of torch in the table of runtimes. Importing it does not import torch."""

from typing import Any

import numpy as np

from modeltool.backends.base import Runner, Runtime
from modeltool.core.devices import torch_device
from modeltool.core.model import Model, narrowed


def _open(model: Model, device: str, **settings: Any) -> Runner:
    from modeltool.backends.torch.runner import TorchRunner
    from modeltool.load.checkpoint.assemble import TorchModel

    return TorchRunner(narrowed(model, TorchModel), device, **settings)


def _multiply(matrix: np.ndarray, device: str) -> np.ndarray:
    import torch

    on_device = torch.tensor(matrix, device=torch_device(device))
    return (on_device @ on_device).cpu().numpy()


TORCH = Runtime(("cpu", "cuda"), ("checkpoint",), start=torch_device, open=_open, multiply=_multiply)
