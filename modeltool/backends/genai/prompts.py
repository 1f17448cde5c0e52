"""From a user's text to tokens, as an application of onnxruntime-genai does it with the folder alone."""

import json

from modeltool.backends.genai.library import blamed_on, library
from modeltool.load.generative import GenaiModel, tokenizer_of

# Plain enough that every sound tokenizer must cut them exactly as the original does.
USUAL_PROMPTS = ("hello", "What is the capital of France?")


class Prompter:
    def __init__(self, model: GenaiModel) -> None:
        self._model, self._is_chat = model, bool(tokenizer_of(model).chat_template)
        with blamed_on(model):
            self._tokenizer = library().Tokenizer(str(model.path))
            # A chat template writes the special tokens itself.
            self._tokenizer.update_options(add_special_tokens="false" if self._is_chat else "true")

    def __call__(self, text: str) -> list[int]:
        """A user's message in the chat template, or for a model that has none, a text to continue."""
        with blamed_on(self._model):
            if self._is_chat:
                text = self._tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": text}]))
            return self._tokenizer.encode(text).tolist()
