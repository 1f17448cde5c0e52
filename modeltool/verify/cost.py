"""Multiply-accumulates and activation memory, by module."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from modeltool.load.checkpoint.calling import call, hooked, named_outputs


@dataclass(frozen=True)
class Cost:
    """Each count includes the module's children. '' is the whole model."""

    macs: Counter[str]
    activation_bytes: Counter[str]  # the outputs of the innermost modules, summed


def measure_cost(module: nn.Module, inputs: Mapping[str, torch.Tensor]) -> Cost:
    cost = Cost(Counter(), Counter())
    counter = FlopCounterMode(display=False)
    names = {part: name for name, part in module.named_modules()}
    running: list[tuple[str, int]] = []

    def enter(part: nn.Module, _: Any) -> None:
        running.append((names[part], counter.get_total_flops()))

    def leave(part: nn.Module, _: Any, output: Any) -> None:
        name, before = running.pop()
        cost.macs[name] += (counter.get_total_flops() - before) // 2
        if not any(part.children()) or isinstance(part, nn.modules.batchnorm._BatchNorm):
            size = sum(tensor.nbytes for tensor in named_outputs(output).values())
            cost.activation_bytes.update(dict.fromkeys([name, *(outer for outer, _ in running)], size))

    # The counter knows plain matrix products, and not every fused attention kernel.
    with hooked(names, enter, leave), torch.no_grad(), sdpa_kernel(SDPBackend.MATH), counter:
        call(module, list(inputs), list(inputs.values()))
    return cost
