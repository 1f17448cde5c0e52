"""Two GPUs that are not there, so that every `--device cuda` path runs without one.

All arithmetic stays on the CPU. A torch function mode marks the storage of each tensor that would be on a GPU, answers
questions about its device, and refuses what CUDA refuses. That finds tensors in the wrong place. It says nothing about
kernels, TF32, memory or speed.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import onnxruntime
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

HOST = torch.device("cpu")
_QUESTIONS = {
    torch.Tensor.device.__get__: lambda place: place,
    torch.Tensor.is_cuda.__get__: lambda place: True,
    torch.Tensor.is_cpu.__get__: lambda place: False,
    torch.Tensor.get_device: lambda place: place.index,
}
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
_INDEXING = {"__getitem__", "__setitem__"}
_FLOAT_ONLY = {"matmul", "__matmul__", "mm", "bmm", "addmm", "linear", "conv1d", "conv2d", "conv3d", "einsum"}


def _has_storage(value):
    """Not the stand-ins that torch.export traces with."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.layout == torch.strided and not value.is_meta and torch._C._has_storage(value)


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "pretended_place", HOST)


def _indexed(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


class PretendGpu(TorchFunctionMode):
    operations = 0  # how many calls computed on a GPU

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("to", "cuda", "cpu", "type_as") and _has_storage(args[0]):
            return self._move(name, *args, **kwargs)
        operands = args[0] if name in ("view_as", "reshape_as", "expand_as") else (args, kwargs)  # one lends a shape
        tensors = [one for one in tree_leaves(operands) if _has_storage(one)]
        place = next((found for found in map(place_of, tensors) if found != HOST), HOST)
        if place != HOST:
            if function in _QUESTIONS:
                return _QUESTIONS[function](place)
            self._check(name, tensors, place, kwargs)
            self.operations += 1
        if kwargs.get("device") is not None and name != "_parse_to":
            place = _indexed(kwargs["device"])
            kwargs["device"] = HOST if place.type == "cuda" else place
            if place.type == "cuda" and kwargs.get("generator") is not None:
                raise RuntimeError("A generator of the CPU cannot fill a tensor on a GPU")
        result = function(*args, **kwargs)
        if name == "as_tensor" and place.type == "cuda" and not any(place_of(one) == place for one in tensors):
            result = result.clone()
        for made in filter(_has_storage, tree_leaves(result) if place.type == "cuda" else ()):
            if not any(made is one for one in tensors):
                made.untyped_storage().pretended_place = place
        return result

    def _check(self, name, tensors, place, kwargs):
        first = tensors[0]
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"A tensor on {place} must be copied to the CPU before it becomes an array")
        if name in _FLOAT_ONLY and not first.is_floating_point():
            raise RuntimeError(f"CUDA has no integer kernel for {name}")
        if name in _INDEXING:  # indices may stay on the CPU, but cannot reach it from a GPU
            strays = [first] if place_of(first) != place else []
        else:  # a scalar on the CPU is passed by value, unless it is the tensor to be changed
            is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
            strays = [one for one in tensors if place_of(one) != place and (one.ndim or (is_in_place and one is first))]
        if strays and name not in _MAY_MIX:
            raise RuntimeError(f"{name} got tensors on two devices, {place} and {place_of(strays[0])}")

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            device, dtype = place_of(args[0]), args[0].dtype
        elif name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        else:
            device, dtype = HOST if name == "cpu" else next(iter([*args, kwargs.get("device")])) or 0, None
        place = place_of(tensor) if device is None else _indexed(device)
        moved = tensor.to(HOST if place.type == "cuda" else place, dtype, copy=copy or place != place_of(tensor))
        if place.type == "cuda":
            moved.untyped_storage().pretended_place = place
        return moved


class _Session(onnxruntime.InferenceSession):
    """Runs on the CPU, and says that the first provider that it was asked for has every node."""

    def __init__(self, model, options=None, providers=("CPUExecutionProvider",), **more):
        super().__init__(model, options, providers=["CPUExecutionProvider"], **more)
        self.requested = dict((one, {}) if isinstance(one, str) else one for one in providers)

    def get_providers(self):
        return list(self.requested)

    def get_provider_graph_assignment_info(self):
        return [SimpleNamespace(ep_name=self.get_providers()[0], get_nodes=lambda: [None])]


@contextmanager
def pretend_gpu():
    answers = {
        "is_available": True,
        "device_count": 2,
        "current_device": 0,
        "get_device_name": "a pretended GPU",
        "get_device_capability": (7, 0),
        "get_rng_state": torch.zeros(1, dtype=torch.uint8),
        "is_current_stream_capturing": False,
        **dict.fromkeys(["init", "set_device", "set_rng_state", "synchronize", "reset_peak_memory_stats"]),
    }
    providers = ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]
    runtime = {"InferenceSession": _Session, "get_available_providers": lambda: providers, "preload_dlls": lambda: None}
    with ExitStack() as stack:
        mode = PretendGpu()
        stubs = {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
        stack.enter_context(mock.patch.multiple(torch.cuda, max_memory_allocated=lambda *_: mode.operations, **stubs))
        stream = SimpleNamespace(is_capturing=lambda: False)  # which every optimizer step asks
        stack.enter_context(mock.patch.object(torch.accelerator, "current_stream", return_value=stream))
        stack.enter_context(mock.patch.multiple(onnxruntime, **runtime))
        yield stack.enter_context(mode)
