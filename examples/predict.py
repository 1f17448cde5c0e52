"""Use a file that --end-to-end wrote, with onnxruntime and Pillow alone: python predict.py MODEL.onnx PICTURE..."""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

model, *pictures = sys.argv[1:]
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
names = json.loads(session.get_modelmeta().custom_metadata_map["modeltool.model"])["classes"]


def name_of(label):
    return names[label] if names else str(label)


for path in pictures:
    image = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
    outputs = session.run(None, {"image": image})
    answer = {output.name: value for output, value in zip(session.get_outputs(), outputs, strict=True)}
    print(path)
    if "mask" in answer:
        for label, count in zip(*np.unique(answer["mask"], return_counts=True), strict=True):
            print(f"  {name_of(label)} {count / answer['mask'].size:.2f}")
    for at, label in enumerate(answer.get("labels", ())):
        box = answer["boxes"][at].round().astype(int).tolist() if "boxes" in answer else []
        print(f"  {name_of(label)} {answer['scores'][at]:.2f}", *box)
