import json
import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime_genai as genai
import pytest
import soundfile
import torch
import transformers
from planted_faults import FAULTS, planted
from support import cli, cli_json, refused

import modeltool
from modeltool.backends.genai import repair
from modeltool.backends.genai.builder import build
from modeltool.load.data.passages import open_text, passages_of
from modeltool.load.generative import open_generative, tokenizer_of
from modeltool.options.groups import DataOptions
from modeltool.quantization.numerics.blockwise import (
    column_gains,
    noise_gains,
    round_blocks,
    round_in_turns,
    shares_left,
)


def independent_kl(source, folder, text):
    """KL and the folder's perplexity on the text's first passage, from the two libraries alone."""
    model = genai.Model(str(folder))
    tokens = genai.Tokenizer(model).encode(text)[:256]
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(tokens)
    q, ids = torch.tensor(generator.get_output("logits"))[0, :-1].log_softmax(-1), torch.tensor(tokens).long()
    with torch.no_grad():
        original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        p = original(ids[None]).logits[0, :-1].log_softmax(-1)
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean")
    return float(kl), float(torch.nn.functional.nll_loss(q, ids[1:]).exp())


def test_the_figures_are_those_of_the_two_libraries(llama, texts, made):
    Path("short.txt").write_text(text := texts[1].read_text()[:200].strip())
    kl, perplexity = independent_kl(llama, made[4].output, text)
    compared = cli_json("compare", llama, made[4].output, "--data", "short.txt")
    assert compared["kl_divergence"] == pytest.approx(kl, rel=1e-3)
    scored = cli_json("eval", made[4].output, "--data", "short.txt")
    assert scored["metrics"] == {"perplexity": pytest.approx(perplexity, rel=1e-4)}
    paired = cli_json("eval", made[4].output, "--data", "short.txt", "--baseline", llama)
    assert paired["metrics"]["kl_divergence"] == pytest.approx(kl, rel=1e-3)


def test_predict_answers_as_transformers_does(llama, made):
    tokenizer, chat = tokenizer_of(open_generative(llama)), [{"role": "user", "content": "hello"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    original = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    tokens = original.generate(**prompt, max_new_tokens=3, do_sample=False)[0, -3:]
    Path("prompt.txt").write_text("hello")
    found = cli_json("predict", made[8].output, "hello", "prompt.txt", "a" * 700, "--max-tokens", 3, status=2)
    expected = genai.Tokenizer(genai.Model(str(made[8].output))).decode(tokens.int().numpy())
    assert [answer.get("text") for answer in found["predictions"]] == [expected, expected, None]


def test_predict_on_the_transformers_model_gives_its_own_greedy_text(llama):
    tokenizer, chat = tokenizer_of(open_generative(llama)), [{"role": "user", "content": "hello"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    original = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    tokens = original.generate(**prompt, max_new_tokens=5, do_sample=False)[0, -5:]
    found = cli_json("predict", llama, "hello", "a" * 700, "--max-tokens", 5, status=2)["predictions"]
    assert [answer.get("text") for answer in found] == [tokenizer.decode(tokens, skip_special_tokens=True), None]


def test_a_tied_embedding_is_stored_once(llama, made):
    weights = transformers.AutoModelForCausalLM.from_pretrained(llama).num_parameters()
    stored = ir.load(made[8].output / "model.onnx").graph.initializers.values()
    assert weights < sum(value.const_value.size for value in stored if value.dtype == ir.DataType.UINT8) < 1.2 * weights
    assert made[4].size_bytes < made[8].size_bytes
    assert made[8].kl_divergence < made[4].kl_divergence / 5
    assert made[4].passed and made[8].passed and made[4].cached_length == 639


def test_it_beats_the_builders_rounding_and_takes_that_folder_too(llama, texts, made):
    theirs = build(open_generative(llama), Path("theirs"), "int4", ("hf_token=false",))  # in a process of its own
    report = modeltool.compare(llama, theirs.path, data=texts[1])
    assert report.bits == 4 and not report.wrong_scales
    assert made[4].kl_divergence < 0.6 * report.kl_divergence
    faulty = modeltool.compare(llama, planted(theirs.path, FAULTS[0], Path("faulty")), data=texts[1], max_kl=9)
    assert not faulty.passed and len(faulty.wrong_scales) == 1
    timed = cli_json("bench", theirs.path, made[4].output, "--seconds", 0.01, "--threads", 1)["results"]
    assert [row["runs"] % 31 for row in timed] == [0, 0]
    assert all(row["tokens_per_second"] > 0 and row["first_token_ms"] > 0 for row in timed)


@pytest.mark.parametrize(
    ("fault", "limit"),
    list(zip(FAULTS, ["scales", "rotary_error", "cached_kl_divergence", "cached_kl_divergence"], strict=True)),
)
def test_a_planted_fault_fails_compare(llama, texts, made, fault, limit):
    report = cli_json("compare", llama, planted(made[8].output, fault, Path("bad")), "--data", texts[1], status=1)
    assert limit in [verdict["name"] for verdict in report["budgets"] if not verdict["passed"]]


ROTARY = {
    "yarn": (
        "Qwen2",
        {
            "rope_type": "yarn",
            "factor": 4.0,
            "beta_fast": 8.0,
            "beta_slow": 1.0,
            "original_max_position_embeddings": 160,
        },
    ),
    "llama3": (
        "Llama",
        {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 80}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ),
    "longrope": (
        "Phi3",
        {"type": "longrope", "short_factor": [1.0, 1.1] * 4, "long_factor": [2.0, 3.0] * 4}
        | {"original_max_position_embeddings": 320},
    ),
}


@pytest.mark.parametrize(("family", "rope"), ROTARY.values(), ids=ROTARY)
def test_a_slightly_wrong_rotary_base_fails_and_the_right_one_passes(
    language_model, texts, quick_builder, family, rope, monkeypatch
):
    """No floor on KL would see a base that is a fifth too large. The builder's own YaRN tables are 6 % off."""
    monkeypatch.setattr(repair, "REREAD_AT", 320)
    lengths = {name: value for name, value in rope.items() if name.startswith("original")}
    right, wrong = (
        language_model(f"base-{base}", family, rope_parameters=rope | {"rope_theta": base}, **lengths)
        for base in (10_000.0, 12_000.0)
    )
    ours = modeltool.quantize(right, texts[0], calib_limit=2, data=texts[1], limit=1)
    assert ours.rotary_error < 0.01 and independent_kl(right, ours.output, texts[1].read_text())[0] < 0.003
    report = modeltool.compare(wrong, ours.output, data=texts[1], limit=1, max_kl=9)
    assert report.rotary_error > 10 and "rotary_error" in [found.name for found in report.budgets if not found.passed]


def test_another_tokenizer_fails_compare(llama, made):
    tokenizer = Path(shutil.copytree(made[8].output, "bad"), "tokenizer.json")
    document = json.loads(tokenizer.read_bytes())
    vocabulary = document["model"]["vocab"]
    vocabulary["e"], vocabulary["a"] = vocabulary["a"], vocabulary["e"]
    tokenizer.write_text(json.dumps(document))
    assert "FAILED" in cli("compare", "bad", llama, "--limit", 2, status=1).stdout


@pytest.mark.parametrize(("family", "settings"), [("Qwen2", {}), ("Phi3", {"original_max_position_embeddings": 640})])
def test_other_architectures(language_model, texts, quick_builder, family, settings):
    """Qwen has biases and an embedding of its own. Phi's projections are fused, and the builder splits them."""
    source = language_model("source", family, **settings)
    report = modeltool.quantize(source, texts[0], calib_limit=6)
    assert report.output == Path("source.int8") and report.size_bytes < 0.45 * report.source_bytes
    assert independent_kl(source, report.output, texts[1].read_text())[0] < 0.003


@pytest.mark.cuda
def test_a_gpu_rounds_as_well(llama, texts, made, quick_builder):
    report = modeltool.quantize(llama, texts[0], data=texts[1], bits=4, device="cuda", output="out")
    assert report.kl_divergence == pytest.approx(made[4].kl_divergence, rel=0.2)


def test_budgets(llama, texts, made, quick_builder):
    limit, size = made[4].kl_divergence / 3, (made[4].size_bytes + made[8].size_bytes) / 2e6
    close = modeltool.quantize(llama, texts[0], max_kl=limit, output="close")
    assert close.passed and limit / 3 < close.kl_divergence <= limit
    assert made[4].size_bytes < close.size_bytes < made[8].size_bytes
    small = modeltool.quantize(llama, texts[0], max_size=size, output="small")
    assert small.passed and 0.95 * size < small.size_bytes / 1e6 <= size
    text = cli("quantize", llama, "--calib", texts[0], "--bits", 8, "--max-kl", 1e-7, "-o", "close", status=1).stdout
    assert "close.rejected" in text and not Path("close").exists()


def test_run(llama, texts, made, quick_builder):
    sections = f"[data]\ncalib = '{texts[0]}'\ndata = '{texts[1]}'\n[gates]\nmax_kl = 0.01\n"
    Path("modeltool.toml").write_text(f"[model]\npath = '{llama}'\n[quantize]\nbits = 8\n{sections}")
    report, folder = cli_json("run"), Path("modeltool-out", f"{llama.name}.int8")
    assert report["kl_divergence"] == pytest.approx(made[8].kl_divergence)
    assert "KL divergence" in Path("modeltool-out/report.html").read_text()
    genai.Model(str(folder))
    Path("modeltool.toml").write_text(f"[model]\npath = '{llama}'\n[quantize]\nbits = 3\n{sections}")
    cli("run", status=2)
    assert not folder.exists()
    gates = "[gates]\nmax_metrics = { perplexity = 2 }"
    Path("modeltool.toml").write_text(f"[model]\npath = '{made[4].output}'\n[data]\ndata = '{texts[1]}'\n{gates}")
    assert "(max perplexity)" in cli("run", status=1).stdout


def test_whisper(whisper, quick_builder):
    Path("clips").mkdir()
    for number in range(5):
        soundfile.write(f"clips/{number}.wav", np.random.default_rng(number).normal(0, 0.1, 8000), 8000)
    report = cli_json("quantize", whisper, "--calib", "clips", "-o", "out", "--no-floors")
    assert report["kl_divergence"] < 0.01 and report["reference_metrics"]["wer"] == 0
    assert b"qkv_proj.weight.2.codes" in Path("out/encoder.onnx").read_bytes()
    Path("test.csv").write_text("path,text\nclips/0.wav,nobody says this\n")
    assert cli_json("eval", "out", "--data", "test.csv")["metrics"]["wer"] >= 100
    soundfile.write("long.wav", np.tile(np.random.default_rng(0).normal(0, 0.1, 30 * 16000), 2), 16000)
    soundfile.write("half.wav", *soundfile.read("long.wav", 30 * 16000))
    long, half = (answer["text"] for answer in cli_json("predict", "out", "long.wav", "half.wav")["predictions"])
    assert half and long == f"{half} {half}"
    Path("long.csv").write_text("path,text\nlong.wav,words\n")
    assert "30 s" in refused("eval", "out", "--data", "long.csv")
    assert "transcripts" in refused("eval", "out", "--data", "clips")
    assert "--data" in refused("compare", whisper, "out")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "has no GPT2LMHeadModel"),
        ({"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}, "has no T5For"),
        ({"architectures": ["GptOssForCausalLM"], "num_local_experts": 8}, "mixture of experts"),
        ({"architectures": ["LlamaForCausalLM"], "quantization_config": {"bits": 4}}, "quantized already"),
    ],
)
def test_a_model_is_refused_by_its_config_alone(texts, config, reason):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(config))
    message = refused("quantize", "model", "--calib", texts[0], "-o", "out")
    assert reason in message and "Llama" in message
    assert ("NAME.onnx" in message) != config.get("is_encoder_decoder", False)


def test_other_refusals(llama, texts, made):
    quantize = ("quantize", llama, "-o", "out")
    Path("word.txt").write_text("a few words")
    assert "needs --calib" in refused(*quantize)
    assert "Nothing is left" in refused(*quantize, "--calib", "word.txt")
    assert "--tune does not apply" in refused(*quantize, "--calib", texts[0], "--tune")
    assert "--max-kl is for" in refused("quantize", llama, "--calib", texts[0], "-o", "out.onnx", "--max-kl", 1)
    assert "did not write it" in refused("quantize", llama, "--calib", texts[0], "-o", llama)
    assert "already" in refused("quantize", made[4].output, "--calib", texts[0])
    assert "Name the original" in refused("compare", made[4].output)
    data = Path(shutil.copytree(made[4].output, "cut"), "model.onnx.data")
    data.write_bytes(data.read_bytes()[:999])
    assert "cannot run 'cut'" in refused("compare", llama, "cut")


def test_texts_and_chats(llama):
    tokenizer = tokenizer_of(open_generative(llama))
    chat = [{"role": "user", "content": "é?"}, {"role": "assistant", "content": "yes"}]

    def read(*records):
        Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
        data = open_text("a.jsonl", tokenizer, 256, None, DataOptions())
        return sorted(tokenizer.decode(passage.tokens) for passage in passages_of(data))

    assert read({"messages": chat}, chat, {"text": "plain"}, "bare") == ["bare", "plain", "user: é?\nassistant: yes\n"]
    with pytest.raises(modeltool.InputError, match=r"Line 2 .* --input-key"):
        read("fine", {"body": "text"})
    with pytest.raises(modeltool.InputError, match=r"Line 1 .* a role and a content"):
        read({"messages": [{"role": "user"}]})


@pytest.mark.parametrize("seed", range(3))
def test_feedback_and_gains_each_lower_the_output_error(seed):
    torch.manual_seed(seed)
    sizes = torch.randn(72).exp()  # as in trained models, small weights meet large inputs
    inputs = (torch.randn(2000, 20) @ torch.randn(20, 72) + torch.randn(2000, 72)) * sizes
    weights, covariance = torch.randn(40, 72) / sizes, inputs.T @ inputs / 2000
    weights[3] = 0

    def error(gains, feeds_back):
        scaled = covariance / gains / gains[:, None]
        codes, scales, _ = round_blocks(weights * gains, [scaled[None]] * feeds_back, noise_gains(scaled), 4, 32)
        assert codes.max() <= 15 and torch.equal(scales, scales.half().float())
        stored = ((codes - 8.0) * scales[..., None]).flatten(1)[:, :72] / gains
        return (inputs @ (stored - weights).T).square().mean()

    assert error(torch.ones(72), True) < 0.5 * error(torch.ones(72), False)
    assert error(column_gains(weights, noise_gains(covariance)), True) < 0.8 * error(torch.ones(72), True)


@pytest.mark.parametrize("seed", range(3))
def test_later_outputs_make_up_for_earlier_ones(seed):
    torch.manual_seed(seed)
    weights, noise = torch.randn(100, 256), torch.ones(256)
    gradients = [torch.randn(500, 8) @ torch.randn(8, size) + 0.5 * torch.randn(500, size) for size in (64, 33, 3)]
    blocks = [one.T @ one for one in gradients]
    fisher, given = torch.block_diag(*blocks), (weights, [torch.eye(256)[None]], noise, 4, 32)

    def loss(codes, scales, errors):
        found = ((codes - 8.0) * scales[..., None]).flatten(1) - weights
        torch.testing.assert_close(found, errors)
        return torch.trace(found.T @ fisher @ found)

    share = loss(*round_in_turns(*given, blocks)) / loss(*round_blocks(*given))
    assert share < 0.4 and share == pytest.approx(shares_left(blocks) @ fisher.diagonal() / fisher.trace(), rel=0.25)
