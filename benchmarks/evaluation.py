"""eval against a plain DataLoader loop, and the same images as a list, as WordNet-named folders and as a tar."""

import shutil
import tarfile
from pathlib import Path
from timeit import timeit

import numpy as np
import timm
import torch
from common import parser, print_machine, print_table
from PIL import Image

import modeltool

NAME = "timm/resnet18.a1_in1k"
_TIMED_EVERY, _ROUNDS = 4, 5  # short turns, so that the machine's drift reaches every contender alike


class Listed(torch.utils.data.Dataset):
    def __init__(self, samples: list[tuple[Path, int]], transform: object) -> None:
        self.samples, self.transform = samples, transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, at: int) -> tuple[torch.Tensor, int]:
        path, label = self.samples[at]
        return self.transform(Image.open(path).convert("RGB")), label


def plain_loop(samples: list[tuple[Path, int]], workers: int) -> float:
    model = timm.create_model(f"hf-hub:{NAME}", pretrained=True).eval()
    data = Listed(samples, timm.data.create_transform(**timm.data.resolve_data_config(model=model)))
    with torch.no_grad():
        hits = sum(
            int((model(x).argmax(1) == y).sum()) for x, y in torch.utils.data.DataLoader(data, 32, num_workers=workers)
        )
    return 100 * hits / len(samples)


def main() -> None:
    options = parser(__doc__).parse_args()
    listing, folders = options.data / "imagenet-val/dataset.txt", options.work / "wordnet"
    samples = [
        (listing.parent / path, int(label))
        for path, label in (line.split(",") for line in listing.read_text().splitlines())
    ]
    wordnet = timm.data.ImageNetInfo().label_names()
    for path, label in samples:
        (folders / wordnet[label]).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folders / wordnet[label])
    with tarfile.open(options.work / "wordnet.tar", "w") as archive:
        archive.add(folders, "val")
    print_machine()
    layouts = {"list": listing, "folders": folders, "tar": options.work / "wordnet.tar"}
    scores = [[title, f"{modeltool.evaluate(f'hf:{NAME}', data).top1:.2f}"] for title, data in layouts.items()]
    print_table(("layout", "top-1"), scores)
    few = samples[::_TIMED_EVERY]
    (short := options.work / "timed.txt").write_text("".join(f"{path.resolve()},{label}\n" for path, label in few))
    contenders = {
        "eval": lambda: modeltool.evaluate(f"hf:{NAME}", short),
        "DataLoader, no workers": lambda: plain_loop(few, 0),
        "DataLoader, 2 workers": lambda: plain_loop(few, 2),
    }
    seconds = np.array([[timeit(score, number=1) for score in contenders.values()] for _ in range(_ROUNDS)])
    rows = [
        [title, f"{np.median(one):.1f} ({one.min():.1f} to {one.max():.1f})"]
        for title, one in zip(contenders, seconds.T, strict=True)
    ]
    print_table((f"{len(few)} images", "median seconds (range)"), rows)


if __name__ == "__main__":
    main()
