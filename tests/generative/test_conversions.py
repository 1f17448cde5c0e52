"""The builder's graph is repaired and proved before rounding, and a folder answers raw text as its model does."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime_genai as genai
import pytest
import torch
import transformers
from planted_faults import planted
from support import cli_json, refused

import modeltool
from modeltool.backends.genai import launch, repair
from modeltool.backends.genai.attention import set_windows
from modeltool.backends.genai.builder import build
from modeltool.backends.torch.generator import TorchGenerator
from modeltool.load.data.passages import Passage
from modeltool.load.generative import open_generative
from modeltool.verify.generation.conversion import prove_conversion

pytestmark = [pytest.mark.usefixtures("quick_builder"), pytest.mark.filterwarnings("ignore:.*found in sys.modules")]

LONG = {"max_position_embeddings": 1400}
SHORT = {"original_max_position_embeddings": 320}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8} | SHORT
FAMILIES = {
    "Mistral": LONG | {"sliding_window": 1100},
    "Gemma3": {"sliding_window": 200, "layer_types": ["sliding_attention", "full_attention"]},
    "SmolLM3": {"no_rope_layers": [1, 0]},
    "Olmo": {"clip_qkv": 1.5},
    "Phi": {"hidden_size": 160, "head_dim": 32, "layer_norm_eps": 1e-3},
    "Phi3": SHORT | {"rope_parameters": LONG_ROPE},
    "Llama": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0} | SHORT},
    "Lfm2": {"layer_types": ["conv", "full_attention"]},
}


def proved(source):
    model = open_generative(source)
    original = TorchGenerator(model, "cpu")
    built = repair.repaired(build(model, Path("float")), original)
    prove_conversion(built, original, Passage(tuple(range(90))))
    return built.path


@pytest.mark.parametrize("family", FAMILIES)
def test_the_float_folder_reads_a_whole_long_text_as_transformers_does(language_model, family, monkeypatch):
    monkeypatch.setattr(repair, "REREAD_AT", 320)  # a text of over 4,096 tokens would take too long
    source = language_model("source", family, **FAMILIES[family])
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokens = np.random.default_rng(0).integers(0, 256, original.config.max_position_embeddings - 1)
    model = genai.Model(str(proved(source)))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(tokens.astype(np.int32))
    with torch.no_grad():
        wanted = original(torch.tensor(tokens)[None]).logits
    np.testing.assert_allclose(generator.get_output("logits"), wanted, atol=1e-3)


def test_a_change_of_scaling_that_the_runtime_would_miss_is_refused(language_model):
    with pytest.raises(modeltool.InputError, match="changes its rotary scaling at 320 tokens"):
        proved(language_model("source", "Phi3", **FAMILIES["Phi3"]))


@pytest.mark.parametrize("window", [None, 4095, 4097])
def test_the_proof_sees_a_long_window_that_is_lost_or_off_by_one(language_model, window):
    source = language_model("source", "Mistral", sliding_window=4096, max_position_embeddings=32768)
    with (
        patch.object(repair, "set_windows", lambda graph, _: set_windows(graph, [window, 4096])),
        patch("modeltool.verify.generation.conversion.differences", return_value=iter(())),
        pytest.raises(modeltool.InputError, match=r"after 4,(096|159) tokens"),
    ):
        proved(source)


def test_a_wrong_graph_is_refused_before_any_rounding(language_model, texts):
    language_model("phi", "Phi", hidden_size=160, head_dim=32, qk_layernorm=True)  # the builder leaves those out
    with patch("modeltool.quantization.generative.candidates.curvatures", side_effect=AssertionError):
        message = refused("quantize", "phi", "--calib", texts[0], "--no-floors", "-o", "out")
    assert "off the original's" in message and not list(Path().glob("out*"))


def test_a_failure_of_the_builder_is_put_in_words():
    assert launch._in_words(KeyError("rope_type")) == "it looks for 'rope_type', which this model does not have"


def sentencepiece(**settings):
    pieces = ["<s>", "</s>", "<unk>", *"▁ab", "ab", *(f"<0x{at:02X}>" for at in range(256))]
    return transformers.LlamaTokenizer(
        vocab={piece: at for at, piece in enumerate(pieces)}, merges=[("a", "b")], **settings
    )


TURNS = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}[bot]"
INDENTED = """{# as Zephyr's is laid out #}
{% for m in messages %}
  {% if m.role == 'user' %}
<"{{ m.role }}">\\é

  {{- m.content + eos_token }}
  {% endif %}

{% endfor %}
[bot]
"""
TOKENIZERS = {
    "with BOS": {"add_bos_token": True},
    "without BOS": {"add_bos_token": False},
    "a chat that starts with BOS": {"add_bos_token": True, "chat_template": "{{ bos_token }}" + TURNS},
    "a chat that starts with text": {"add_bos_token": True, "chat_template": TURNS},
    "an indented template": {"chat_template": INDENTED},
}


@pytest.mark.parametrize("settings", TOKENIZERS.values(), ids=TOKENIZERS)
def test_an_application_gets_the_originals_answer_from_raw_text(language_model, settings):
    generation = {"repetition_penalty": 1.8, "no_repeat_ngram_size": 2, "eos_token_id": [1, 40], "max_new_tokens": 20}
    tokenizer = sentencepiece(**settings)
    source = language_model("source", "Llama", tokenizer, generation, bos_token_id=0, eos_token_id=1, pad_token_id=1)
    model = genai.Model(str(folder := proved(source)))
    theirs, chat = genai.Tokenizer(model), [{"role": "user", "content": "a cab"}]
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = theirs.encode(theirs.apply_chat_template(json.dumps(chat)))
    else:
        prompt = tokenizer("a cab", return_tensors="pt")
        theirs.update_options(add_special_tokens="true")
        tokens = theirs.encode("a cab")
    wanted = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).generate(**prompt)[0]
    search = genai.GeneratorParams(model)
    search.set_search_options(max_length=len(tokens) + 20)
    generator = genai.Generator(model, search)
    generator.append_tokens(tokens)
    while not generator.is_done():
        generator.generate_next_token()
    found = generator.get_sequence(0).tolist()
    assert found in (wanted.tolist(), wanted.tolist()[:-1])  # the runtime leaves out an end token
    (answer,) = modeltool.predict(folder, "a cab", max_tokens=20).predictions
    assert answer.text == theirs.decode(np.array(found[len(tokens) :], np.int32))


def test_a_setting_that_the_runtime_lacks_is_refused(language_model):
    with pytest.raises(modeltool.InputError, match="generates with suppress_tokens"):
        proved(language_model("source", "Llama", generation={"suppress_tokens": [5]}))


def edit(file, change):
    document = json.loads(file.read_bytes())
    change(document)
    file.write_text(json.dumps(document))


def test_compare_fails_a_folder_that_an_application_would_get_other_answers_from(llama, texts, made):
    folder = Path(shutil.copytree(made[8].output, "bad"))
    edit(folder / "genai_config.json", lambda config: config["search"].update(repetition_penalty=1.2))
    edit(folder / "genai_config.json", lambda config: config["model"].update(eos_token_id=[3]))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    report = cli_json("compare", llama, folder, "--data", texts[1], "--limit", 2, status=1)
    prompt, ends, penalty = report["differences"]
    assert "another prompt" in prompt and "ends a text at the tokens [3]" in ends and "1.2" in penalty
    assert report["answer_kl_divergence"] > 20 * report["kl_divergence"]


def test_compare_fails_a_folder_that_lost_a_window_beyond_the_compared_text(language_model, texts):
    source = language_model("source", "Mistral", sliding_window=4096, max_position_embeddings=8192)
    bad = planted(proved(source), lambda graph, _: set_windows(graph, [4096, None]), Path("bad"))
    report = modeltool.compare(source, bad, data=texts[1], limit=1)
    assert not report.passed and report.kl_divergence < 1e-6
    assert report.differences == (
        "attention layer 1 sees the whole text in the folder, and the last 4,096 tokens in the original",
    )
