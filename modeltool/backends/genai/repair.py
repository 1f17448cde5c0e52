"""Giving the builder's float folder what the builder leaves out of a language model."""

import functools

import onnx_ir as ir

from modeltool.backends.genai.attention import attention_nodes, clip_projections, set_windows, stop_rotation
from modeltool.backends.genai.builder import cannot_convert
from modeltool.backends.genai.rotary import set_tables
from modeltool.backends.genai.settings import keep_settings, require_keepable
from modeltool.backends.torch.attention import attention_blocks, rotary_switches, rotary_tables, windows
from modeltool.backends.torch.generator import TorchGenerator
from modeltool.load.generative import GenaiModel, read_genai

REREAD_AT = 4096  # the length at which every published Phi-3 changes its scaling


def repaired(built: GenaiModel, original: TorchGenerator) -> GenaiModel:
    """Change the folder in place. Whisper's needs nothing."""
    if built.takes_sound:
        return built
    require_keepable(original.module.generation_config, built.label)
    keep_settings(built, original.module.generation_config, original.tokenizer)
    for switch in rotary_switches(original):
        if switch != REREAD_AT and switch < original.context_length:
            raise cannot_convert(
                original.model,
                f"it changes its rotary scaling at {switch:,} tokens, where the text must be read anew, and the "
                f"runtime does that only at {REREAD_AT:,}",
            )
    (file,) = built.graphs
    model = ir.load(file)
    _repair_attention(model.graph, original)
    ir.save(model, file)
    return read_genai(built.path, built.label)


def _repair_attention(graph: ir.Graph, original: TorchGenerator) -> None:
    nodes, blocks = attention_nodes(graph), attention_blocks(original).values()
    if len(nodes) != len(blocks):
        reason = f"its graph has {len(nodes)} layers of attention, and the model has {len(blocks)}"
        raise cannot_convert(original.model, reason)
    set_windows(graph, windows(original))
    set_tables(graph, functools.cache(functools.partial(rotary_tables, original)))
    limit = getattr(original.module.config, "clip_qkv", None)
    for node, block in zip(nodes, blocks, strict=True):
        if not getattr(block.self_attn, "use_rope", True):
            stop_rotation(node)
        if limit is not None:
            clip_projections(node, limit)
