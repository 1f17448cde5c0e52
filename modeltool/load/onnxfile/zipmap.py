"""ZipMap, with which converted classifiers label their scores. onnx-ir has no map type.

While a model is open, each such output is the plain tensor of scores, and its labels wait in the metadata.
"""

import json
from pathlib import Path

import onnx
from onnx import helper

ZIPMAP_KEY = "modeltool.zipmap"
_DOMAIN = "ai.onnx.ml"


def detach(proto: onnx.ModelProto) -> None:
    """Replace each ZipMap that gives an output by an Identity, in place."""
    graph, labels = proto.graph, {}
    makers = {name: node for node in graph.node for name in node.output}
    for output in (output for output in graph.output if _holds_maps(output.type)):
        node = makers.get(output.name)
        if node is not None and node.op_type == "ZipMap":
            given = next(filter(None, map(helper.get_attribute_value, node.attribute)))
            labels[output.name] = [label.decode() if isinstance(label, bytes) else label for label in given]
            node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
            output.type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, len(given)]))
    for value in [value for value in graph.value_info if _holds_maps(value.type)]:
        graph.value_info.remove(value)
    if labels:
        proto.metadata_props.add(key=ZIPMAP_KEY, value=json.dumps(labels))


def _holds_maps(kind: onnx.TypeProto) -> bool:
    return kind.sequence_type.elem_type.HasField("map_type")


def reattach(path: Path) -> None:
    """Give a written file its ZipMaps back."""
    proto = onnx.load(path, "protobuf", load_external_data=False)
    (entry,) = (entry for entry in proto.metadata_props if entry.key == ZIPMAP_KEY)
    labels = json.loads(entry.value)
    proto.metadata_props.remove(entry)
    taken = {name for node in proto.graph.node for name in node.output}
    for output in (output for output in proto.graph.output if output.name in labels):
        scores = max(taken, key=len) + f"/{output.name}_scores"  # longer than any other name
        for names in (names for node in proto.graph.node for names in (node.input, node.output)):
            names[:] = [scores if name == output.name else name for name in names]
        is_text = isinstance(labels[output.name][0], str)
        attribute = {"classlabels_strings" if is_text else "classlabels_int64s": labels[output.name]}
        proto.graph.node.append(helper.make_node("ZipMap", [scores], [output.name], domain=_DOMAIN, **attribute))
        key = onnx.TensorProto.STRING if is_text else onnx.TensorProto.INT64
        maps = helper.make_map_type_proto(key, helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, []))
        output.type.CopyFrom(helper.make_sequence_type_proto(maps))
    if all(opset.domain != _DOMAIN for opset in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    onnx.save(proto, path, "protobuf")
