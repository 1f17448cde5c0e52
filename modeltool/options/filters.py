"""Applying a `Filter` to named tensors."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod

from modeltool.core.errors import InputError
from modeltool.options.groups import Filter

_AUXILIARY = re.compile(r"(^|\.)(aux(\d*|logits|_\w+|iliary\w*))(\.|$)", re.IGNORECASE)
_NO_DECAY = re.compile(r"(^|\.)(pos_embed(ding)?|(cls|class|dist|reg)_token|relative_position_bias_table)$")


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    dtype: str
    module_types: tuple[str, ...] = ()  # the owner's class, then its bases
    is_buffer: bool = False
    is_bn: bool = False
    trainable: bool = True

    @property
    def layer(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def is_bias(self) -> bool:
        return re.fullmatch(r"(\w+_)?bias(_(ih|hh)_l\d+\w*)?", self.name.rpartition(".")[2]) is not None

    @property
    def decays(self) -> bool:
        return len(self.shape) > 1 and not self.is_bias and not _NO_DECAY.search(self.name)


def names_match(name: str, patterns: tuple[str, ...]) -> bool:
    """A glob matches the whole name, or the name of a module above it."""
    return any(
        name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*") for pattern in patterns
    )


def matches(chosen: Filter, tensor: TensorInfo) -> bool:
    count = prod(tensor.shape)
    types = [name.lower() for name in tensor.module_types]
    conditions = (
        not chosen.name or names_match(tensor.name, chosen.name),
        not names_match(tensor.name, chosen.exclude),
        chosen.regex is None or _regex_matches(chosen.regex, tensor),
        not chosen.module_type
        or any(fnmatchcase(name, pattern.lower()) for name in types for pattern in chosen.module_type),
        chosen.bias in (None, tensor.is_bias),
        chosen.bn in (None, tensor.is_bn),
        not chosen.ndim or len(tensor.shape) in chosen.ndim,
        chosen.min_numel is None or count >= chosen.min_numel,
        chosen.max_numel is None or count <= chosen.max_numel,
        not chosen.dtype or tensor.dtype in chosen.dtype,
        chosen.trainable is None or (not tensor.is_buffer and chosen.trainable == tensor.trainable),
        "decay" not in chosen.preset or (not tensor.is_buffer and tensor.decays),
        "no-decay" not in chosen.preset or (not tensor.is_buffer and not tensor.decays),
        "no-aux" not in chosen.preset or not _AUXILIARY.search(tensor.name),
    )
    return all(conditions)


def _regex_matches(pattern: str, tensor: TensorInfo) -> bool:
    try:
        return bool(re.search(pattern, tensor.name) or re.search(pattern, tensor.layer))
    except re.error as error:
        raise InputError(f"'{pattern}' is no regular expression: {error}. For a glob, use --name.") from error
