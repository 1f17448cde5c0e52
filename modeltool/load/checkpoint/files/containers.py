"""From a file in any supported format to the Python object that it holds."""

import json
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from modeltool.core.errors import InputError, brief, some
from modeltool.core.files import existing, is_scratch
from modeltool.core.formats import cut_off, sniff
from modeltool.core.limits import MAX_PICKLE_BYTES, MAX_TENSORS, check_limit
from modeltool.load.checkpoint.files.unpickle import load_pickle

_PROGRAMS = {
    "torchscript": ("a TorchScript archive", "torch.jit.load(path).state_dict()"),
    "pt2": ("a torch.export (.pt2) archive", "torch.export.load(path).state_dict"),
}


def read_container(path: Path, trust_pickle: bool) -> tuple[str, Any]:
    kind = sniff(path)
    if kind == "folder":
        return read_container(_weights_in(path), trust_pickle)
    if kind == "onnx":
        raise InputError(f"'{path}' is an ONNX file, and this needs a PyTorch checkpoint.")
    if kind == "tflite":
        raise InputError(
            f"'{path}' is a LiteRT file, which can only be run and inspected. Pass the model it came from."
        )
    if kind in _PROGRAMS:
        what, weights = _PROGRAMS[kind]
        raise InputError(
            f"'{path}' is {what}, whose layers cannot be edited. Pass the checkpoint that "
            f"it was made from, or save {weights} with torch.save and pass that with --arch."
        )
    if kind == "shard-index":
        return _read_shards(path, trust_pickle)
    if kind == "safetensors":
        return kind, _read_safetensors(path)
    # A scratch file goes while its tensors are still in use, and Windows removes no mapped file.
    may_map = kind == "torch-zip" and _is_stored(path) and not is_scratch(path)
    try:
        return kind, load_pickle(path, mmap=may_map, trust=trust_pickle)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"'{path}' needs code that cannot be imported ({brief(error)}). Put it on PYTHONPATH."
        ) from error
    except Exception as error:  # a damaged pickle can fail with any exception at all
        raise InputError(f"{cut_off(path)} ({brief(error, 160)})") from error


def _is_stored(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())


def _weights_in(folder: Path) -> Path:
    for patterns in (("*.safetensors.index.json",), ("model.safetensors",), ("*.safetensors",),
                     ("*.bin.index.json",), ("pytorch_model.bin",), ("*.pth", "*.pt", "*.ckpt")):  # fmt: skip
        found = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"'{folder}' holds several models: {some(p.name for p in found)}. Name one.")
    if (folder / "genai_config.json").exists():
        raise InputError(f"'{folder}' is for onnxruntime-genai. Only compare, eval, bench, predict and run take that.")
    raise InputError(f"The folder '{folder}' holds no safetensors or PyTorch weights. Name the model file.")


def _read_safetensors(path: Path) -> Any:
    try:
        with safe_open(path, framework="pt") as file:
            names = file.offset_keys()
            check_limit(len(names), MAX_TENSORS, "tensors", path)
            state: Any = OrderedDict((name, file.get_tensor(name)) for name in names)
            state._metadata = {"": file.metadata() or {}}
    except SafetensorError as error:
        raise InputError(f"{cut_off(path)} ({brief(error, 160)})") from error
    return state


def _read_shards(index: Path, trust_pickle: bool) -> tuple[str, Any]:
    check_limit(index.stat().st_size, MAX_PICKLE_BYTES, "bytes of JSON", index)
    try:
        files = {name: Path(file).name for name, file in json.loads(index.read_bytes())["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"'{index}' is JSON, not a model. Pass the weights file or its folder.") from None
    found: dict[str, Any] = {}
    kind = ""
    for file in sorted(set(files.values())):
        shard = existing(index.parent / file, "The shard")
        if sniff(shard) in ("shard-index", "folder"):
            raise InputError(f"'{index}' lists '{file}', which holds no weights.")
        kind, state = read_container(shard, trust_pickle)
        found.update(state)
    if missing := files.keys() - found.keys():
        raise InputError(f"The shards of '{index}' lack {some(sorted(missing))}. Download them again.")
    return f"sharded {kind}", {name: found[name] for name in files}
