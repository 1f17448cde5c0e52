"""Faults to plant in a folder for onnxruntime-genai. Each changes the graph in place."""

import json
import shutil

import numpy as np
import onnx_ir as ir


def _set(value, array):
    value.const_value = ir.tensor(array, name=value.name)


def doubled_scales(graph, config):
    layers = [node for node in graph if node.op_type == "MatMulNBits"]
    scales = layers[len(layers) // 2].inputs[2]
    scales = scales.producer().inputs[0] if scales.producer() else scales
    _set(scales, 2 * scales.const_value.numpy())


def wrong_rotary_base(graph, config):
    """A tenth of the right base."""
    cos, sin = (graph.initializers[name] for name in ("cos_cache", "sin_cache"))
    rates = np.arctan2(sin.const_value.numpy()[1], cos.const_value.numpy()[1])
    angles = np.outer(np.arange(cos.shape[0]), rates * 10 ** (np.arange(len(rates)) / len(rates)))
    _set(cos, np.cos(angles).astype(np.float32))
    _set(sin, np.sin(angles).astype(np.float32))


def cache_drops_its_oldest_entry(graph, config):
    """A copy of the newest entry takes the place of the oldest, in every step after the prompt."""
    config["search"]["past_present_share_buffer"] = False
    first, second, end = (ir.node("Constant", [], {"value_ints": [number]}) for number in (1, 2, 2**31))
    graph[0].prepend([first, second, end])
    for node in [node for node in graph if node.op_type == "GroupQueryAttention"]:
        for at in (3, 4):
            past, start, axis = node.inputs[at], first.outputs[0], second.outputs[0]
            last = ir.node("Constant", [], {"value_ints": [-1]})
            newest = ir.node("Slice", [past, last.outputs[0], end.outputs[0], axis])
            rest = ir.node("Slice", [past, start, end.outputs[0], axis])
            joined = ir.node("Concat", [newest.outputs[0], rest.outputs[0]], {"axis": 2})
            node.prepend([last, newest, rest, joined])
            node.replace_input_with(at, joined.outputs[0])


def cache_keeps_300_entries(graph, config):
    """More than a passage has, so that only a long text shows it."""
    for node in graph:
        if node.op_type == "GroupQueryAttention":
            node.attributes.add(ir.AttrInt64("local_window_size", 300))


FAULTS = (doubled_scales, wrong_rotary_base, cache_drops_its_oldest_entry, cache_keeps_300_entries)


def planted(folder, fault, target):
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("model.onnx*"), dirs_exist_ok=True)
    model, config = ir.load(folder / "model.onnx"), json.loads((folder / "genai_config.json").read_bytes())
    fault(model.graph, config)
    ir.save(model, target / "model.onnx", external_data="model.onnx.data")
    (target / "genai_config.json").write_text(json.dumps(config))
    return target
