"""Running a torch module."""

from collections.abc import Mapping

import numpy as np
import torch

from modeltool.core.devices import float32_precision, torch_device
from modeltool.core.errors import DeviceError, InputError, ModeltoolError, brief
from modeltool.core.spec import shape_text
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.calling import call
from modeltool.load.checkpoint.packed import Packed
from modeltool.load.checkpoint.safe_construction import moved


class TorchRunner:
    def __init__(
        self,
        model: TorchModel,
        device: str = "cpu",
        dtype: str = "float32",
        tf32: bool = False,
        threads: int | None = None,
    ):
        self._threads = threads
        self._device, self._tf32, self._label = torch_device(device), tf32, model.label
        self.module = model.module
        own = next((p.dtype for p in model.module.parameters() if p.is_floating_point()), torch.float32)
        self._dtype = own if dtype == "float32" else getattr(torch, dtype)
        if self._device.type != "cpu" or self._dtype != own:  # `to` works in place, and others share the module
            self.module = moved(model.module, self._device, self._dtype)
        self.backend = f"torch:{device}"
        is_integer = any(isinstance(stored, Packed) for stored in model.checkpoint.tensors.values())
        self.precision = "quantized" if is_integer else dtype

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            return self._run(inputs)
        except InputError:
            if (outputs := self._one_by_one(inputs)) is None:
                raise
            return outputs

    def _one_by_one(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray] | None:
        """For code with a batch of 1 written into it, as in `x.view(1, -1)`. None if that is not the trouble."""
        counts = {array.shape[:1] for array in inputs.values()}
        if len(counts) != 1 or min(counts) <= (1,):
            return None
        samples = ({name: array[at : at + 1] for name, array in inputs.items()} for at in range(min(counts)[0]))
        try:
            rows = [self._run(sample) for sample in samples]
        except InputError:
            return None
        if any(array.shape != (1, *rows[0][name].shape[1:]) for row in rows for name, array in row.items()):
            return None
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    def _run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        tensors = [
            torch.tensor(array, device=self._device, dtype=self._dtype if array.dtype.kind == "f" else None)
            for array in inputs.values()
        ]
        usual_threads = torch.get_num_threads()
        try:
            if self._threads not in (None, usual_threads):
                torch.set_num_threads(self._threads)
            with torch.no_grad(), float32_precision(self._tf32):
                outputs = call(self.module, list(inputs), tensors)
        except torch.OutOfMemoryError as error:
            raise DeviceError(f"{self._device} ran out of memory. Lower --batch-size.") from error
        except ModeltoolError:
            raise
        except Exception as error:  # the user's own forward may raise anything
            shapes = ", ".join(shape_text(array.shape) for array in inputs.values())
            raise InputError(
                f"'{self._label}' does not run on inputs of {shapes}: {brief(error)}. "
                "Check the data, --input-shape, --resize and --crop."
            ) from error
        finally:
            if self._threads not in (None, usual_threads):
                torch.set_num_threads(usual_threads)
        # Copying to the host waits for the GPU, so a timed call covers all of its work.
        return {name: _to_numpy(tensor) for name, tensor in outputs.items()}


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    is_narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    return (tensor.float() if is_narrow else tensor).detach().cpu().numpy()
