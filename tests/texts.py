"""Tiny text models, saved as their libraries save them."""

import random

import pytest

_CHANCE, _WORDS = random.Random(0), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnop"]
TEXTS = [" ".join(_CHANCE.choices(_WORDS[5:], k=_CHANCE.randint(4, 14))) for _ in range(64)]


def tiny_bert(kind, folder, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=len(_WORDS), **sizes | {"initializer_range": 0.3} | settings)
    model = getattr(transformers, kind)(config).eval()
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(_WORDS)})
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return model, tokenizer


def tiny_embedder(pooling="mean", is_normalised=True, **settings):
    """A sentence-transformers pipeline in the folder `model`, which cuts texts at 12 tokens."""
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    tiny_bert("BertModel", "encoder")
    steps = [modules.Transformer("encoder", max_seq_length=12), modules.Pooling(32, pooling), modules.Dense(32, 16)]
    library.SentenceTransformer(modules=steps + [modules.Normalize()] * is_normalised, **settings).save("model")
    return library.SentenceTransformer("model")
