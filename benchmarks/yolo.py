"""`eval` beside Ultralytics' validator on the same ONNX files, for YOLO11n models trained on drawn shapes."""

import os
import shutil
from pathlib import Path

import drawings
from common import parser, print_machine, print_table

import modeltool

SUFFIXES = {"detect": "", "segment": "-seg", "pose": "-pose", "obb": "-obb"}
METRICS = {"map": "B", "mask_map": "M", "keypoint_map": "P"}
QUIET = {"plots": False, "workers": 0, "verbose": False, "exist_ok": True}
TRAINING = {"imgsz": 96, "batch": 16, "nbs": 16, "optimizer": "AdamW", "lr0": 0.003, "warmup_epochs": 0, "amp": False}
AUGMENTATION = {"scale": 0.2} | dict.fromkeys(("mosaic", "fliplr", "hsv_h", "hsv_s", "hsv_v"), 0)
BACKBONE_LAYERS = 11


def trained(folder: Path, task: str, start: Path | None, epochs: int) -> Path:
    from ultralytics import YOLO

    if not (path := folder / "model.pt").exists():
        last = start
        if start is None or task != "detect":
            model = YOLO(f"yolo11n{SUFFIXES[task]}.yaml")
            settings = TRAINING | AUGMENTATION | QUIET | {"freeze": start and BACKBONE_LAYERS, "cache": "ram"}
            model = model.load(start) if start else model
            model.train(data=folder / "data.yaml", epochs=epochs, val=False, project=folder, name="run", **settings)
            last = folder / "run/weights/last.pt"
        shutil.copy(last, path)
    return path


def main() -> None:
    arguments = parser(__doc__, needs_data=False)
    arguments.add_argument("tasks", nargs="*", default=list(SUFFIXES))
    arguments.add_argument("--start", type=Path, help="a YOLO11n detector of such shapes, whose backbone is kept")
    arguments.add_argument("--epochs", type=int, default=6, help="without --start, about 100 are needed")
    options = arguments.parse_args()
    os.environ["YOLO_OFFLINE"] = "1"
    import ultralytics.data.utils
    from ultralytics import YOLO

    ultralytics.data.utils.check_font = lambda *_: None  # which would download one
    rows = []
    for task in options.tasks:
        folder = options.work.absolute() / "yolo" / task
        data = folder / "data.yaml" if (folder / "data.yaml").exists() else drawings.write(folder, task)
        checkpoint = trained(folder, task, options.start, options.epochs)
        files = {
            "Ultralytics' export": YOLO(checkpoint).export(format="onnx", simplify=False),
            "int8": modeltool.quantize(checkpoint, data, calib_limit=128, effort="fast", floors=False).output,
        }
        for title, path in files.items():
            theirs = YOLO(path).val(data=data, project=folder, name="val", **QUIET).results_dict
            ours = modeltool.evaluate(path, data).metrics
            for name in (name for name in METRICS if name in ours):
                wanted = 100 * theirs[f"metrics/mAP50-95({METRICS[name]})"]
                rows.append((task, title, name, f"{wanted:.2f}", f"{ours[name]:.2f}", f"{ours[name] - wanted:+.2f}"))
    print_machine("ultralytics")
    print_table(("task", "file", "metric", "Ultralytics", "eval", "difference"), rows)


if __name__ == "__main__":
    main()
