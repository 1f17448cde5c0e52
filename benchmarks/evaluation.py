"""eval against a plain DataLoader loop, and the same images as a list, as WordNet-named folders and as a tar."""

import shutil
import tarfile
import time
from pathlib import Path

import timm
import torch
from common import parser, print_machine, print_table
from PIL import Image

import modeltool

NAME = "timm/resnet18.a1_in1k"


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
    modeltool.evaluate(f"hf:{NAME}", listing, limit=32)  # so that no contender pays for imports and downloads
    contenders = {
        "DataLoader, no workers": lambda: plain_loop(samples, 0),
        "eval, list": lambda: modeltool.evaluate(f"hf:{NAME}", listing).top1,
        "DataLoader, 2 workers": lambda: plain_loop(samples, 2),
        "eval, folders": lambda: modeltool.evaluate(f"hf:{NAME}", folders).top1,
        "eval, tar": lambda: modeltool.evaluate(f"hf:{NAME}", options.work / "wordnet.tar").top1,
    }
    rows = []
    for title, score in contenders.items():
        start = time.perf_counter()
        rows.append([title, f"{score():.2f}", f"{time.perf_counter() - start:.1f}"])
    print_table(("", "top-1", "seconds"), rows)


if __name__ == "__main__":
    main()
