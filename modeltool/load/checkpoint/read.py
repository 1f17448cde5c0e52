"""A checkpoint: named tensors and a manifest, whatever file they came in."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from modeltool.core.errors import InputError, some
from modeltool.core.files import sha256
from modeltool.core.limits import MAX_MODEL_BYTES, check_limit
from modeltool.core.manifest import MANIFEST_KEY, Manifest, parse_manifest
from modeltool.load.checkpoint.files import keys
from modeltool.load.checkpoint.files.containers import read_container
from modeltool.load.checkpoint.files.locate import as_mapping, choose_state, find_states
from modeltool.load.checkpoint.files.notes import Notes, read_notes
from modeltool.load.checkpoint.files.pickled import Outline, outline, state_of
from modeltool.load.checkpoint.files.unpickle import Placeholder
from modeltool.load.checkpoint.packed import Packed, Stored
from modeltool.options.groups import ModelOptions


@dataclass(frozen=True, eq=False)
class Checkpoint:
    tensors: dict[str, Stored]
    manifest: Manifest
    label: str  # how messages name it
    path: Path | None = None
    format: str = "module"
    key: str = ""
    candidate_keys: tuple[str, ...] = ()
    prefix: str = ""
    notes: Notes = field(default_factory=Notes)
    module_metadata: dict[str, Any] = field(default_factory=dict)  # state_dict()._metadata
    extra_state: dict[str, Any] = field(default_factory=dict)  # from get_extra_state()
    module: nn.Module | None = None  # where the code came along: a live module or a trusted pickle
    outline: Outline = field(default_factory=dict)  # the layers of a pickled module

    @functools.cached_property
    def origin(self) -> str | None:
        if self.label.startswith("hf:"):
            return self.label
        return sha256(self.path) if self.path else None

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for stored in self.distinct().values())

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(stored.shape) for name, stored in self.tensors.items()}

    def distinct(self) -> dict[str, Stored]:
        """The tensors without repeats. Tied tensors go by their first name."""
        return {name: self.tensors[name] for name, first in self.first_names().items() if name == first}

    def first_names(self) -> dict[str, str]:
        first: dict[object, str] = {}
        return {name: first.setdefault(identity(stored), name) for name, stored in self.tensors.items()}

    def without_prefixes(self) -> list["Checkpoint"]:
        """List the checkpoint as it is, and as seen from inside each prefix that the network's keys share."""
        network = [name for name in self.tensors if not keys.is_bookkeeping(name)]
        return [self.renamed(prefix) for prefix in keys.common_prefixes(network)[:4]]

    def renamed(self, strip: str, add: str = "") -> "Checkpoint":
        def moved(entries: Mapping[str, Any]) -> dict[str, Any]:
            inside = {name: item for name, item in entries.items() if f"{name}.".startswith(strip)}
            return {(add + name[len(strip) :]).strip("."): item for name, item in inside.items()}

        return replace(
            self,
            tensors=moved(self.tensors),
            module_metadata=moved(self.module_metadata),
            extra_state=moved(self.extra_state),
            prefix=self.prefix.removesuffix(add) + strip,
        )


def identity(stored: Stored) -> object:
    """A key that is equal for tied tensors, and for no others."""
    tensor = stored.codes if isinstance(stored, Packed) else stored
    if tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def from_module(module: nn.Module, manifest: Manifest | None = None) -> Checkpoint:
    state: Any = type(module).state_dict(module)
    return Checkpoint(
        tensors={name: item for name, item in state.items() if isinstance(item, torch.Tensor)},
        manifest=manifest or Manifest(),
        label=type(module).__name__,
        module_metadata=dict(getattr(state, "_metadata", {})),
        extra_state={name: item for name, item in state.items() if not isinstance(item, torch.Tensor)},
        module=module,
    )


def read_checkpoint(
    path: Path, options: ModelOptions, usual_key: Callable[[Mapping[str, Any]], str | None], config: Mapping[str, Any]
) -> Checkpoint:
    """Read the weights that --key names. Without it, `usual_key` may choose among several sets."""
    kind, root = read_container(path, options.trust_pickle)
    states = find_states(root, path)
    key, state = choose_state(states, root, usual_key(states) if options.key is None else options.key, path)
    if isinstance(state, nn.Module):
        layers = outline(module := unwrap(state), path)
        is_rebuilt = options.arch is not None or options.rename or options.drop
        checkpoint = _from_state(module.state_dict(), path, options) if is_rebuilt else from_module(module)
    else:
        layers = outline(state, path)
        checkpoint = _from_state(state_of(layers) if layers else state, path, options)
    check_limit(checkpoint.nbytes, MAX_MODEL_BYTES, "bytes of tensors", path)
    found = {"path": path, "format": kind, "key": key, "candidate_keys": tuple(states), "outline": layers}
    notes = read_notes(root, key == "" or key.partition(".")[0] not in (as_mapping(root) or ()), config, str(path))
    return replace(checkpoint, label=str(path), notes=notes, **found)  # type: ignore[arg-type]


def unwrap(module: nn.Module) -> nn.Module:
    """The model inside DataParallel, DDP and torch.compile."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrap(inner)


def _from_state(state: Mapping[Any, Any], path: Path, options: ModelOptions) -> Checkpoint:
    metadata = getattr(state, "_metadata", None)
    metadata = {k: v for k, v in metadata.items() if isinstance(v, dict)} if isinstance(metadata, dict) else {}
    text = metadata.get("", {}).get(MANIFEST_KEY)
    manifest = parse_manifest(text, path) if text else Manifest()
    entries = _gather_packed(_tensors_in(state, path), manifest, path)
    entries |= {name: item for name, item in state.items() if str(name).endswith("_extra_state")}

    # A file of our own already has the names that its manifest speaks of.
    prefix = "" if text else keys.wrapper_prefix(map(keys.unwrapped, entries))
    names = {old: keys.unwrapped(old).removeprefix(prefix) for old in entries}
    names = keys.mend(names, options.rename, options.drop)
    if not names:
        raise InputError(f"No tensors are left in '{path}'. Check --drop and --key.")

    modules = {}
    for old, item in metadata.items():
        name = f"{keys.unwrapped(old)}."
        if name.startswith(prefix):
            name = name.removeprefix(prefix).strip(".")
            for before, after in options.rename.items():
                name = keys.renamed_key(name, before, after)
            modules[name] = {key: value for key, value in item.items() if key == "version"}
    mended = {new: entries[old] for old, new in names.items()}
    return Checkpoint(
        tensors={name: item for name, item in mended.items() if isinstance(item, Stored)},
        manifest=manifest,
        label=str(path),
        prefix=prefix,
        module_metadata=modules,
        extra_state={name: item for name, item in mended.items() if not isinstance(item, Stored)},
    )


def _tensors_in(state: Mapping[Any, Any], path: Path) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, item in state.items():
        if isinstance(item, Placeholder) and "." in str(name) and not str(name).endswith("_extra_state"):
            raise InputError(f"'{name}' in '{path}' is a {item.origin}, not a tensor. Save plain tensors.")
        if not isinstance(name, str) or not isinstance(item, torch.Tensor):
            continue
        if item.is_quantized or item.is_meta or item.is_nested:
            raise InputError(f"'{name}' in '{path}' has no plain values. Pass the float checkpoint.")
        tensors[name] = item.detach() if item.layout == torch.strided else item.detach().to_dense()
    return tensors


def _gather_packed(tensors: dict[str, torch.Tensor], manifest: Manifest, path: Path) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for name, tensor in tensors.items():
        owner, _, part = name.rpartition(".")
        if owner not in manifest.packed:
            if part == "codes" and f"{owner}.scale" in tensors and tensor.dtype == torch.uint8:
                raise InputError(f"'{path}' holds integer codes, but lost its manifest. Quantize it again.")
            result[name] = tensor
        elif part == "codes" and f"{owner}.scale" in tensors:
            scale, zero_point = tensors[f"{owner}.scale"], tensors.get(f"{owner}.zero_point")
            result[owner] = Packed(manifest.packed[owner], tensor, scale, zero_point)
    broken = [name for name in manifest.packed if name not in result or not result[name].is_consistent()]
    if broken:
        raise InputError(f"The integer tensors {some(broken)} in '{path}' are damaged. Quantize it again.")
    return result
