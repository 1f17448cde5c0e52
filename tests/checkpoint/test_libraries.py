"""From the user's file and a raw sample to the answer that the model's own library gives."""

import argparse
import csv
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import timm
import torch
from PIL import Image
from support import assert_same_outputs, cli, cli_json, randomised, refused, run_onnx
from texts import TEXTS, tiny_bert, tiny_embedder

import modeltool
from modeltool.load.data.open import open_data
from modeltool.options.groups import DataOptions

transformers = pytest.importorskip("transformers")


def write_table(*rows):
    with open("table.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return "table.csv"


def photo(size=(50, 37), seed=0):
    coarse = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8))
    coarse.resize(size, Image.Resampling.BICUBIC).save(f"{seed}.png")
    return Image.open(f"{seed}.png")


@pytest.mark.parametrize("pooling", ["mean", "cls", "max"])
def test_a_sentence_transformer_exports_what_encode_returns(pooling, shared_exports):
    model = tiny_embedder(pooling)
    tokens = model.tokenizer(TEXTS[:4], padding=True, truncation=True)
    found = run_onnx(modeltool.export("model").output, tokens["input_ids"], tokens["attention_mask"])[0]
    np.testing.assert_allclose(found, model.encode(TEXTS[:4]), atol=1e-5)


def test_prompts_lengths_and_every_module_survive_a_checkpoint():
    model = tiny_embedder(prompts={"own": "f a "}, default_prompt_name="own", truncate_dim=6)
    Path("texts.txt").write_text("\n".join(TEXTS))
    stored = modeltool.quantize("model", format="pth", bits=8).output
    for source, tolerance in (("model", 1e-5), (stored, 0.05)):
        own = {"metric": lambda found, _: np.abs(found - model.encode(TEXTS)).max(), "output_key": "sentence_embedding"}
        assert max(modeltool.evaluate(source, "texts.txt", tokenizer="model", **own).metrics.values()) < tolerance


def test_spearman_is_that_of_the_librarys_evaluator(shared_exports):
    from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator

    model, columns = tiny_embedder(), (TEXTS[:20], TEXTS[20:40], np.random.default_rng(0).uniform(0, 5, 20).tolist())
    expected = 100 * EmbeddingSimilarityEvaluator(*columns)(model)["spearman_cosine"]
    table = write_table(("sentence1", "sentence2", "score"), *zip(*columns, strict=True))
    report = modeltool.evaluate(modeltool.export("model").output, table, tokenizer="model", baseline="model")
    assert (report.metrics["spearman"], report.baseline.baseline) == pytest.approx((expected, expected), abs=0.2)


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean"])
def test_retrieval_is_that_of_the_librarys_evaluator(similarity):
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    model = tiny_embedder(is_normalised=False, prompts={"query": "a ", "document": "b "}, similarity_fn_name=similarity)
    rows = [(TEXTS[at % 8], TEXTS[8 + at]) for at in range(24)]
    relevant = {query: {passage for same, passage in rows if same == query} for query, _ in rows}
    queries, corpus = ({row[at]: row[at] for row in rows} for at in (0, 1))
    expected = InformationRetrievalEvaluator(queries, corpus, relevant, mrr_at_k=[24])(model)
    found = modeltool.evaluate("model", write_table(("query", "passage"), *rows)).metrics
    assert found["mrr"] == pytest.approx(100 * expected[f"{similarity}_mrr@24"])
    assert found["recall_at_10"] == pytest.approx(100 * expected[f"{similarity}_recall@10"])


def test_a_cross_encoder_keeps_its_token_types_and_ranks_each_querys_passages(shared_exports):
    model, tokenizer = tiny_bert("BertForSequenceClassification", "model", num_labels=1)
    rows = [(TEXTS[at // 5], TEXTS[10 + at], int(at % 5 == 0)) for at in range(20)]
    pairs = tokenizer([row[0] for row in rows], [row[1] for row in rows], padding=True, return_tensors="pt")
    scores, made = model(**pairs).logits.detach().numpy(), modeltool.export("model").output
    found = run_onnx(made, *(pairs[name] for name in ("input_ids", "attention_mask", "token_type_ids")))[0]
    np.testing.assert_allclose(found, scores, atol=1e-4)
    ranks = (scores.reshape(4, 5) >= scores.reshape(4, 5)[:, :1]).sum(1)
    report = modeltool.evaluate(made, write_table(("query", "passage", "label"), *rows), tokenizer="model")
    assert report.metrics["mrr"] == pytest.approx(100 * (1 / ranks).mean())
    single = {"input_ids": pairs["input_ids"], "attention_mask": pairs["attention_mask"], "y": torch.rand(20)}
    assert modeltool.evaluate(made, single, task="regression").samples == 20  # arrays need no token types


def test_error_rates_are_jiwers_on_the_librarys_transcripts(shared_exports):
    jiwer, letters = pytest.importorskip("jiwer"), ["<pad>", "|", "A", "B", "<unk>"]
    Path("vocab.json").write_text(json.dumps({letter: at for at, letter in enumerate(letters)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer("vocab.json")
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    sizes = {"conv_dim": [8], "conv_stride": [200], "conv_kernel": [400], "num_conv_pos_embedding_groups": 2}
    sizes |= {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.Wav2Vec2Config(vocab_size=4, num_conv_pos_embeddings=4, initializer_range=1.0, **sizes)
    model, said = transformers.Wav2Vec2ForCTC(config).eval(), []
    model.save_pretrained("model"), processor.save_pretrained("model")
    for at in range(2):
        soundfile.write(f"{at}.wav", np.random.default_rng(at).uniform(-1, 1, 6000 + 2000 * at), 16000)
        inputs = processor(soundfile.read(f"{at}.wav")[0], sampling_rate=16000, return_tensors="pt")
        said += processor.batch_decode(model(**inputs).logits.argmax(-1))
    table = write_table(("speaker", "path", "text"), ("x", "0.wav", "Ab, a-ba."), ("y", "1.wav", "b aba"))
    texts, said = ["AB A BA", "B ABA"], [" ".join(text.split()) for text in said]
    report = modeltool.evaluate(modeltool.export("model").output, table, tokenizer="model", baseline="model")
    assert report.metrics == pytest.approx({"wer": 100 * jiwer.wer(texts, said), "cer": 100 * jiwer.cer(texts, said)})
    assert (report.baseline.metric, report.baseline.goal) == ("wer", "min")


PROCESSORS = [
    ("ViT", {"do_rescale": False}),
    ("MobileViT", {"size": {"shortest_edge": 56}, "crop_size": {"height": 64, "width": 64}}),
    ("EfficientNet", {"rescale_offset": True, "do_center_crop": True}),
    ("Levit", {}),
    ("PoolFormer", {}),
    ("ConvNext", {"size": {"shortest_edge": 224}}),
    ("Swin2SR", {}),
    ("Detr", {"size": {"shortest_edge": 64, "longest_edge": 80}}),
]


@pytest.mark.parametrize(("name", "settings"), PROCESSORS)
def test_images_go_through_the_models_own_processor(name, settings):
    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained("model"), processor.save_pretrained("model")
    expected = processor(images=photo((250, 187)), return_tensors="np")["pixel_values"]
    inputs = modeltool.inspect(modeltool.absorb_bn("model").output).manifest.inputs
    np.testing.assert_array_equal(open_data("0.png", inputs, DataOptions()).first().inputs["pixel_values"], expected)
    if not inputs.preprocess.unsupported and name != "Detr":  # a flag replaces it with its description
        described = modeltool.evaluate(
            torch.nn.Identity(),
            "0.png",
            metric=lambda found, _: np.abs(found - expected).mean() / expected.std(),
            **{key: getattr(inputs.preprocess, key) for key in ("resize", "crop", "mean", "std", "interpolation")},
        )
        assert max(described.metrics.values()) < 0.06  # a crop may round to the next pixel


def test_detr_boxes_are_those_that_its_processor_decodes():
    pytest.importorskip("pycocotools")
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {f"{side}coder_{what}": 1 for side in ("en", "de") for what in ("layers", "attention_heads", "ffn_dim")}
    names = {"id2label": {0: "bowl", 1: "cup"}, "num_queries": 3, "init_std": 0.5}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=8, **sizes, **names)
    model, processor = transformers.DetrForObjectDetection(config).eval(), transformers.DetrImageProcessor(size=64)
    model.save_pretrained("model"), processor.save_pretrained("model")
    outputs = model(**processor(images=photo(), return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0, [(37, 50)])
    categories = [{"id": at, "name": name} for at, name in config.id2label.items()]
    notes = [{"image_id": 1, "category_id": 0, "bbox": [0, 0, 9, 9]}]
    document = {"images": [{"id": 1, "file_name": "0.png"}], "annotations": notes, "categories": categories}
    Path("coco.json").write_text(json.dumps(document))
    modeltool.evaluate("model", "coco.json", predictions="found.csv")
    found = np.loadtxt("found.csv", delimiter=",", skiprows=1, usecols=range(1, 7))
    order = expected["scores"].argsort(descending=True)
    np.testing.assert_allclose(found[:, 4], expected["scores"][order].detach(), atol=1e-5)
    np.testing.assert_allclose(found[:, :2], expected["boxes"][order, :2].detach().clip(0), atol=1e-3)
    assert found[:, 5].tolist() == expected["labels"][order].tolist()


def test_swinv2_keeps_its_pretrained_window():
    sizes = {"image_size": 16, "embed_dim": 8, "depths": [1], "num_heads": [1], "window_size": 4}
    model = transformers.Swinv2Model(
        transformers.Swinv2Config(pretrained_window_sizes=[2], initializer_range=0.5, **sizes)
    )
    model.eval().save_pretrained("model")
    x = torch.randn(1, 3, 16, 16)
    torch.testing.assert_close(modeltool.load("model")(x)[0], model(x)[0], rtol=0, atol=0)


def test_a_timm_training_checkpoint_states_its_pooling_and_pictures():
    model = randomised(timm.create_model("resnet10t", num_classes=3, global_pool="max"))
    args = argparse.Namespace(model="resnet10t", gp="max", num_classes=None, img_size=48, mean=[0.1] * 3, std=None)
    torch.save({"arch": "resnet10t", "state_dict": model.state_dict(), "args": args}, "last.pth.tar")
    transform = timm.data.create_transform(**timm.data.resolve_data_config(vars(args), model=model))
    expected = model(transform(photo())[None]).detach().numpy()
    report = modeltool.evaluate("last.pth.tar", "0.png", metric=lambda found, _: np.abs(found - expected).max())
    assert max(report.metrics.values()) < 1e-5


def test_smp_asks_for_a_stride_that_no_tensor_shows():
    smp = pytest.importorskip("segmentation_models_pytorch")
    model = randomised(smp.DeepLabV3Plus("mobilenet_v2", encoder_weights=None, encoder_output_stride=8))
    torch.save(model.state_dict(), "m.pth")
    flags = ("--arch", "smp:DeepLabV3Plus", "--arch-arg", "encoder_name=mobilenet_v2", "--input-shape", "1x3x32x32")
    assert "--arch-arg encoder_output_stride=8" in refused("export", "m.pth", *flags)
    stated = {"encoder_name": "mobilenet_v2", "encoder_output_stride": 8}
    assert_same_outputs(model, modeltool.load("m.pth", flags[1], arch_args=stated), torch.randn(1, 3, 32, 32))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_real_sentence_transformers(name):
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(f"sentence-transformers/{name}")
    texts = ["A short one.", "A longer sentence, so that the first is padded.", "word " * 600]
    tokens = model.tokenizer(texts, padding=True, truncation=True)
    made = modeltool.export(f"hf:sentence-transformers/{name}").output
    found = run_onnx(made, tokens["input_ids"], tokens["attention_mask"])[0]
    assert (found * model.encode(texts)).sum(1).min() > 0.9999


@pytest.mark.slow
def test_real_wav2vec2(real_data):
    jiwer, name = pytest.importorskip("jiwer"), "facebook/wav2vec2-base-960h"
    rows = list(csv.DictReader((real_data / "speech/test.csv").read_text().splitlines()))
    transcribe = transformers.pipeline("automatic-speech-recognition", name)
    said = [transcribe(soundfile.read(real_data / "speech" / row["path"])[0])["text"] for row in rows]
    texts = [jiwer.RemovePunctuation()(row["text"].upper().replace("-", " ")) for row in rows]
    report = modeltool.evaluate(modeltool.export(f"hf:{name}").output, real_data / "speech/test.csv")
    assert report.metrics["wer"] == pytest.approx(100 * jiwer.wer(texts, said))


def test_a_run_gates_on_the_tasks_own_metric(shared_exports):
    model, first, second = tiny_embedder(), TEXTS[:32], [f"{text} é" for text in TEXTS[32:]]
    scores = (model.encode(first) * model.encode(second)).sum(1)
    write_table(("sentence1", "sentence2", "score"), *zip(first, second, scores, strict=True))
    Path("table.csv").write_bytes(Path("table.csv").read_text().encode("cp1252"))
    Path("texts.txt").write_text("\n".join(text[::-1] for text in TEXTS))
    cli("init", "model", "--calib", "texts.txt", "--data", "table.csv", "--encoding", "cp1252")
    config = Path("modeltool.toml").read_text()
    Path("modeltool.toml").write_text(config.replace("[gates]", "[gates]\nmin_metrics = { spearman = 100.5 }"))
    report = cli_json("run", status=1)
    assert report["eval"]["baseline"]["baseline"] == pytest.approx(100, abs=0.1)
    assert "min spearman" in [gate["name"] for gate in report["gates"] if not gate["passed"]]
