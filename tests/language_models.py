"""Tiny language models with random weights, of any architecture of transformers."""

from pathlib import Path

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"
LETTERS = {letter: at for at, letter in enumerate([*sorted(ByteLevel.alphabet()), "th", "<|endoftext|>"])}
_USUAL = {
    "vocab_size": 264,
    "initializer_range": 0.12,
    "hidden_size": 80,  # no whole number of blocks
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "max_position_embeddings": 640,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
    "head_dim": 16,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), LETTERS["<|endoftext|>"]),
}


def language_model(folder, family, tokenizer=None, generation=None, **settings):
    """Saves FAMILYForCausalLM in bfloat16, with normalisations that are no identities."""
    torch.manual_seed(0)
    kind = getattr(transformers, f"{family}ForCausalLM")
    model = kind(kind.config_class(**_USUAL | settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.generation_config.update(**generation or {})
    model.to(torch.bfloat16).save_pretrained(folder)
    if tokenizer is None:
        tokenizer = transformers.GPT2Tokenizer(vocab=LETTERS, merges=[("t", "h")], chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return Path(folder)
