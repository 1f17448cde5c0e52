"""A checkpoint's own module as a student."""

import torch
from torch import nn

from modeltool.core.errors import InputError
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.calling import call
from modeltool.load.checkpoint.safe_construction import moved
from modeltool.load.checkpoint.student import Student, Trained
from modeltool.options.filters import matches
from modeltool.options.groups import Filter

_USUAL_RATE = 3e-4
_PRUNABLE = {"Conv1d", "Conv2d", "Conv3d", "Linear"}


class _Called(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        tensors = [array.float() if array.is_floating_point() else array for array in inputs.values()]
        return list(call(self.inner, list(inputs), tensors).values())


def module_student(model: TorchModel, chosen: Filter, device: torch.device) -> Student:
    """A copy of the module, of which the tensors that pass the filter train.

    It stays in eval mode, so BN keeps its statistics and it computes what will be deployed.
    """
    module = moved(model.module, device, torch.float32)
    infos, tensors = {info.name: info for info in model.tensor_infos()}, []
    for name, parameter in module.named_parameters():
        info = infos.get(name)
        parameter.requires_grad_(info is not None and parameter.is_floating_point() and matches(chosen, info))
        if info is not None and parameter.requires_grad:
            tensors.append(
                Trained(info, parameter, is_prunable=info.decays and not _PRUNABLE.isdisjoint(info.module_types))
            )
    if not tensors:
        raise InputError("No tensor passes the filters, so there is nothing to train. See: modeltool params")
    for cell in (module for module in module.modules() if isinstance(module, nn.RNNBase)):
        cell.training, cell.dropout = True, 0  # cuDNN has no backward pass in eval mode
    return Student(_Called(module), tensors, _USUAL_RATE)
