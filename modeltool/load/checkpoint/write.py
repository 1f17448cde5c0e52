"""Writing a checkpoint: a plain state dict, with the manifest where `load_state_dict` ignores it."""

import errno
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from modeltool.core.errors import brief
from modeltool.core.files import staged
from modeltool.core.manifest import MANIFEST_KEY
from modeltool.load.checkpoint.packed import Packed
from modeltool.load.checkpoint.read import Checkpoint


def save(checkpoint: Checkpoint, output: Path) -> None:
    state: Any = OrderedDict()
    for name, stored in checkpoint.tensors.items():
        # Codes get keys of their own, so a plain load_state_dict fails instead of taking them as weights.
        if isinstance(stored, Packed):
            state.update({f"{name}.{part}": tensor for part, tensor in stored.parts.items()})
        else:
            state[name] = stored
    if output.suffix != ".safetensors":
        state.update(checkpoint.extra_state)
    layouts = {name: stored.layout for name, stored in checkpoint.tensors.items() if isinstance(stored, Packed)}
    text = replace(checkpoint.manifest, packed=layouts).to_json()
    state._metadata = OrderedDict(checkpoint.module_metadata)
    state._metadata[""] = {**state._metadata.get("", {}), MANIFEST_KEY: text}
    with staged(output) as scratch:
        try:
            if output.suffix == ".safetensors":
                scratch.touch()
                mode = scratch.stat().st_mode  # safetensors would leave the file readable by its owner alone
                save_file(_unshared(state), scratch, {"format": "pt", MANIFEST_KEY: text})
                scratch.chmod(mode)
            else:
                with scratch.open("wb") as file:  # given a path, torch would put its name in the archive
                    torch.save(state, file)
        except (RuntimeError, SafetensorError) as error:  # how both writers report a failed write
            cause = error.__context__
            raise (cause if isinstance(cause, OSError) else OSError(errno.EIO, brief(error))) from error


def _unshared(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copy the tensors that share memory with an earlier one, which safetensors cannot express."""
    seen: set[int] = set()
    result = {}
    for name, tensor in state.items():
        address = tensor.untyped_storage().data_ptr()
        result[name] = (tensor.clone() if address in seen else tensor).contiguous()
        seen.add(address)
    return result
