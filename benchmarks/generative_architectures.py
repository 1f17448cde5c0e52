"""Quantize a tiny model of every architecture that onnxruntime-genai's builder names.

Each folder that passes then reads a whole text beyond its window in onnxruntime-genai, against transformers. That check
shares no code with modeltool's own. Results are kept in --work, so a second run goes on where the first one stopped.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai
import torch
import transformers
from common import ROOT, parser, print_machine, print_table

import modeltool
from modeltool.backends.genai import repair
from modeltool.backends.genai.builder import architectures, require_buildable

sys.path.append(str(ROOT / "tests"))
from language_models import language_model

CONTEXT, WINDOW, LENGTH = 2048, 1100, 1600
BASE = {"rope_theta": 50_000.0}
SHORT = {"original_max_position_embeddings": 512}
WIDE_HEADS = {"hidden_size": 160, "head_dim": 32}  # the runtime turns channels in groups of 16
WINDOWED = {"sliding_window": WINDOW}
ALTERNATING = WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}


def rotation(kind: str, **settings: Any) -> dict[str, Any]:
    return {"rope_parameters": BASE | {"rope_type": kind} | settings}


# The forms in which each family is published. A family that is not here has one, with transformers' defaults.
VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "Gemma2": {"window": WINDOWED},
    "Gemma3": {
        "window": ALTERNATING,
        "linear scaling": ALTERNATING
        | {
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            }
        },
    },
    "Granite": {"multipliers": {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}},
    "GraniteMoeHybrid": {
        "attention only": {
            "num_local_experts": 0,
            "layer_types": ["attention"] * 2,
            "position_embedding_type": "rope",
            "shared_intermediate_size": 112,
            "mamba_n_heads": 5,
        },
        "with Mamba": {"num_local_experts": 0, "layer_types": ["mamba", "attention"], "mamba_n_heads": 5},
    },
    "HunYuanDenseV1": {"plain": {}, "NTK scaling": rotation("dynamic", alpha=1000.0, factor=1.0)},
    "Lfm2": {"convolutions": {"layer_types": ["conv", "full_attention"]}},
    "Llama": {
        "plain": {},
        "biases": {"attention_bias": True, "mlp_bias": True},
        "Llama 3 scaling": rotation("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
        "linear scaling": rotation("linear", factor=4.0),
        "dynamic scaling": rotation("dynamic", factor=2.0),
        "YaRN": rotation("yarn", factor=4.0, **SHORT),
    },
    "Mistral": {"window": WINDOWED, "no window": {"sliding_window": None}},
    "Nemotron": {"plain": WIDE_HEADS},
    "Olmo": {"plain": {}, "clipping": {"clip_qkv": 1.5}},
    "Phi": {"plain": WIDE_HEADS, "normalised queries": WIDE_HEADS | {"qk_layernorm": True}},
    "Phi3": {
        "window": WINDOWED | {"original_max_position_embeddings": CONTEXT},
        "LongRoPE": SHORT | rotation("longrope", short_factor=[1.0, 1.1] * 4, long_factor=[2.0, 3.0] * 4, **SHORT),
        "LongRoPE on half the channels": SHORT
        | WIDE_HEADS
        | rotation("longrope", short_factor=[1.0] * 8, long_factor=[2.0] * 8, partial_rotary_factor=0.5, **SHORT),
    },
    "Qwen2": {
        "plain": {},
        "window": WINDOWED | {"use_sliding_window": True, "max_window_layers": 1},
        "YaRN": rotation("yarn", factor=4.0, **SHORT),
    },
    "Qwen3": {"plain": {}, "wide heads": {"head_dim": 32}},
    "SmolLM3": {
        "plain": {"num_hidden_layers": 4},
        "window": WINDOWED | {"num_hidden_layers": 4, "use_sliding_window": True},
    },
}


def far_kl(source: Path, folder: Path) -> float:
    """Over the last 256 of LENGTH random tokens."""
    tokens, model = np.random.default_rng(0).integers(0, 256, LENGTH), genai.Model(str(folder))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(tokens.astype(np.int32))
    q = torch.tensor(generator.get_output("logits")[0, -256:]).log_softmax(-1)
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32", attn_implementation="eager")
    with torch.no_grad():
        p = original(torch.tensor(tokens)[None]).logits[0, -256:].log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


def outcome(architecture: str, settings: dict[str, Any], place: Path, text: Path) -> list[str]:
    kind = getattr(transformers, architecture, None)
    try:
        config = {} if kind is None else kind.config_class().to_dict()
        require_buildable("the model", config | settings | {"architectures": [architecture]})
        family = architecture.removesuffix("ForCausalLM")
        source = language_model(place / "source", family, max_position_embeddings=CONTEXT, **settings)
        report = modeltool.quantize(source, text, calib_limit=8, output=place / "folder")
    except modeltool.InputError as error:
        return ["refused", "", str(error).partition(": ")[2].partition(". ")[0]]
    if not report.passed:
        return ["rejected", "", ", ".join(verdict.name for verdict in report.budgets if not verdict.passed)]
    return ["passed", f"{far_kl(source, report.output):.5f}", ""]


def main() -> None:
    arguments = parser(__doc__, needs_data=False)
    arguments.add_argument("--only", nargs="+", metavar="ARCHITECTURE", help="run these again, and no others")
    given = arguments.parse_args()
    work = given.work / "generative-architectures"
    work.mkdir(parents=True, exist_ok=True)
    text = work / "text.txt"
    text.write_text("".join(np.random.default_rng(0).choice(list("etaoin shrdlu "), 3000)))
    print_machine("onnxruntime-genai", "transformers")
    repair.REREAD_AT = SHORT["original_max_position_embeddings"]  # the tiny models stand for those that change there
    rows = []
    for architecture in given.only or architectures():
        if architecture.startswith("Whisper"):  # generative.py measures the real one
            continue
        for variant, settings in VARIANTS.get(architecture.removesuffix("ForCausalLM"), {"plain": {}}).items():
            place = work / f"{architecture} {variant}"
            result = place / "result.json"
            if given.only or not result.exists():
                place.mkdir(exist_ok=True)
                result.write_text(json.dumps(outcome(architecture, settings, place, text)))
            rows.append([architecture, variant, *json.loads(result.read_text())])
    print_table(["architecture", "variant", "outcome", f"KL at token {LENGTH:,}", "reason"], rows)


if __name__ == "__main__":
    main()
