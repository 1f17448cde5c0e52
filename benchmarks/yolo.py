"""modeltool's mAP beside that of Ultralytics' own validator, on a detector that Ultralytics trains on drawn shapes."""

import os
from pathlib import Path

import numpy as np
import yaml
from common import parser, print_machine, print_table
from PIL import Image, ImageDraw

import modeltool

SIDE = 96
SHAPES = ("disc", "box", "wedge")


def draw_split(folder: Path, split: str, count: int, seed: int) -> None:
    """Images of mixed sizes and aspect ratios, all larger than the network's input."""
    random = np.random.default_rng(seed)
    for kind in ("images", "labels"):
        (folder / kind / split).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        size = random.integers(140, 260, 2)
        image = Image.fromarray(random.integers(0, 110, (6, 6, 3), np.uint8)).resize(tuple(size))
        pen, rows = ImageDraw.Draw(image), []
        for shape in random.integers(0, len(SHAPES), random.integers(0, 4)):
            extent = random.integers(30, 80, 2)
            corner = random.integers(0, size - extent)
            (left, top), (right, bottom) = corner, corner + extent - 1
            colour = tuple(map(int, random.integers(120, 256, 3)))
            if SHAPES[shape] == "wedge":
                pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
            else:
                (pen.ellipse if SHAPES[shape] == "disc" else pen.rectangle)((left, top, right, bottom), colour)
            rows.append(" ".join(map(str, (shape, *(corner + extent / 2) / size, *extent / size))))
        image.save(folder / "images" / split / f"{number}.png")
        (folder / "labels" / split / f"{number}.txt").write_text("\n".join(rows))


def trained(folder: Path) -> Path:
    from ultralytics import YOLO
    from ultralytics.nn.tasks import yaml_model_load

    if not (best := folder / "run/weights/best.pt").exists():
        draw_split(folder, "train", 320, 0)
        draw_split(folder, "val", 300, 1)
        data = {"path": str(folder), "train": "images/train", "val": "images/val", "names": list(SHAPES)}
        (folder / "data.yaml").write_text(yaml.safe_dump(data))
        config = yaml_model_load("yolov8n.yaml") | {"scales": {"n": [0.33, 0.125, 1024]}}
        (folder / "yolov8n-narrow.yaml").write_text(yaml.safe_dump(config))
        settings = {"epochs": 16, "nbs": 16, "optimizer": "AdamW", "lr0": 0.006, "warmup_epochs": 0, "mosaic": 0}
        quiet = {"val": False, "plots": False, "amp": False, "workers": 0, "verbose": False, "exist_ok": True}
        YOLO(folder / "yolov8n-narrow.yaml").train(
            data=folder / "data.yaml", imgsz=SIDE, project=folder, name="run", **settings, **quiet
        )
    return best


def by_pycocotools(folder: Path, detections: Path) -> list[float]:
    """Ultralytics' own boxes under COCO's formula, which tells a gap in the boxes from one in the formula."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth, images, boxes = COCO(), sorted((folder / "images/val").glob("*.png")), []
    for image in images:
        size = np.array(Image.open(image).size)
        for row in (folder / "labels/val" / f"{image.stem}.txt").read_text().splitlines():
            shape, centre, extent = np.split(np.array(row.split(), float), [1, 3])
            box = {"bbox": [*(centre - extent / 2) * size, *extent * size], "area": (extent * size).prod()}
            owners = {"image_id": int(image.stem), "category_id": int(shape[0]) + 1}
            boxes.append({"id": len(boxes) + 1, "iscrowd": 0, **box, **owners})
    categories = [{"id": number} for number, _ in enumerate(SHAPES, 1)]
    truth.dataset = {
        "images": [{"id": int(one.stem)} for one in images],
        "annotations": boxes,
        "categories": categories,
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(str(detections)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[:2]


def main() -> None:
    folder = parser(__doc__, needs_data=False).parse_args().work.absolute() / "yolo"
    os.environ["YOLO_OFFLINE"] = "1"
    from ultralytics import YOLO

    best, data = trained(folder), folder / "data.yaml"
    rows = []
    for title, rect in (("Ultralytics, square inputs", False), ("Ultralytics, rectangular batches", True)):
        files = {"project": folder, "name": "val", "exist_ok": True, "plots": False, "save_json": True}
        found = YOLO(best).val(data=data, rect=rect, **files).box
        rows.append((title, f"{100 * found.map:.2f}", f"{100 * found.map50:.2f}"))
        again = by_pycocotools(folder, folder / "val/predictions.json")
        rows.append(("the same boxes, scored by pycocotools", *(f"{100 * one:.2f}" for one in again)))
    ours = modeltool.evaluate(best, data).metrics
    rows.append(("modeltool eval", f"{ours['map']:.2f}", f"{ours['map50']:.2f}"))
    print_machine("ultralytics")
    print_table(("validator", "mAP 50-95", "mAP 50"), rows)


if __name__ == "__main__":
    main()
