"""A language model and Whisper in onnxruntime-genai: modeltool's folders beside those of the builder.

    python benchmarks/generative.py DATA [--parts make score speed floors whisper]

The folders in --work are reused. KL is computed here, from the two libraries alone.
"""

import csv
import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime_genai as genai
import torch
import transformers
from common import MODELTOOL, ROOT, parser, print_machine, print_table, succeeded

import modeltool
from modeltool.backends.genai.builder import build
from modeltool.backends.genai.runner import GenaiGenerator
from modeltool.load.generative import open_genai, open_generative
from modeltool.verify.generation.speed import token_times

LANGUAGE, WHISPER = "hf:HuggingFaceTB/SmolLM2-135M-Instruct", "hf:openai/whisper-tiny"
THEIRS = {
    "builder-fp32": ("fp32",),
    "builder-int8": ("int8",),
    "builder-int4": ("int4",),
    "builder-k_quant_mixed": ("int4", "algo_config=k_quant_mixed"),
}
OURS = {"modeltool-4": 4, "modeltool-8": 8}


def made(source: str, calib: Path, work: Path, name: str) -> Path:
    folder = work / name
    if (folder / "genai_config.json").exists():
        return folder
    if name in THEIRS:
        precision, *options = THEIRS[name]
        return build(open_generative(source), folder, precision, ("hf_token=false", *options)).path
    done = succeeded(*MODELTOOL, "quantize", source, "--calib", calib, "--bits", OURS[name], "-o", folder, "--json")
    kl = json.loads(done.stdout)["kl_divergence"]
    print(f"{name}: {done.seconds:.0f} s, peak {done.peak_bytes / 1e9:.2f} GB, own KL {kl:.4f}\n", flush=True)
    return folder


def megabytes(folder: Path) -> str:
    return f"{open_genai(folder).size_bytes / 1e6:.1f}"


def opened(folder: Path) -> genai.Model:
    config, options = genai.Config(str(folder)), {"intra_op_num_threads": torch.get_num_threads()}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return genai.Model(config)


@torch.no_grad()
def score(data: Path, folders: list[Path]) -> None:
    with (data / "text/stsb-test.csv").open(encoding="utf-8") as file:
        sentences = [row[0] for row in csv.reader(file)]
    texts = {
        "WikiText": (data / "text/wikitext-test.txt").read_text(encoding="utf-8").splitlines(),
        "news": [" ".join(sentences[at : at + 15]) for at in range(900, 1350, 75)],
        "Python manual": [text[:1000] for text in list(topics.values())[::13]],
    }
    source = open_generative(LANGUAGE).path
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer, models = transformers.AutoTokenizer.from_pretrained(source), list(map(opened, folders))
    columns = []
    for passages in texts.values():
        kls = [[] for _ in models]
        for passage in passages:
            tokens = tokenizer(passage, return_tensors="pt").input_ids
            p = original(tokens).logits[0].log_softmax(-1)
            for model, found in zip(models, kls, strict=True):
                settings = genai.GeneratorParams(model)
                settings.set_search_options(max_length=tokens.numel() + 1)
                generator = genai.Generator(model, settings)
                generator.append_tokens(tokens[0].int().numpy())
                q = torch.from_numpy(generator.get_output("logits"))[0].log_softmax(-1)
                found += (p.exp() * (p - q)).sum(-1).tolist()
        columns.append([f"{np.mean(found):.4f}" for found in kls])
    rows = ([folder.name, megabytes(folder), *kls] for folder, *kls in zip(folders, *columns, strict=True))
    print_table(["folder", "MB", *(f"KL, {name}" for name in texts)], rows)


def speed(folders: list[Path]) -> None:
    times = token_times([GenaiGenerator(open_genai(folder), 2) for folder in folders], 25)
    turns, names = np.median(times[..., 1:], axis=2), [folder.name for folder in folders]
    ratios = [np.median(turns[:, [names.index(base)]] / turns, 0) for base in ("builder-fp32", "builder-k_quant_mixed")]
    figures = np.column_stack([1000 / np.median(turns, 0), *ratios, np.median(times[..., 0], 0)]).round(2)
    headers = ["folder", "tokens a second", "over float", "over k_quant_mixed", "first token, ms"]
    print_table(headers, ([name, *row] for name, row in zip(names, figures, strict=True)))


def floors(data: Path, ours: Path, good: list[Path]) -> None:
    sys.path.append(str(ROOT / "tests"))
    from planted_faults import FAULTS, planted

    rows = []
    for folder in (*good, *(planted(ours, fault, ours.with_name(fault.__name__)) for fault in FAULTS)):
        report = modeltool.compare(LANGUAGE, folder, data=data / "text/wikitext-test.txt", limit=4)
        failed = ", ".join(verdict.name for verdict in report.budgets if not verdict.passed)
        rows.append(
            [folder.name, f"{report.kl_divergence:.3f}", f"{report.cached_kl_divergence:.3f}", failed or "none"]
        )
    print_table(["folder", "KL", "KL with the cache", "fails"], rows)


def whisper(data: Path, work: Path) -> None:
    rows = []
    for name in ("builder-fp32", "builder-int4", "modeltool-4"):
        folder = made(WHISPER, data / "speech/calib", work, name)
        metrics = modeltool.evaluate(folder, data / "speech/test.csv", baseline=WHISPER).metrics
        figures = (f"{metrics[key]:.3f}" for key in ("wer", "baseline_wer", "kl_divergence"))
        rows.append([name, megabytes(folder), *figures])
    print_table(["folder", "MB", "WER", "WER in transformers", "KL"], rows)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", default=["make", "score", "speed", "floors", "whisper"])
    given = arguments.parse_args()
    print_machine("onnxruntime-genai", "transformers")
    if set(given.parts) - {"whisper"}:
        calib = given.data / "text/wikitext-calib.txt"
        folders = {name: made(LANGUAGE, calib, given.work / "language", name) for name in (*THEIRS, *OURS)}
    if "score" in given.parts:
        score(given.data, list(folders.values())[1:])
    if "speed" in given.parts:
        speed(list(folders.values()))
    if "floors" in given.parts:
        floors(given.data, folders["modeltool-4"], [folders["builder-int4"], folders["modeltool-4"]])
    if "whisper" in given.parts:
        whisper(given.data, given.work / "whisper")


if __name__ == "__main__":
    main()
