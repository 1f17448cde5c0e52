"""Proving that the builder's float folder computes what its model does, before any weight is rounded.

Rounding would hide a fault that costs less KL than it does, so the two are held together at float tolerance.

A window or a change of rotary scaling shows only after thousands of tokens, which a large model takes many minutes to
read. But the earlier tokens reach a new one only through the cache. So both caches get the same random entries, and
only a few tokens run at each length.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from modeltool.backends.genai.builder import cannot_convert
from modeltool.backends.genai.decoder import DecoderRun
from modeltool.backends.genai.runner import GenaiGenerator
from modeltool.backends.torch.attention import CachedRun, attention_blocks, rotary_switches, windows
from modeltool.backends.torch.generator import TorchGenerator
from modeltool.load.data.passages import Passage
from modeltool.load.generative import GenaiModel
from modeltool.verify.generation.application import differences

_TOLERANCE = 1e-3  # of the scores' spread. Float32 leaves 4e-5 on SmolLM2-135M, with its 30 blocks.
_PROMPT_TOKENS = 64
_PIECES = (3, 1)  # tokens at each length. The runtime has one kernel for several tokens, and one for a single token.
_FAR, _BEYOND = 1024, 64  # a length that is always tried, and how far past a window or a change another one lies


def prove_conversion(built: GenaiModel, original: TorchGenerator, passage: Passage) -> None:
    """Raise an InputError unless the folder is the original."""
    if built.takes_sound:
        errors: Iterable[tuple[int, float]] = [(len(passage.tokens), _error_on_sound(built, original, passage))]
    elif difference := next(differences(original, built), None):
        raise cannot_convert(original.model, difference)
    else:
        errors = errors_by_length(built, original, passage.tokens)
    for length, error in errors:
        if not error <= _TOLERANCE:
            reason = f"after {length:,} tokens, its float graph's scores are {error:.2%} off the original's"
            raise cannot_convert(original.model, reason)


def _error_on_sound(built: GenaiModel, original: TorchGenerator, clip: Passage) -> float:
    """Both get the runtime's spectrogram, which differs at the ends of a clip. The verdict measures what that costs."""
    assert clip.sound is not None
    folder = GenaiGenerator(built)
    features = torch.from_numpy(folder.spectrogram(clip.sound)).to(original.device)
    wanted = original.forward(original.inputs(clip) | {"input_features": features})
    return _error(wanted.cpu().numpy(), folder.logits(clip))


def errors_by_length(built: GenaiModel, original: TorchGenerator, text: Sequence[int]) -> Iterator[tuple[int, float]]:
    """Lengths of text, up to beyond each window and change of scaling, and the graph's relative error at each."""
    graph, reference, random = DecoderRun(built), CachedRun(original), np.random.default_rng(0)
    prompt = np.resize(text, min(_PROMPT_TOKENS, original.context_length // 4)).tolist()
    length = len(prompt)
    yield length, _error(reference.logits(prompt), graph.logits(prompt, 0))
    real = {block: graph.entries(block) for block in attention_blocks(original)}
    for end in _lengths(original):
        missing = end - sum(_PIECES) - length
        if missing < 0:
            continue
        for block, (keys, values) in real.items():
            # Attention averages the values. At this size the average is as large as a real one, so each entry counts.
            entries = _like(keys, missing, random), _like(values, missing, random) * end**0.5
            graph.extend(block, *entries)
            reference.extend(block, *entries)
        length += missing
        for count in _PIECES:
            tokens = random.choice(prompt, count).tolist()
            yield length + count, _error(reference.logits(tokens), graph.logits(tokens, length))
            length += count


def _lengths(original: TorchGenerator) -> list[int]:
    limits = {*filter(None, windows(original)), *rotary_switches(original)}
    lengths = {_FAR, *limits, *(limit + _BEYOND for limit in limits)}
    return sorted({min(length, original.context_length) for length in lengths})


def _like(entries: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Random entries for a cache, as large in each channel as the real ones."""
    _, heads, _, channels = entries.shape
    return random.standard_normal((1, heads, count, channels), np.float32) * entries.std(axis=2, keepdims=True)


def _error(wanted: np.ndarray, found: np.ndarray) -> float:
    """Relative to the spread of the scores. A shift of all of a token's scores changes nothing, and does not count."""
    return float(np.sqrt((found - wanted).var(axis=-1).mean() / wanted.var(axis=-1).mean()))
