"""Using a file as an application does, which has the file and its description and knows nothing else of the model."""

import json
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from pydantic import TypeAdapter

from modeltool.core.examples import Arrays
from modeltool.core.manifest import DESCRIPTION_KEY
from modeltool.core.messages import stderr_into
from modeltool.core.steps import step_name
from modeltool.load.data import image_steps
from modeltool.load.data.images import Framing
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import LiteRtModel, to_codes
from modeltool.processing import after
from modeltool.processing.description import Document

_STEPS = {
    step_name(kind): TypeAdapter(kind)
    for kind in (
        *(image_steps.Grey, image_steps.Resize, image_steps.Frame, image_steps.Channels, image_steps.Normalise),
        *(after.BestClasses, after.ReadBoxes, after.ScoreBoxes, after.SelectBoxes, after.BoxesToPicture),
        *(after.MapsToPicture, after.ChooseMask),
    )
}


def description_in(model: OnnxModel | LiteRtModel) -> Document | None:
    """The description that the file holds, which is the text of its STEM.model.json."""
    if isinstance(model, OnnxModel):
        text = model.ir_model.metadata_props.get(DESCRIPTION_KEY)
    else:
        entries = (entry for entry in model.root.metadata or () if entry.name == DESCRIPTION_KEY.encode())
        text = next((model.root.buffers[entry.buffer].data.tobytes() for entry in entries), None)
    return json.loads(text) if text else None


def steps_in(entries: Sequence[Document] | None) -> list[Any] | None:
    """The steps of a list in a description, or None unless all of them are steps on pictures or their answers."""
    if entries is None or any(entry["step"] not in _STEPS for entry in entries):
        return None
    return [_STEPS[entry["step"]].validate_python(entry) for entry in entries]


def prepared_picture(steps: Sequence[Any], pixels: np.ndarray) -> tuple[np.ndarray, Framing]:
    """One RGB picture after the steps, without a batch axis."""
    image = Image.fromarray(pixels)
    original = resized = image.height, image.width
    offset = (0, 0)
    for step in steps:
        if isinstance(step, image_steps.Frame):
            offset = step.offset_for(*resized)
        if isinstance(step, image_steps.Grey | image_steps.Resize | image_steps.Frame):
            image = step.run(image)
        if isinstance(step, image_steps.Resize):
            resized = image.height, image.width
    array = np.asarray(image).reshape(image.height, image.width, -1)
    for step in steps:
        if isinstance(step, image_steps.Channels):
            array = step.run(array)
        elif isinstance(step, image_steps.Normalise):
            planes = step.run(array.transpose(2, 0, 1))
            array = planes if step.layout == "NCHW" else planes.transpose(1, 2, 0)
    scale = resized[0] / original[0], resized[1] / original[1]
    return array, Framing(original, (image.height, image.width), scale, offset)


def run_litert(model: LiteRtModel, feeds: Arrays, description: Document) -> Arrays:
    """Run the file through its signature, with no change to an input or an output but the described scales."""
    from ai_edge_litert.interpreter import Interpreter

    feeds = dict(feeds)
    for port in (port for port in description["inputs"] if "scale" in port):
        feeds[port["name"]] = to_codes(feeds[port["name"]], port["scale"], port["zero_point"], port["dtype"])
    with tempfile.TemporaryFile() as log, stderr_into(log):  # it announces its delegate there
        outputs = Interpreter(model_content=model.content).get_signature_runner()(**feeds)
    for port in (port for port in description["outputs"] if "scale" in port):
        values = (outputs[port["name"]].astype(np.float32) - port["zero_point"]) * np.float32(port["scale"])
        outputs[port["name"]] = values * np.array(port.get("factors", 1), np.float32)
    return outputs
