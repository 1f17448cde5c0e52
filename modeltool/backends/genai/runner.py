"""Running a folder in onnxruntime-genai, as an application does."""

import io
import json
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from modeltool.backends.base import Runtime
from modeltool.backends.genai.library import blamed_on, library
from modeltool.core.cpu import this_cpu
from modeltool.load.data.passages import WHISPER_RATE, Passage, fitting_prompt
from modeltool.load.generative import GenaiModel, tokenizer_of

_MULTILINGUAL_VOCABULARY = 51865  # Whisper's own test


class GenaiGenerator:
    backend = "genai:cpu"

    def __init__(self, model: GenaiModel, threads: int | None = None) -> None:
        self.model, self._genai = model, library()
        with blamed_on(self.model):
            config = self._genai.Config(str(model.path))
            config.clear_providers()
            # Left alone, the runtime starts a thread for each core of the machine, also where the process has fewer.
            options = {"session_options": {"intra_op_num_threads": threads or this_cpu().cores}}
            parts = {part: options for part in ("encoder", "decoder") if part in model.config}
            config.overlay(json.dumps({"model": parts}))
            self._model = self._genai.Model(config)
            self._tokenizer = self._genai.Tokenizer(self._model)
        self.context_length = model.context_length

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(np.array(tokens, np.int32))

    def _start(self, tokens: Sequence[int], sound: np.ndarray | None, length: int, least: int = 0) -> Any:
        """A greedy generator that has taken the prompt. Sound takes the place of the first token."""
        settings = self._genai.GeneratorParams(self._model)
        window = self.model.config["decoder"].get("sliding_window", {}).get("window_size", 0)  # a cache must hold it
        length = min(max(length, window), self.context_length)
        least = min(max(least, settings.get_search_options()["min_length"]), length)
        settings.set_search_options(
            do_sample=False, num_beams=1, num_return_sequences=1, max_length=length, min_length=least
        )
        generator = self._genai.Generator(self._model, settings)
        if sound is not None:
            generator.set_inputs(self._processed(sound))
        else:
            generator.append_tokens(np.array(tokens, np.int32))
        return generator

    def _processed(self, sound: np.ndarray) -> Any:
        import soundfile

        soundfile.write(file := io.BytesIO(), sound, WHISPER_RATE, "FLOAT", format="WAV")
        audio, processor = self._genai.Audios.open_bytes(file.getvalue()), self._model.create_multimodal_processor()
        return processor(["<|startoftranscript|>"], audios=audio)

    def spectrogram(self, sound: np.ndarray) -> np.ndarray:
        with blamed_on(self.model):
            inputs = self._processed(sound)
            return inputs["audio_features"].as_numpy().copy()

    def logits(self, passage: Passage, last: int | None = None) -> np.ndarray:
        """The scores after each token. With `last`, only those of the last tokens, fed one by one through the cache."""
        tokens = passage.tokens
        prompt = 1 if passage.sound is not None else len(tokens) - (last or 1) + 1
        with blamed_on(self.model):
            generator = self._start(tokens[:prompt], passage.sound, len(tokens) + 1)
            if last is None and passage.sound is None:
                logits = generator.get_output("logits")[0].astype(np.float32, copy=False)
                # Some graphs score only the last token.
                return logits if len(logits) == len(tokens) else self.logits(passage, len(tokens))
            steps = [generator.get_logits().ravel()]
            for token in tokens[prompt:]:
                generator.append_tokens(np.array([token], np.int32))
                steps.append(generator.get_logits().ravel())
        return np.stack(steps)

    def steps(self, prompt: Passage, most: int, exactly: bool = False) -> Iterator[Any]:
        """Append the likeliest token again and again, and give the generator. With `exactly`, it does not end early."""
        is_multilingual = self.model.config["vocab_size"] >= _MULTILINGUAL_VOCABULARY
        length = most + (len(prompt.tokens) if prompt.sound is None else 4 if is_multilingual else 2)
        with blamed_on(self.model):
            generator = self._start(prompt.tokens, prompt.sound, length, length if exactly else 0)
            if prompt.sound is not None:  # Whisper's prompt: the language that it finds likeliest, and the task
                names = ("en", "translate", "transcribe", "notimestamps")
                first, end, *task = (self._tokenizer.to_token_id(f"<|{name}|>") for name in names)
                language = first + generator.get_logits().ravel()[first:end].argmax()
                generator.append_tokens(np.array([language, *task] if is_multilingual else task[1:], np.int32))
            while not generator.is_done() and generator.token_count() < length:
                generator.generate_next_token()
                yield generator

    def _completed(self, prompt: Passage, most: int) -> tuple[int, ...]:
        *_, generator = self.steps(prompt, most)
        return tuple(generator.get_sequence(0).tolist())

    def hear(self, clip: Passage) -> tuple[int, ...]:
        """Whisper's tokens for a clip, from the start of the prompt."""
        return self._completed(clip, self.context_length - 5)

    def continuation(self, prompt: tuple[int, ...], most: int) -> tuple[int, ...]:
        return self._completed(Passage(prompt), most)[len(prompt) :]

    def answer(self, text: str, most: int) -> str:
        """The reply to a user's message, or from a model with no chat template, the text's continuation."""
        tokens = fitting_prompt(tokenizer_of(self.model), text, self.context_length)
        return self.decode(self.continuation(tokens, most))


GENAI = Runtime(
    devices=("cpu",),
    formats=("genai",),
    start=lambda device: library(),
    open=lambda model, device, tf32=False, threads=None: cast(Any, GenaiGenerator(model, threads)),
)
