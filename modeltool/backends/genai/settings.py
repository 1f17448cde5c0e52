"""Carrying a language model's generation settings and special tokens into its folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modeltool.backends.genai.prompts import USUAL_PROMPTS, Prompter
from modeltool.backends.genai.templates import spell_out_whitespace
from modeltool.core.errors import InputError, some
from modeltool.load.data.passages import prompt_tokens
from modeltool.load.generative import GENAI_CONFIG, GenaiModel

_TEMPLATE = "chat_template.jinja"
# The settings that onnxruntime-genai has under the same names, with the value that transformers uses if none is given.
_SHARED = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "diversity_penalty": 0.0,
}
# Those that it lacks, with the value at which they do nothing.
_LACKING: dict[str, Any] = {
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "min_new_tokens": 0,
    "guidance_scale": 1.0,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
}
_LACKING_IN_SAMPLING = {"min_p": 0.0, "top_h": None, "typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0}


def search_settings(stated: dict[str, Any]) -> dict[str, Any]:
    """The settings that both libraries have, with the usual value of each that is not stated."""
    return {name: usual if stated.get(name) is None else stated[name] for name, usual in _SHARED.items()}


def folder_search(folder: GenaiModel) -> dict[str, Any]:
    return search_settings(json.loads((folder.path / GENAI_CONFIG).read_bytes()).get("search", {}))


def end_tokens(stated: int | list[int] | None) -> list[int]:
    return [stated] if isinstance(stated, int) else list(stated or ())


def require_keepable(generation: Any, label: str) -> None:
    lacking = _LACKING | _LACKING_IN_SAMPLING if generation.do_sample else _LACKING
    lost = [name for name, idle in lacking.items() if getattr(generation, name, None) not in (None, idle)]
    if lost:
        raise InputError(
            f"'{label}' generates with {some(lost)}, which onnxruntime-genai lacks, so the folder would answer "
            "differently. If that will do, take the setting out of generation_config.json in a copy of the model."
        )


def keep_settings(built: GenaiModel, generation: Any, tokenizer: Any) -> None:
    """Make the builder's folder search, start a text and end it as the original does."""
    folder = built.path
    with _edited(folder / GENAI_CONFIG) as config:
        config["search"] |= search_settings(generation.to_dict())
        config["model"]["eos_token_id"] = end_tokens(generation.eos_token_id) or config["model"]["eos_token_id"]
    # transformers no longer writes these two, and without them the runtime guesses by the tokenizer's class.
    framed, bare = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (True, False))
    with _edited(folder / "tokenizer_config.json") as config:
        config["add_bos_token"] = framed[: len(bare)] != bare
        config["add_eos_token"] = framed[-len(bare) :] != bare
    if (folder / _TEMPLATE).exists():
        spell_out_whitespace(folder / _TEMPLATE)
    prompter = Prompter(built)
    if tokenizer.chat_template and any(prompter(text) != prompt_tokens(tokenizer, text) for text in USUAL_PROMPTS):
        _space_only_at_the_start(folder, tokenizer)


def _space_only_at_the_start(folder: Path, tokenizer: Any) -> None:
    """SentencePiece puts a space before a text, and the runtime puts one after each special token of a chat too.

    It does so where the tokenizer's decoder strips that space. So that step goes, and the chat template writes the
    first space where one is due.
    """
    with _edited(folder / "tokenizer.json") as config:
        if (config.get("pre_tokenizer") or {}).get("prepend_scheme") != "first":
            return
        decoder = config.get("decoder") or {}
        if "decoders" in decoder:
            decoder["decoders"] = [step for step in decoder["decoders"] if step["type"] != "Strip"]
    template = folder / _TEMPLATE
    if prompt_tokens(tokenizer, USUAL_PROMPTS[0])[0] not in tokenizer.added_tokens_decoder and template.exists():
        template.write_bytes(b"{{ ' ' }}" + template.read_bytes())


@contextmanager
def _edited(file: Path) -> Iterator[dict[str, Any]]:
    document = json.loads(file.read_bytes())
    yield document
    file.write_text(json.dumps(document, indent=4) + "\n", encoding="utf-8")
