"""The entries beside a checkpoint's weights as plain data, whatever classes the training script kept them in."""

import enum
import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from modeltool.load.checkpoint.files.locate import as_mapping
from modeltool.load.checkpoint.files.unpickle import Placeholder

_DEEPEST = 12
_MOST_VALUES = 10**6  # in all: entries may share their parts, so the work could grow faster than the file
_LARGEST_TENSOR = 16  # as a mean for each channel is
_STATE = re.compile(r"(.*_)?(optim\w*|state_dict|loops|callbacks|history|message_hub)")


def plain_record(record: Mapping[Any, Any]) -> dict[Any, Any]:
    """Dicts, lists, numbers and text. What is none of these becomes None."""
    left = _MOST_VALUES

    def plain(value: Any, depth: int) -> Any:
        nonlocal left
        left -= 1
        if isinstance(value, str | int | float | None):
            return value
        if _origin(value).startswith("torch.nn.modules.loss."):
            return _origin(value)
        if depth > _DEEPEST or left < 0 or (isinstance(value, torch.nn.Module) and not _class_name(value)):
            return None
        if (array := array_of(value)) is not None:
            return plain(array.tolist(), depth + 1)
        if isinstance(value, enum.Enum):
            return plain(value.value, depth + 1)
        if isinstance(value, list | tuple) and (value or not isinstance(value, Placeholder)):
            if value and all(_class_name(item) for item in value):  # as the steps of a transform are
                return {_class_name(item): plain(item, depth + 1) for item in value[:64]}
            return [plain(item, depth + 1) for item in value[: max(0, left)]]
        fields = _fields(value)
        for wrapped in ("_content", "_val"):  # OmegaConf's nodes
            if wrapped in fields:
                return plain(fields[wrapped], depth + 1)
        if not fields and isinstance(value, Placeholder) and len(value.arguments) == 1:  # an enum
            return plain(value.arguments[0], depth + 1)
        pairs = islice(fields.items(), max(0, left))
        kept = {key: item for key, item in pairs if isinstance(key, str | int) and not _STATE.fullmatch(str(key))}
        return {key: plain(item, depth + 1) for key, item in kept.items()} or None

    return plain(record, 0) or {}


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Placeholder):
        is_transform = value.is_module and value.origin.startswith("torchvision.transforms")
        return value.state if is_transform else as_mapping(value) or {}
    if isinstance(value, Mapping) and "_content" not in getattr(value, "__dict__", ()):
        return value
    return {} if isinstance(value, torch.Tensor | type) else getattr(value, "__dict__", {})


def _origin(value: Any) -> str:
    return value.origin if isinstance(value, Placeholder) else f"{type(value).__module__}.{type(value).__name__}"


def _class_name(value: Any) -> str | None:
    """Of one of torchvision's transforms."""
    origin = _origin(value)
    return origin.rpartition(".")[2] if origin.startswith("torchvision.transforms") else None


def array_of(value: Any) -> np.ndarray | None:
    """A small tensor, or an array or scalar of numpy's, which may be a placeholder."""
    if isinstance(value, torch.Tensor):
        is_plain = value.layout == torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)
        if not is_plain or value.numel() > _LARGEST_TENSOR or value.is_complex():
            return None
        values = value.detach().double() if value.is_floating_point() else value
        return np.array(values.squeeze().tolist())
    if isinstance(value, np.ndarray | np.generic):
        return np.squeeze(value) if value.size <= _MOST_VALUES else None
    if not isinstance(value, Placeholder) or not value.origin.endswith(
        ("multiarray.scalar", "multiarray._reconstruct")
    ):
        return None
    try:  # numpy pickles scalar(dtype, bytes), and an array with the state (version, shape, dtype, order, bytes)
        dtype, raw = value.arguments if value.state is None else value.state[2::2]
        code = dtype.arguments[0]
        if isinstance(raw, list):
            return np.array([item if isinstance(item, str) else None for item in raw], object)
        return np.squeeze(np.frombuffer(raw, code)) if re.fullmatch(r"[fiuU]\d{1,4}", code) else None
    except (TypeError, ValueError, AttributeError, IndexError):
        return None
