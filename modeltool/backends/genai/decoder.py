"""A language model's graph in ONNX Runtime alone, where its cache can be read and written."""

from collections.abc import Sequence

import numpy as np

from modeltool.backends.onnxruntime.session import open_session
from modeltool.core.errors import InputError
from modeltool.load.generative import GenaiModel


class DecoderRun:
    """One text, which the graph reads piece by piece."""

    def __init__(self, model: GenaiModel) -> None:
        (file,), decoder = model.graphs, model.config["decoder"]
        # Unless they are packed for speed, the weights stay mapped from their file and need no memory of their own.
        unpacked = {"session.disable_prepacking": "1"}
        self._session = open_session(file, model.label, arena=False, settings=unpacked, is_brief=True)
        self._label = model.label
        self._takes = {given.name: given.shape for given in self._session.get_inputs()}
        self._keys, self._values = (decoder["inputs"][f"past_{part}_names"] for part in ("key", "value"))
        self._next_from = {
            past % layer: decoder["outputs"][kind.replace("past", "present")] % layer
            for kind, past in decoder["inputs"].items()
            for layer in range(decoder["num_hidden_layers"])
            if kind.startswith("past_") and past % layer in self._takes
        }
        sizes = {"batch_size": 1, "past_sequence_length": 0, "kv_cache_dim": decoder["head_size"]}
        self._state = {
            name: np.zeros([sizes.get(size, size) for size in self._takes[name]], np.float32)
            for name in self._next_from
        }

    def logits(self, tokens: Sequence[int], start: int) -> np.ndarray:
        """The scores after each of the tokens, which follow `start` earlier ones."""
        end = start + len(tokens)
        rows = {"input_ids": tokens, "attention_mask": np.ones(end), "position_ids": np.arange(start, end)}
        feed = {name: np.array([row], np.int64) for name, row in rows.items() if name in self._takes}
        try:
            logits, *state = self._session.run(["logits", *self._next_from.values()], feed | self._state)
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            reason = str(error).rpartition("Status Message: ")[2].strip()
            raise InputError(f"ONNX Runtime cannot run the builder's graph of '{self._label}': {reason}") from error
        self._state = dict(zip(self._next_from, state, strict=True))
        return logits[0]

    def entries(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        """A block's cached keys and values, as 1 × heads × tokens × channels."""
        return self._state[self._keys % block], self._state[self._values % block]

    def extend(self, block: int, keys: np.ndarray, values: np.ndarray) -> None:
        for name, entries in ((self._keys % block, keys), (self._values % block, values)):
            self._state[name] = np.concatenate([self._state[name], entries], axis=2)
