"""What an application gets from a language model's folder, starting from raw text, against what the original gives."""

from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from modeltool.backends.genai.attention import graph_windows
from modeltool.backends.genai.prompts import USUAL_PROMPTS, Prompter
from modeltool.backends.genai.runner import GenaiGenerator
from modeltool.backends.genai.settings import end_tokens, folder_search, search_settings
from modeltool.backends.torch.attention import windows
from modeltool.backends.torch.generator import TorchGenerator
from modeltool.load.data.passages import Passage, prompt_tokens
from modeltool.load.generative import GenaiModel, tokenizer_of
from modeltool.verify.generation.constants import Generator

_PROMPTS, _PROMPT_TOKENS, _ANSWER_TOKENS = 4, 24, 24
_IN_GREEDY_SEARCH = ("repetition_penalty", "no_repeat_ngram_size")  # how to sample is the application's choice
_SHOWN_TOKENS = 4


def differences(reference: Generator, folder: GenaiModel) -> Iterator[str]:
    """In words, each way in which the folder starts, continues or ends a text otherwise than the reference."""
    yield from _other_prompt(reference, folder)
    search, ends = _generation_settings(reference)
    folder_ends = set(end_tokens(folder.config.get("eos_token_id")))
    # The builder also stops at the tokenizer's own end, which some configs forget.
    if ends and not ends <= folder_ends <= {*ends, tokenizer_of(folder).eos_token_id}:
        yield f"the folder ends a text at the tokens {sorted(folder_ends)}, and the original at {sorted(ends)}"
    for name in _IN_GREEDY_SEARCH:
        if (found := folder_search(folder)[name]) != search[name]:
            yield f"the folder's {name} is {found}, and the original's is {search[name]}"
    yield from _other_window(reference, folder)


def _prompter(generator: Generator) -> Callable[[str], list[int]]:
    if isinstance(generator, TorchGenerator):
        return partial(prompt_tokens, generator.tokenizer)
    return Prompter(generator.model)


def _other_prompt(reference: Generator, folder: GenaiModel) -> Iterator[str]:
    prompters = _prompter(reference), Prompter(folder)
    for text in USUAL_PROMPTS:
        wanted, found = (prompter(text) for prompter in prompters)
        if found != wanted:
            same = SequenceMatcher(None, wanted, found, autojunk=False).get_opcodes()[0]
            at = same[2] if same[0] == "equal" else 0
            names = tokenizer_of(reference.model).convert_ids_to_tokens
            here, there = (names(tokens[at : at + _SHOWN_TOKENS]) for tokens in (found, wanted))
            yield f"the folder makes another prompt of '{text}': {here} from token {at + 1} on, in place of {there}"
            return


def _generation_settings(reference: Generator) -> tuple[dict[str, Any], set[int]]:
    """The settings of the search, and the tokens that end a text."""
    if isinstance(reference, TorchGenerator):
        generation = reference.module.generation_config
        return search_settings(generation.to_dict()), set(end_tokens(generation.eos_token_id))
    return folder_search(reference.model), set(end_tokens(reference.model.config.get("eos_token_id")))


def _other_window(reference: Generator, folder: GenaiModel) -> Iterator[str]:
    """Read from the graph, since the texts that are compared end long before most windows do."""
    context = min(reference.context_length, folder.context_length)
    if isinstance(reference, TorchGenerator):
        wanted = [size if size and size < context else None for size in windows(reference)]
    else:
        wanted = graph_windows(ir.load(reference.model.graphs[0]).graph, context)
    found = graph_windows(ir.load(folder.graphs[0]).graph, context)
    if len(found) != len(wanted):  # a graph that attends with other operators, whose windows cannot be read
        return
    for layer, sizes in enumerate(zip(found, wanted, strict=True)):
        if sizes[0] != sizes[1]:
            here, there = (f"the last {size:,} tokens" if size else "the whole text" for size in sizes)
            yield f"attention layer {layer} sees {here} in the folder, and {there} in the original"
            return


def tokenizer_agreement(reference: Generator, other: Generator, passages: Sequence[Passage]) -> float:
    """The share of tokens, in percent, on which the two agree when each makes prompts of the passages' text."""
    first, second = _prompter(reference), _prompter(other)
    texts = (reference.decode(passage.tokens).strip() for passage in passages)
    return 100 * float(np.mean([SequenceMatcher(None, first(text), second(text), False).ratio() for text in texts]))


def answer_divergence(reference: Generator, folder: GenaiGenerator, passages: Sequence[Passage]) -> float | None:
    """The mean KL along the folder's own answers to the starts of a few passages. Each side makes its own prompts."""
    prompters, kls = (_prompter(reference), _prompter(folder)), []
    for passage in passages[:_PROMPTS]:
        text = reference.decode(passage.tokens[:_PROMPT_TOKENS]).strip()
        wanted, found = (tuple(prompter(text)) for prompter in prompters)
        room = min(reference.context_length, folder.context_length) - max(len(wanted), len(found)) - 1
        if not (wanted and found and room > 0):
            continue
        answer = folder.continuation(found, min(_ANSWER_TOKENS, room))
        p, q = (
            torch.from_numpy(model.logits(Passage(prompt + answer), len(answer) + 1)).log_softmax(-1)
            for model, prompt in ((reference, wanted), (folder, found))
        )
        kls += (p.exp() * (p - q)).sum(-1).nan_to_num(torch.inf, torch.inf).tolist()
    return max(float(np.mean(kls)), 0.0) if kls else None
