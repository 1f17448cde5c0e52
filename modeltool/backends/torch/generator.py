"""A transformers model that generates text, run in float32 while its blocks stay on the CPU in their stored type."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from modeltool.core.devices import float32_precision, torch_device
from modeltool.core.spec import InputSpec
from modeltool.core.usercode import user_code
from modeltool.load.data.passages import WHISPER_RATE, Passage, fitting_prompt
from modeltool.load.data.processors import feature_extractor
from modeltool.load.generative import PretrainedModel, tokenizer_of
from modeltool.load.libraries.transformers import load_generative
from modeltool.load.offline import offline_transformers

_GROUP = 8  # rows; the parts of a fused matrix start at multiples of this
_COLUMNS = 256


class _Widened(nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.like = torch.empty(0, dtype=torch.float32, device=device)

    def forward(self, stored: torch.Tensor) -> torch.Tensor:
        return stored.to(self.like)


class TorchGenerator:
    def __init__(self, model: PretrainedModel, device: str) -> None:
        from transformers.modeling_layers import GradientCheckpointingLayer

        self.model, self.backend, self.device = model, f"torch:{device}", torch_device(device)
        self.module, self.tokenizer = load_generative(model.path, model.config), tokenizer_of(model)
        self._extractor: Any = (
            feature_extractor(InputSpec(tokenizer_folder=str(model.path))) if model.takes_sound else None
        )
        self.context_length = model.context_length
        self.blocks = [part for part in self.module.modules() if isinstance(part, GradientCheckpointingLayer)]
        self.embedding, self.head = (
            self.module.get_decoder().get_input_embeddings(),
            self.module.get_output_embeddings(),
        )
        parts = self.module.named_modules()
        self.layers: dict[str, Any] = {
            name: part for name, part in parts if isinstance(part, nn.Linear) or part is self.embedding
        }
        if hasattr(self.embedding, "scalar_embed_scale"):  # Gemma's, which loading rounds to the weights' type
            self.embedding.embed_scale = torch.tensor(self.embedding.scalar_embed_scale)
        in_blocks = {part for block in self.blocks for part in block.modules()}
        for part in list(self.module.modules()):
            for name, tensor in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]:
                if part in in_blocks and tensor.is_floating_point():
                    parametrize.register_parametrization(part, name, _Widened(self.device), unsafe=True)
                else:
                    tensor.data = tensor.data.to(self.device, torch.float32 if tensor.is_floating_point() else None)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _features(self, clip: Passage) -> torch.Tensor:
        return self._extractor(clip.sound, sampling_rate=WHISPER_RATE, return_tensors="pt").input_features.to(
            self.device
        )

    def inputs(self, passage: Passage) -> dict[str, Any]:
        tokens = torch.tensor([passage.tokens], device=self.device)
        if passage.sound is None:
            return {"input_ids": tokens}
        return {"input_features": self._features(passage), "decoder_input_ids": tokens}

    def forward(self, inputs: dict[str, Any]) -> torch.Tensor:
        with float32_precision():
            return self.module(**{"use_cache": False} | inputs).logits[0]

    @torch.no_grad()
    def logits(self, passage: Passage, last: int | None = None) -> np.ndarray:
        """The scores after each token, or after the `last` ones. No cache is used."""
        return self.forward(self.inputs(passage) | ({"logits_to_keep": last} if last else {})).cpu().numpy()

    def hear(self, clip: Passage) -> tuple[int, ...]:
        """Whisper's tokens for a clip, from the start of the prompt."""
        with offline_transformers(), float32_precision():
            found = self.module.generate(self._features(clip), return_dict_in_generate=True, use_cache=True)
        return tuple(found["sequences"][0].tolist()[: self.context_length - 1])

    def answer(self, text: str, most: int) -> str:
        """The greedy reply to a user's message, or from a model with no chat template, the text's continuation."""
        prompt = fitting_prompt(self.tokenizer, text, self.context_length)
        most = min(most, self.context_length - len(prompt))
        with offline_transformers(), float32_precision(), user_code(f"Generating with '{self.model.label}'"):
            tokens = torch.tensor([prompt], device=self.device)
            mask = torch.ones_like(tokens)
            found = self.module.generate(tokens, attention_mask=mask, max_new_tokens=most, do_sample=False, num_beams=1)
        repeats_prompt = not self.module.config.is_encoder_decoder
        return self.decode(found[0, len(prompt) if repeats_prompt else 0 :].tolist())

    def rotary_frequencies(self) -> list[np.ndarray]:
        buffers = self.module.named_buffers()
        return [buffer.cpu().double().numpy() for name, buffer in buffers if name.endswith("inv_freq")]

    @cached_property
    def _signatures(self) -> dict[str, torch.Tensor]:
        is_tied = self.embedding.weight is self.head.weight
        own = ((name, layer) for name, layer in self.layers.items() if not (is_tied and layer is self.embedding))
        return {name: _signatures(layer.weight) for name, layer in own}

    def source(self, matrix: np.ndarray) -> tuple[str, int, np.ndarray]:
        """The layer whose weights are likest a matrix of outputs × inputs, the row where they start, and those rows.

        A graph's names differ from tool to tool, so the weights themselves are compared.
        """
        probe = _signatures(torch.tensor(matrix[:_GROUP]))[0]
        likest = {name: (rows @ probe).max(0) for name, rows in self._signatures.items()}
        name = max(likest, key=lambda name: likest[name].values)
        row = int(likest[name].indices) * _GROUP
        return name, row, self.layers[name].weight[row : row + len(matrix)].cpu().numpy()


def _signatures(weight: torch.Tensor) -> torch.Tensor:
    """A short unit vector for each group of rows."""
    corner = nn.functional.pad(weight[:, :_COLUMNS], (0, max(0, _COLUMNS - weight.shape[1]), 0, -len(weight) % _GROUP))
    return nn.functional.normalize(corner.unflatten(0, (-1, _GROUP)).sum(1)).cpu()
