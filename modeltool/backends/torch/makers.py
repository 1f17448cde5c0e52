"""The last operator that changes the values of each of a module's outputs, under its name in ONNX."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from modeltool.core.examples import Arrays
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.calling import call

_OPERATORS = {"sigmoid": "Sigmoid", "softmax": "Softmax", "log_softmax": "LogSoftmax", "argmax": "ArgMax",
              "linear": "Gemm", "matmul": "MatMul", "conv1d": "Conv", "conv2d": "Conv", "conv3d": "Conv"}  # fmt: skip
_KEEP_VALUES = ("view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "contiguous", "clone",
                "detach", "float", "to", "interpolate", "dropout", "__getitem__")  # fmt: skip


class _Watching(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.makers = WeakIdKeyDictionary()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if isinstance(result, torch.Tensor):
            keeps_values = name in _KEEP_VALUES and args and isinstance(args[0], torch.Tensor)
            self.makers[result] = self.makers.get(args[0]) if keeps_values else _OPERATORS.get(name.rstrip("_"))
        return result


def makers_of(model: TorchModel, inputs: Arrays) -> dict[str, str]:
    """Run the module once. An output that ends in any other operator is left out."""
    with torch.no_grad(), _Watching() as watching:
        outputs = call(model.module, list(inputs), [torch.tensor(array) for array in inputs.values()])
    return {name: maker for name, tensor in outputs.items() if (maker := watching.makers.get(tensor))}
