"""How a transformers language model attends: its windows, its rotary tables and its cache.

Configs say these things in many ways, so they are read from what the model hands to its blocks.
"""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from modeltool.backends.torch.generator import TorchGenerator


def attention_blocks(original: TorchGenerator) -> dict[int, nn.Module]:
    """The blocks that attend, by their index. A hybrid model also has others."""
    return {at: block for at, block in enumerate(original.blocks) if hasattr(block, "self_attn")}


class CachedRun:
    """One text, which the model reads piece by piece."""

    def __init__(self, original: TorchGenerator) -> None:
        from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

        self._original = original
        self._cache: Any = DynamicCache(config=original.module.config)
        # With every entry kept, only the model's mask makes a window, as it does without a cache.
        for at, layer in enumerate(self._cache.layers):
            if isinstance(layer, DynamicSlidingWindowLayer):
                self._cache.layers[at] = DynamicLayer()
        # The length is asked of layer 0, which in a hybrid model has no keys, and so does not count those of `extend`.
        self._cache.get_seq_length = partial(_length, self._cache.layers[min(attention_blocks(original))])
        takes = inspect.signature(original.module.forward).parameters  # transformers 5 has had both names
        self.inputs = {"cache" if "cache" in takes else "past_key_values": self._cache, "use_cache": True}

    @torch.no_grad()
    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        given = torch.tensor([tokens], device=self._original.device)
        return self._original.forward({"input_ids": given} | self.inputs).cpu().numpy()

    def extend(self, block: int, keys: np.ndarray, values: np.ndarray) -> None:
        """Append entries of 1 × heads × tokens × channels to a block's cache."""
        self._cache.update(*(torch.from_numpy(part).to(self._original.device) for part in (keys, values)), block)


def _length(layer: Any, *_: object, **__: object) -> int:
    return layer.get_seq_length()


@torch.no_grad()
def _given_to_blocks(original: TorchGenerator, inputs: dict[str, Any]) -> list[dict[str, Any]]:
    """The keyword arguments of each block that attends, for one token. No block runs, so any length is cheap."""
    given: dict[int, dict[str, Any]] = {}

    def note(at: int, hidden: torch.Tensor, *_: object, **arguments: Any) -> torch.Tensor:
        given[at] = arguments
        return hidden

    with ExitStack() as stand_ins:
        for at, block in enumerate(original.blocks):
            stand_ins.enter_context(patch.object(block, "forward", partial(note, at)))
        original.forward({"input_ids": torch.zeros((1, 1), dtype=torch.int64, device=original.device)} | inputs)
    return [given[at] for at in attention_blocks(original)]


def windows(original: TorchGenerator) -> list[int | None]:
    """How many tokens each block that attends sees, the newest included. None stands for the whole context."""
    run, earlier = CachedRun(original), np.zeros((1, 1, original.context_length - 1, 1), np.float32)
    for block in attention_blocks(original):
        run.extend(block, earlier, earlier)
    found: list[int | None] = []
    for arguments in _given_to_blocks(original, run.inputs):
        mask, seen = arguments["attention_mask"], original.context_length
        if mask is not None:
            seen = int(mask.sum() if mask.dtype == torch.bool else (mask == 0).sum())
        found.append(seen if seen < original.context_length else None)
    return found


def rotary_tables(original: TorchGenerator, length: int) -> list[Sequence[torch.Tensor]]:
    """The cosines and sines of each block that attends, as 1 × positions × channels, in a text of this length."""
    positions = torch.arange(length, device=original.device)[None]
    ready_mask = torch.zeros((1, 1, 1, 1), device=original.device)  # the model would make one of length × length
    given = _given_to_blocks(original, {"position_ids": positions, "attention_mask": ready_mask})
    return [arguments["position_embeddings"] for arguments in given]


def rotary_switches(original: TorchGenerator) -> list[int]:
    """The lengths beyond which the model turns all its positions at other rates, as with LongRoPE."""
    rotation = getattr(original.module.config, "rope_parameters", None) or {}
    kinds = [rotation, *(nested for nested in rotation.values() if isinstance(nested, dict))]
    return [kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"]
