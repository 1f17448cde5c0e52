"""Putting a checkpoint's tensors into a module: all of them, or none."""

import contextlib
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, FakeQuantizeBase, FusedMovingAvgObsFakeQuantize

from modeltool.core.errors import InputError, some
from modeltool.core.examples import Arrays
from modeltool.core.files import sha256
from modeltool.core.manifest import Architecture, Manifest
from modeltool.core.messages import warn
from modeltool.core.model import Model, digest, narrowed
from modeltool.core.provenance import Source
from modeltool.core.report import plain
from modeltool.core.spec import InputSpec
from modeltool.core.usercode import user_code
from modeltool.load.checkpoint import architectures
from modeltool.load.checkpoint.edits import apply_edits
from modeltool.load.checkpoint.files.pickled import departures
from modeltool.load.checkpoint.files.reparametrised import is_fake_quantizer, plain_weights
from modeltool.load.checkpoint.packed import dense
from modeltool.load.checkpoint.read import Checkpoint, identity
from modeltool.load.checkpoint.roles import describe_tensors
from modeltool.load.checkpoint.safe_construction import clone
from modeltool.load.checkpoint.write import save
from modeltool.load.libraries import index
from modeltool.load.libraries.building import without_memory
from modeltool.load.libraries.table import is_library
from modeltool.options.filters import TensorInfo
from modeltool.options.groups import ModelOptions


class _OfCheckpoint:
    """The part of the `Model` protocol that a checkpoint answers, with or without its module."""

    checkpoint: Checkpoint

    runtime: ClassVar[str] = "torch"
    model_format: ClassVar[str] = "checkpoint"
    is_exported: ClassVar[bool] = False
    is_quantized: ClassVar[bool] = False
    generates: ClassVar[bool] = False
    input_specs: ClassVar[tuple[()]] = ()
    target: ClassVar[None] = None
    whole: ClassVar[None] = None

    @property
    def label(self) -> str:
        return self.checkpoint.label

    @property
    def path(self) -> Path | None:
        return self.checkpoint.path

    @property
    def manifest(self) -> Manifest:
        return self.checkpoint.manifest

    @property
    def inputs(self) -> InputSpec:
        return self.manifest.inputs

    @property
    def weight_bytes(self) -> int:
        return self.checkpoint.nbytes

    @property
    def size_bytes(self) -> int:
        return self.weight_bytes

    def save(self, output: Path) -> None:
        save(self.checkpoint, output)

    def _checkpoint_with(self, inputs: InputSpec) -> Checkpoint:
        return replace(self.checkpoint, manifest=replace(self.manifest, inputs=inputs))

    def _digest_of(self, tensors: Mapping[str, object]) -> str:
        hasher = hashlib.sha256()
        for name, tensor in tensors.items():
            if isinstance(tensor, torch.Tensor):
                hasher.update(name.encode())
                hasher.update(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)
        return digest(hasher.hexdigest(), self.path and sha256(self.path), self.manifest)


@dataclass(frozen=True, eq=False)
class Weights(_OfCheckpoint):
    """A checkpoint whose architecture is not known, so that it cannot be run."""

    checkpoint: Checkpoint
    samples: tuple[Arrays, ...] = ()

    def with_inputs(self, inputs: InputSpec) -> "Weights":
        return replace(self, checkpoint=self._checkpoint_with(inputs))

    def with_samples(self, samples: tuple[Arrays, ...]) -> "Weights":
        return replace(self, samples=samples)

    def digest(self) -> str:
        return self._digest_of({name: dense(stored) for name, stored in self.checkpoint.tensors.items()})


@dataclass(frozen=True, eq=False)
class TorchModel(_OfCheckpoint):
    """A module with the checkpoint that it was loaded from. Both use the same names, and the module is our own."""

    module: nn.Module
    checkpoint: Checkpoint
    example: tuple[torch.Tensor, ...] | None = None
    samples: tuple[Arrays, ...] = ()

    def tensor_infos(self) -> list[TensorInfo]:
        return describe_tensors(self.checkpoint, self.module)

    def with_checkpoint(self, checkpoint: Checkpoint) -> "TorchModel":
        """A copy of the module that holds other weights."""
        load_tensors(module := clone(self.module), checkpoint)
        return replace(self, module=module, checkpoint=checkpoint)

    def with_inputs(self, inputs: InputSpec) -> "TorchModel":
        return replace(self, checkpoint=self._checkpoint_with(inputs))

    def with_samples(self, samples: tuple[Arrays, ...]) -> "TorchModel":
        return replace(self, samples=samples)

    def digest(self) -> str:
        """It covers the loaded weights, and so follows a hub model's revision and every shard of a checkpoint."""
        return self._digest_of(self.module.state_dict())


def checkpoint_of(model: Model) -> Checkpoint:
    return narrowed(model, _OfCheckpoint).checkpoint


def for_inference(module: nn.Module) -> nn.Module:
    """Switch to eval mode, and stop the observers of a QAT model, which would go on adapting to every input."""
    for part in module.modules():
        if isinstance(part, FakeQuantizeBase):
            part.disable_observer()
            if isinstance(part, FusedMovingAvgObsFakeQuantize):  # the same function, in operators that export
                part.__class__ = FakeQuantize  # type: ignore[assignment]
    module.eval()
    return module


def assemble(
    checkpoint: Checkpoint, architecture: Architecture, options: ModelOptions, *, shapes_only: bool = False
) -> TorchModel:
    from_file = {key: value for key, value in architecture.args.items() if key not in options.arch_args}
    if is_library(architecture.name):
        architectures.check_recorded(Architecture(architecture.name, from_file), checkpoint.label)
    with without_memory() if shapes_only else contextlib.nullcontext():
        module = architectures.build(architecture, options.arch)
    apply_edits(module, checkpoint.manifest.edits)
    checkpoint = _fit(checkpoint, module, architecture.name)
    if not shapes_only and (differing := departures(checkpoint.outline, module, checkpoint.prefix)):
        raise InputError(
            f"{architecture.name} is not built as the module in '{checkpoint.label}' was: {some(differing, 3)}. "
            "Use the code that saved it, or pass --trust-pickle without --arch."
        )
    if not shapes_only:
        load_tensors(module, checkpoint)
        for_inference(module)
    inputs = checkpoint.manifest.inputs
    if not inputs.tensors or inputs.preprocess is None or inputs.preprocess.source is Source.GUESSED:
        defaults = architectures.default_inputs(architecture, module)
        preprocess = architectures.completed(inputs.preprocess, defaults.preprocess)
        inputs = replace(inputs, tensors=inputs.tensors or defaults.tensors, preprocess=preprocess)
    recorded = Architecture(architecture.name, {k: v for k, v in architecture.args.items() if _recordable(v)})
    manifest = replace(checkpoint.manifest, architectures=(recorded,), inputs=inputs)
    module.eval()
    return TorchModel(module, replace(checkpoint, manifest=manifest, outline={}))


def _recordable(value: Any) -> bool:
    value = plain(value)
    if isinstance(value, dict | list):
        return all(map(_recordable, value.values() if isinstance(value, dict) else value))
    is_path = isinstance(value, str) and Path(value).is_absolute()
    return not is_path and (value is None or isinstance(value, str | int | float))


def load_tensors(module: nn.Module, checkpoint: Checkpoint) -> None:
    state: Any = module.state_dict()  # its `_metadata` has the versions of these very modules
    state.update({name: dense(stored) for name, stored in checkpoint.tensors.items()})
    state.update(checkpoint.extra_state)
    # Tied names that the file leaves out keep the module's own tensor, which the other name fills.
    with user_code(f"Loading the weights of '{checkpoint.label}'"):
        module.load_state_dict(state)


def _fit(checkpoint: Checkpoint, module: nn.Module, name: str) -> Checkpoint:
    """Rename the checkpoint's keys to the module's. A missing, surplus or misshapen key is an error."""
    wanted = {k: v for k, v in module.state_dict(keep_vars=True).items() if isinstance(v, torch.Tensor)}
    views = checkpoint.without_prefixes()
    stripped = checkpoint.prefix.split(".")[:-1]
    views += [checkpoint.renamed("", ".".join(stripped[start:]) + ".") for start in range(len(stripped))]
    views = [replace(view, tensors=plain_weights(view.tensors, wanted)) for view in views]
    whole, checkpoint = checkpoint, max(views, key=lambda view: len(view.tensors.keys() & wanted.keys()))
    given = checkpoint.tensors

    def essential(keys: Any) -> list[str]:
        return [key for key in keys if not key.endswith("num_batches_tracked")]

    filled = {id(wanted[key]) for key in given if key in wanted}
    missing = essential(key for key in wanted if key not in given and id(wanted[key]) not in filled)
    surplus = essential(key for key in given if key not in wanted)
    misshapen = [
        f"{key} is {list(given[key].shape)} in the file and {list(wanted[key].shape)} in the model"
        for key in essential(given)
        if key in wanted and not _takes_any_shape(key, wanted[key]) and given[key].shape != wanted[key].shape
    ]
    if missing or surplus or misshapen:
        faults = (("Missing", missing), ("Surplus", surplus), ("Other shape", misshapen))
        lines = [f"  {title} ({len(keys)}): {some(keys, 4)}" for title, keys in faults if keys]
        fitting = [entry.name for entry, _ in index.matches(checkpoint.shapes)]
        fix = "Check --arch and --arch-arg, or mend the keys with --rename OLD=NEW and --drop GLOB."
        if fitting and name not in fitting:
            fix = f"It fits {some(dict.fromkeys(fitting))}; pass that as --arch."
        raise InputError("\n".join([f"'{checkpoint.label}' does not fit {name}.", *lines, fix]))
    _require_ties_agree(checkpoint, wanted, name)
    _warn_of_unused(whole, checkpoint, name)
    return replace(checkpoint, tensors={key: stored for key, stored in given.items() if key in wanted})


def _takes_any_shape(key: str, tensor: torch.Tensor) -> bool:
    """Lazy layers and QAT observers learn their shapes from the checkpoint."""
    return nn.parameter.is_lazy(tensor) or is_fake_quantizer(key)


def _warn_of_unused(whole: Checkpoint, fitted: Checkpoint, name: str) -> None:
    inside = fitted.prefix.removeprefix(whole.prefix) if len(fitted.prefix) > len(whole.prefix) else ""
    if outside := [key for key in whole.tensors if not key.startswith(inside)]:
        warn(f"Left out {some(outside)}: outside the model's prefix '{inside}'.")
    if any(map(is_fake_quantizer, whole.tensors)) and not any(map(is_fake_quantizer, fitted.tensors)):
        warn(f"{name} has no fake quantizers, so only the float weights of this QAT checkpoint are used.")


def _require_ties_agree(checkpoint: Checkpoint, wanted: dict[str, torch.Tensor], name: str) -> None:
    first: dict[int, str] = {}
    for key, stored in checkpoint.tensors.items():
        other = first.setdefault(id(wanted[key]), key) if key in wanted else key
        twin = checkpoint.tensors[other]
        if identity(twin) != identity(stored) and not torch.equal(dense(twin), dense(stored)):
            raise InputError(f"{name} ties '{other}' to '{key}', but they differ in '{checkpoint.label}'.")
