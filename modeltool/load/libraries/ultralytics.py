"""Ultralytics' YOLO checkpoints.

Such a file is a pickled module that carries the layer list it was built from. The list is checked to hold only known
layers and plain numbers, and the user's installed `ultralytics` builds it again, so nothing in the file runs.
"""

import contextlib
import copy
import io
import logging
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from PIL import Image
from torch import nn

from modeltool.core.errors import InputError, some
from modeltool.core.manifest import Architecture, Manifest
from modeltool.core.provenance import Source
from modeltool.core.spec import InputSpec, TensorSpec
from modeltool.core.yolo import TASKS, yolo_preprocess
from modeltool.load.checkpoint.files.pickled import saved_layer
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.libraries.family import Args, Family, installed

_HOME = "ultralytics.nn.tasks"
_TASK_OF = {name: task for task, name in TASKS.items()}
# The settings that the builder reads, each with its largest value. Those that multiply the work are held low.
_NUMBERS = {"nc": 2**17, "channels": 2**10, "reg_max": 2**8, "kpt_shape": 2**10, "depth_multiple": 8,
            "width_multiple": 8, "end2end": 1, "inplace": 1, "fused": 1, "one_to_one": 1, "single_cls": 1}  # fmt: skip
_OTHERS = ("backbone", "head", "scale", "scales", "activation")
_TORCH_LAYERS = ("Upsample", "MaxPool2d", "ZeroPad2d", "ConvTranspose2d", "BatchNorm2d", "Identity")
_WORDS = ("nc", "kpt_shape", "None", "True", "False", "nearest", "bilinear")
_MOST_LAYERS, _MOST_REPEATS, _LARGEST = 512, 64, 2**17


@contextlib.contextmanager
def _library() -> Iterator[Any]:
    """Import Ultralytics, and keep it from printing to stdout, where our JSON goes.

    It also replaces Pillow's `open` with one that installs a package when an image is damaged, so that is put back.
    """
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), mock.patch.object(Image, "open", Image.open):
            yield installed(_HOME, "ultralytics")
    finally:
        logging.disable(level)


def _build(task: str, args: dict[str, Any]) -> nn.Module:
    if task not in TASKS or "backbone" not in args:
        raise InputError(f"yolo:{task} is read from an Ultralytics checkpoint, for {some(TASKS)}. Leave out --arch.")
    with _library() as tasks:
        module = getattr(tasks, TASKS[task])(copy.deepcopy(args), ch=args.get("channels", 3), verbose=False)
        if args.get("one_to_one"):  # fusing keeps only the head that is in use
            module.end2end = True
        return module.eval().fuse(verbose=False) if args.get("fused") else module


def _deploy(module: Any) -> None:
    """Return only the decoded predictions, and compute the anchors anew instead of caching them."""
    head = module.model[-1]
    head.export, head.format, head.dynamic = True, "onnx", True


def _are_numbers(value: Any, largest: float, words: tuple[str, ...] = ()) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= _MOST_LAYERS and all(_are_numbers(item, largest, words) for item in value)
    if isinstance(value, str):
        return value in words
    return value is None or (isinstance(value, int | float) and abs(value) <= largest)


def _is_known_layer(row: Any) -> bool:
    if not isinstance(row, list | tuple) or len(row) != 4 or not isinstance(row[2], str):
        return False
    sources, repeats, name, args = row
    with _library() as tasks:
        layer = getattr(tasks, name, None)
    is_own = (
        isinstance(layer, type)
        and issubclass(layer, nn.Module)
        and layer.__module__.startswith("ultralytics.nn.modules")
    )
    # A layer that takes a model's name, as TorchVision does, fails on its words.
    is_plain = _are_numbers([sources, args], _LARGEST, _WORDS) and _are_numbers(repeats, _MOST_REPEATS)
    return is_plain and (is_own or name in [f"nn.{layer}" for layer in _TORCH_LAYERS])


def _unsafe(args: Args) -> str | None:
    for key, value in args.items():
        if key in ("backbone", "head"):
            if not isinstance(value, list) or len(value) > _MOST_LAYERS:
                return key
            if odd := [row for row in value if not _is_known_layer(row)]:
                return f"{key}: {odd[0]!s:.80}"
        elif not _is_safe_setting(key, value):
            return key
    return None


def _is_safe_setting(key: str, value: Any) -> bool:
    if key == "activation":  # Ultralytics passes this text to eval()
        match = re.fullmatch(r"(?:torch\.)?nn\.(\w+)\((?:\d*\.?\d*|inplace=True)\)", str(value))
        return match is not None and match[1] in nn.modules.activation.__all__
    if key == "scales":
        rows = list(value.values()) if isinstance(value, dict) else [None]
        return all(isinstance(row, list) and _are_numbers(row[:2], 8) and _are_numbers(row, _LARGEST) for row in rows)
    if key == "scale":
        return re.fullmatch(r"\w{0,8}", str(value)) is not None
    return key in _NUMBERS and _are_numbers(value, _NUMBERS[key])


def _describe(checkpoint: Checkpoint, _: Args) -> Manifest | None:
    root = checkpoint.outline.get("")
    if root is None or root.origin != f"{_HOME}.{root.class_name}" or root.class_name not in _TASK_OF:
        return None
    config, names, task = root.attributes.get("yaml"), root.attributes.get("names"), _TASK_OF[root.class_name]
    if not isinstance(config, dict):
        return None
    args = {key: config[key] for key in (*_NUMBERS, *_OTHERS) if config.get(key) is not None}
    args.setdefault("channels", config.get("ch", 3))
    if not any(name.endswith(".bn.running_var") for name in checkpoint.tensors):
        args["fused"] = True
        args["one_to_one"] = any(".one2one_cv2." in name for name in checkpoint.tensors)
    if checkpoint.notes.settings.get("single_cls"):
        args["single_cls"] = True
    classes = list(names.values()) if isinstance(names, dict) else names if isinstance(names, list) else ()
    size = checkpoint.notes.settings.get("imgsz")
    sides: list[Any] = list(size) if isinstance(size, list | tuple) else [size]
    is_stated = bool(sides) and all(isinstance(side, int) and 0 < side <= 2**14 for side in sides)
    side = max(sides) if is_stated else 224 if task == "classify" else 640
    origin = "the checkpoint's training settings" if is_stated else "Ultralytics' defaults"
    if task != "classify":
        strides: Any = root.attributes.get("stride")
        stride = max(32, int(strides.max())) if hasattr(strides, "max") else 32
        side = -(-side // stride) * stride
    preprocess = yolo_preprocess(task, (side, side), origin, Source.STATED if is_stated else Source.ASSUMED)
    tensors = (TensorSpec("images", (1, args["channels"], side, side)),)
    return Manifest(
        (Architecture(f"yolo:{task}", args),), InputSpec(tensors, preprocess, tuple(map(str, classes)) or None)
    )


def _preferred_key(states: Args) -> str | None:
    average = saved_layer(states.get("ema"))
    return "ema" if average is not None and average.origin.startswith(_HOME) else None


FAMILY = Family("yolo", _build, _unsafe, describe=_describe, preferred_key=_preferred_key, deploy=_deploy)
