"""The main job on ResNet-18, by the command line; the sample pipeline; and the time that analyze takes."""

import json
import shutil

import subjects
from common import MODELTOOL, ROOT, parser, print_machine, print_table, succeeded

MODEL = "hf:timm/resnet18.a1_in1k"


def command(*arguments: object) -> dict:
    return json.loads(succeeded(*MODELTOOL, *arguments, "--json").stdout)


def main() -> None:
    options = parser(__doc__).parse_args()
    work, scored, calib = options.work / "main", options.data / "imagenet-val", options.data / "imagenet-calib"
    shutil.rmtree(work, ignore_errors=True)
    print_machine()
    folded = command("absorb-bn", MODEL, "-o", work / "folded.pth")
    command("export", work / "folded.pth")
    report = command("quantize", work / "folded.onnx", "--calib", calib, "--data", scored, "-o", work / "int8.onnx")
    compared = command("compare", MODEL, work / "int8.onnx", "--data", scored, "--device", "cpu")
    timed = command("bench", work / "folded.onnx", work / "int8.onnx", "--seconds", 5)["results"][1]
    sample = shutil.copytree(ROOT / "sample_models", work / "sample", ignore=shutil.ignore_patterns(".*", "*-out"))
    runs = [succeeded(*MODELTOOL, "run", sample).seconds for _ in range(2)]
    resnet50 = subjects.prepare("resnet50", options.data, options.work)
    rows = {
        "float top-1": f"{report['evaluation']['baseline']['baseline']:.2f}",
        "BN layers folded": f"{len(folded['folded'])}, outputs within {folded['max_relative_error']:.0e}",
        "int8 top-1": f"{report['evaluation']['top1']:.2f}",
        "fidelity, 256 scored images": f"{compared['comparisons'][0]['outputs'][0]['fidelity_db']:.1f} dB",
        "size": f"{report['size_bytes'] / 1e6:.2f} MB",
        "QLinearConv": report["kernels"]["QLinearConv"],
        "speed-up": "{:.2f} ({:.2f} to {:.2f})".format(timed["speedup"], *timed["speedup_spread"]),
        "sample run, first and second": "{:.1f} s, {:.1f} s".format(*runs),
        "analyze, ResNet-50": f"{succeeded(*MODELTOOL, 'analyze', resnet50.model, '--calib', calib).seconds:.0f} s",
        "--help": f"{min(succeeded(*MODELTOOL, '--help').seconds for _ in range(5)):.2f} s",
    }
    print_table(("", "measured"), rows.items())


if __name__ == "__main__":
    main()
