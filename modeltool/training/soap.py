"""SOAP (Vyas and others, 2024): Adam in the eigenbasis of each weight's gradients.

A graph without BN has inputs with large means and strong correlations, so a few directions limit Adam's rate. With the
gradient rotated onto the eigenvectors of its covariance along each axis, every direction gets a rate of its own.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_WIDEST = 1024  # a longer axis is not rotated: the work grows with its square
_STEPS_A_BASIS = 20
_MEMORY = 0.99  # of the covariances and the second moments

Bases = Sequence[Tensor | None]  # one for each axis


class Soap(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"momentum": momentum, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                gradient = parameter.grad.flatten(2) if parameter.ndim > 2 else parameter.grad  # the taps are one axis
                if not gradient.isfinite().all():  # the loop reports that, and it would break the eigenvectors
                    continue
                if state := self.state[parameter]:
                    direction = _direction(gradient, state, group["momentum"])
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(direction.reshape(parameter.shape), alpha=group["lr"])
                else:  # in its own eigenbasis a gradient is diagonal, so the first one only finds the bases
                    state.update(_first_state(gradient))


def macs_of_a_step(shape: Sequence[int]) -> int:
    """For a weight of this shape. Each axis is rotated there and back, and adds to its covariance."""
    return 3 * math.prod(shape) * sum(size for size in shape if size <= _WIDEST)


def _first_state(gradient: Tensor) -> dict[str, Any]:
    covariances = [
        gradient.new_zeros(size, size) if gradient.ndim > 1 and 1 < size <= _WIDEST else None for size in gradient.shape
    ]
    _accumulate(covariances, gradient)
    bases = [None if covariance is None else _eigenvectors(covariance) for covariance in covariances]
    moments = {"mean": torch.zeros_like(gradient), "square": torch.zeros_like(gradient)}
    return {"steps": 0, "covariances": covariances, "bases": bases, **moments}


def _eigenvectors(covariance: Tensor) -> Tensor:
    """The largest first. In float32 the solver may not converge on a matrix of low rank."""
    return torch.linalg.eigh(covariance.double()).eigenvectors.flip(1).to(covariance.dtype)


def _direction(gradient: Tensor, state: dict[str, Any], momentum: float) -> Tensor:
    steps = state["steps"] = state["steps"] + 1
    rotated = _rotated(gradient, state["bases"])
    mean = state["mean"].lerp_(rotated, 1 - momentum) / (1 - momentum**steps)
    square = state["square"].lerp_(rotated.square(), 1 - _MEMORY) / (1 - _MEMORY**steps)
    direction = _rotated(mean.div_(square.sqrt_().add_(1e-12)), _inverses(state["bases"]))
    _accumulate(state["covariances"], gradient)
    if steps % _STEPS_A_BASIS == 0:
        _follow_covariances(state)
    return direction


def _accumulate(covariances: Bases, gradient: Tensor) -> None:
    for axis, covariance in enumerate(covariances):
        if covariance is not None:
            rows = gradient.movedim(axis, 0).flatten(1)
            covariance.addmm_(rows, rows.T, beta=_MEMORY, alpha=1 - _MEMORY)


def _rotated(tensor: Tensor, bases: Bases) -> Tensor:
    """Each product moves the first axis to the end, so after all of them the axes are in their order again."""
    for basis in bases:
        tensor = tensor.movedim(0, -1) if basis is None else torch.tensordot(tensor, basis, ([0], [0]))
    return tensor


def _inverses(bases: Bases) -> Bases:
    return [None if basis is None else basis.T for basis in bases]


def _follow_covariances(state: dict[str, Any]) -> None:
    """Move each basis by one step of the power method. The second moments keep to their vectors as these are sorted."""
    mean, bases = _rotated(state["mean"], _inverses(state["bases"])), state["bases"]
    for axis, covariance in enumerate(state["covariances"]):
        if covariance is not None:
            images = covariance @ bases[axis]
            order = (bases[axis] * images).sum(0).argsort(descending=True)
            state["square"] = state["square"].index_select(axis, order)
            bases[axis] = torch.linalg.qr(images[:, order]).Q
    state["mean"] = _rotated(mean, bases)
