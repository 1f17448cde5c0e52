"""Reading a pickled module as data: its tensors, and an outline of its layers."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from modeltool.core.limits import MAX_NESTING, MAX_TENSORS, check_limit
from modeltool.load.checkpoint.calling import joined
from modeltool.load.checkpoint.files.locate import as_mapping
from modeltool.load.checkpoint.files.unpickle import Placeholder

# Settings of torch's layers that change what they compute, and no tensor's shape.
_SETTINGS = (
    "stride",
    "padding",
    "dilation",
    "kernel_size",
    "ceil_mode",
    "eps",
    "negative_slope",
    "scale_factor",
    "mode",
)


@dataclass(frozen=True)
class SavedLayer:
    origin: str  # its class, as package.module.Class
    attributes: Mapping[str, Any]

    @property
    def class_name(self) -> str:
        return self.origin.rpartition(".")[2]

    def members(self, kind: str) -> dict[str, Any]:
        """Its `_parameters`, `_buffers` or `_modules`."""
        found = as_mapping(self.attributes.get(kind)) or {}
        return {name: item for name, item in found.items() if isinstance(name, str) and item is not None}


Outline = dict[str, SavedLayer]  # by path; the root has ''


def saved_layer(module: Any) -> SavedLayer | None:
    if isinstance(module, nn.Module):
        return SavedLayer(f"{type(module).__module__}.{type(module).__name__}", vars(module))
    return SavedLayer(module.origin, module.state) if isinstance(module, Placeholder) and module.is_module else None


def outline(root: Any, source: object) -> Outline:
    """List the layers of a module, or of the placeholder that stands for one."""
    layers: Outline = {}
    for path, layer in _walk(root, "", 0, source):
        layers[path] = layer
        check_limit(len(layers), MAX_TENSORS, "modules", source)
    return layers


def _walk(module: Any, path: str, depth: int, source: object) -> Iterator[tuple[str, SavedLayer]]:
    check_limit(depth, MAX_NESTING, "levels of nesting", source)
    if (layer := saved_layer(module)) is not None:
        yield path, layer
        for name, child in layer.members("_modules").items():
            yield from _walk(child, joined(path, name), depth + 1, source)


def state_of(layers: Outline) -> dict[str, Any]:
    """Collect what the module's `state_dict()` would return."""
    state: dict[str, Any] = OrderedDict()
    for path, layer in layers.items():
        unsaved = layer.attributes.get("_non_persistent_buffers_set")
        unsaved = unsaved if isinstance(unsaved, set | list) else ()
        for name, item in (layer.members("_parameters") | layer.members("_buffers")).items():
            if name not in unsaved and isinstance(item, torch.Tensor | Placeholder):
                state[joined(path, name)] = item
    return state


def departures(saved: Outline, module: nn.Module, strip: str = "") -> list[str]:
    """Say where a freshly built module differs from the pickled one, in ways that no tensor shows."""
    found, built = [], outline(module, "the architecture")
    for path, old in saved.items():
        if not old.origin.startswith("torch.nn.") or (new := built.get(path.removeprefix(strip))) is None:
            continue
        if old.class_name != new.class_name and not old.members("_modules"):
            found.append(f"'{path}' is {old.class_name} in the file and {new.class_name} as built")
        for name in (key for key in _SETTINGS if key in old.attributes and key in new.attributes):
            before, after = old.attributes[name], new.attributes[name]
            if isinstance(before, int | float | str | tuple | list) and _per_axis(before) != _per_axis(after):
                found.append(f"'{path}' has {name} {before} in the file and {after} as built")
    return found


def _per_axis(setting: Any) -> Any:
    """List a setting by axis, so that 2 and (2, 2) compare equal."""
    values = list(setting) if isinstance(setting, tuple | list) else [setting]
    return values[:1] if all(value == values[0] for value in values) else values
