"""The layers that add to the residual stream take out the error that rounding has left there."""

import pytest
import torch

from modeltool.backends.torch.generator import TorchGenerator
from modeltool.load.data.passages import Passage
from modeltool.load.generative import open_generative
from modeltool.quantization.generative.candidates import round_model
from modeltool.quantization.generative.refit import refitted


def rounded_and_refitted(folder, tmp_path):
    original = TorchGenerator(open_generative(folder), "cpu")
    passages = [Passage(tuple(row.tolist())) for row in torch.randint(20, (8, 256))]
    for name in ("rounded", "refitted"):
        (tmp_path / name).mkdir()
    candidates = round_model(original, passages, (4,), tmp_path / "rounded")
    return candidates, refitted(original, passages, candidates, (), tmp_path / "refitted")


@torch.no_grad()
def test_the_refit_lowers_the_error_on_new_text(language_model, tmp_path):
    transformers = pytest.importorskip("transformers")
    folder = language_model("model", "Llama", num_hidden_layers=3)
    plain, better = rounded_and_refitted(folder, tmp_path)
    assert {name.rsplit(".", 1)[1] for name in better.refitted} == {"o_proj", "down_proj"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).model
    tokens, errors = torch.randint(20, (2, 256)), []
    wanted = model(tokens).last_hidden_state
    for candidates in (plain, better):
        for name, layer in model.layers.named_modules(prefix="model.layers"):
            if name in candidates.sizes:
                layer.weight.copy_(candidates.load(name, slice(None), 4).matrix())
        errors.append((model(tokens).last_hidden_state - wanted).square().sum())
    assert errors[1] < 0.9 * errors[0] < 0.1 * wanted.square().sum()


def test_a_model_that_normalises_what_it_adds_has_no_layer_to_refit(language_model, tmp_path):
    assert rounded_and_refitted(language_model("model", "Gemma2"), tmp_path)[1] is None
