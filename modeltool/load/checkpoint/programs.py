"""TorchScript and torch.export (.pt2) archives: models that run and export, and cannot be edited."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from modeltool.core.errors import InputError
from modeltool.core.files import existing
from modeltool.core.formats import sniff
from modeltool.core.usercode import user_code
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.example import with_example
from modeltool.load.checkpoint.read import from_module
from modeltool.options.groups import ModelOptions


def _torchscript(file: Any) -> tuple[Any, list[torch.Tensor]]:
    return torch.jit.load(file, map_location="cpu").eval(), []


def _exported(file: Any) -> tuple[Any, list[torch.Tensor]]:
    program = torch.export.load(file)
    module = program.module()
    vars(module).update(eval=lambda: module, train=lambda mode=True: module)  # its mode was fixed when it was made
    return module, [leaf for leaf in tree_leaves(program.example_inputs) if isinstance(leaf, torch.Tensor)]


# By format: how to load the module, with the inputs that it was made from.
_LOADERS: dict[str, Callable[[Any], tuple[Any, list[torch.Tensor]]]] = {"torchscript": _torchscript, "pt2": _exported}


def open_program(source: Any, options: ModelOptions) -> TorchModel:
    path = existing(source, "The model")
    kind = sniff(path)
    if not options.trust_pickle:
        raise InputError(
            f"'{path}' is a TorchScript or torch.export archive, and loading it can run code from the file. "
            "If you trust the file, pass --trust-pickle."
        )
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    with user_code(f"Loading '{path}'"), warnings.catch_warnings(), path.open("rb") as file:
        warnings.simplefilter("ignore")
        module, example = _LOADERS[kind](file)
    model = TorchModel(module, replace(from_module(module), label=str(path), path=path, format=kind, module=None))
    return with_example(model, example) if example else model
