"""Plain weights from a checkpoint that was saved while pruning, a parametrisation or QAT was applied."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch

from modeltool.load.checkpoint.packed import Stored, dense

_FAKE_QUANTIZER = re.compile(r"(.*\.)?(activation_post_process(_\d+)?|weight_fake_quant)\..*")


def _weight_norm(length: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
    axes = [axis for axis in range(direction.ndim) if not length.ndim or length.shape[axis] == 1]
    return length * direction / torch.linalg.vector_norm(direction, dim=axes, keepdim=True)


def _spectral_norm(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """W / (uᵀ W v). A transposed convolution has its outputs on axis 1; the true axis gives the larger value."""
    axes = [axis for axis in (0, 1) if weight.shape[axis] == len(left)]
    return weight / max(left @ weight.movedim(axis, 0).flatten(1) @ right for axis in axes)


@dataclass(frozen=True)
class _Form:
    keys: tuple[str, ...]  # with {} for the plain tensor's name
    compute: Callable[..., torch.Tensor]


_FORMS = (
    _Form(("{}_orig", "{}_mask"), torch.mul),
    _Form(("{}_g", "{}_v"), _weight_norm),
    _Form(("parametrizations.{}.original0", "parametrizations.{}.original1"), _weight_norm),
    _Form(("{}_orig", "{}_u", "{}_v"), _spectral_norm),
    _Form(("parametrizations.{}.original", "parametrizations.{}.0._u", "parametrizations.{}.0._v"), _spectral_norm),
)


def plain_weights(tensors: Mapping[str, Stored], wanted: Collection[str] | None = None) -> dict[str, Stored]:
    """Compute each weight that is stored in parts, and drop fake quantizers. Keys in `wanted` stay as they are."""
    result = {name: tensor for name, tensor in tensors.items() if not is_fake_quantizer(name) or name in (wanted or ())}
    for form in _FORMS:
        pattern = re.compile(r"(.*\.|)" + re.escape(form.keys[0]).replace(r"\{\}", r"(\w+)"))
        for match in filter(None, map(pattern.fullmatch, tensors)):
            name, parts = match[1] + match[2], [match[1] + key.format(match[2]) for key in form.keys]
            if (wanted is None or name in wanted) and name not in result and all(part in result for part in parts):
                try:
                    weight = form.compute(*(dense(result[part]).double() for part in parts))
                except (RuntimeError, ValueError, IndexError):  # the names only look alike, and stay a misfit
                    continue
                result[name] = weight.to(result[parts[0]].dtype)
                for part in parts:
                    del result[part]
    return result


def is_fake_quantizer(name: str) -> bool:
    return _FAKE_QUANTIZER.fullmatch(name) is not None
