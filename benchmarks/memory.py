"""Peak memory on a 2 GB checkpoint, and as the data grows tenfold."""

import numpy as np
import subjects
import torch
from common import MODELTOOL, parser, print_machine, print_table, succeeded


def main() -> None:
    options = parser(__doc__).parse_args()
    work, rows = options.work, []
    subject = subjects.prepare("resnet50", options.data, work)
    print_machine()

    def measure(title: str, *arguments: object) -> None:
        done = succeeded(*MODELTOOL, *arguments)
        rows.append([title, f"{done.peak_bytes / 1e9:.2f}"])

    large = work / "large.pth"
    torch.save({f"layers.{at}.weight": torch.randn(4096, 8192) for at in range(15)}, large)
    for command in ("inspect", "params", "quantize"):
        measure(f"{command}, {large.stat().st_size / 1e9:.2f} GB checkpoint", command, large)
    large.unlink()
    for count in (130, 1300):
        measure(
            f"eval ResNet-18, {count} images",
            "eval",
            "hf:timm/resnet18.a1_in1k",
            "--data",
            options.data / "imagenet-val",
            "--limit",
            count,
        )
    # Only the amount matters here, so the same images repeat.
    for repeats in (1, 10):
        np.save(calib := work / "repeated.npy", np.tile(np.load(subject.calib)[:100], (repeats, 1, 1, 1)))
        measure(
            f"quantize ResNet-50, {100 * repeats} images",
            "quantize",
            subject.model,
            "--calib",
            calib,
            "-o",
            work / "memory.onnx",
        )
        calib.unlink()
    print_table(("command", "peak GB"), rows)


if __name__ == "__main__":
    main()
