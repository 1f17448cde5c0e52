"""The speed of generative models, from interleaved runs."""

import time
from collections.abc import Sequence

import numpy as np

from modeltool.backends.genai.runner import GenaiGenerator
from modeltool.load.data.passages import WHISPER_RATE, Passage

PROMPT_TOKENS, NEW_TOKENS = 64, 32


def token_times(generators: Sequence[GenaiGenerator], seconds: float, least_rounds: int = 3) -> np.ndarray:
    """Milliseconds for each new token, as rounds × generators × tokens. The first includes the prompt, or the sound."""
    rounds: list[list[np.ndarray]] = []
    for generator in generators:  # the first run allocates
        times_of(generator)
    deadline = time.perf_counter() + seconds
    while len(rounds) < least_rounds or time.perf_counter() < deadline:
        rounds.append([times_of(generator) for generator in generators])
    return np.array(rounds)


def times_of(generator: GenaiGenerator) -> np.ndarray:
    prompt = Passage(tuple(range(10, 10 + min(PROMPT_TOKENS, generator.context_length // 2))))
    if generator.model.takes_sound:
        prompt = Passage(sound=np.zeros(WHISPER_RATE, np.float32))
    clock = [time.perf_counter(), *(time.perf_counter() for _ in generator.steps(prompt, NEW_TOKENS, exactly=True))]
    return 1000 * np.diff(clock)
