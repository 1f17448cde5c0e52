"""Architecture detection, and absorb-bn with no flag, on checkpoints saved in mixed wrappings."""

import argparse
import time
from itertools import cycle
from pathlib import Path

import torch
import zoo
from common import parser, print_machine, print_table
from safetensors.torch import save_file

import modeltool

NAMES = zoo.names(
    """resnet26d seresnet18 ecaresnet26t res2net50_26w_4s resnest14d skresnet18 efficientnet_b0 tf_efficientnetv2_b0
    mobilenetv3_small_100 mobilenetv4_conv_small lcnet_050 ghostnet_050 rexnet_100 repvgg_a0 mobileone_s0 levit_128s
    regnety_002 dla34 dpn68 ese_vovnet19b_dw hrnet_w18_small mobilevit_xxs efficientvit_b0 repvit_m0_9
    convnext_atto vit_tiny_patch16_224 hgnetv2_b0""",
    """resnet18 resnet50 resnext50_32x4d densenet121 mobilenet_v2 mobilenet_v3_large mnasnet0_5 shufflenet_v2_x0_5
    efficientnet_b0 regnet_x_400mf squeezenet1_1 lraspp_mobilenet_v3_large r3d_18""",
)


def _prefixed(state: dict[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    return {prefix + name: tensor for name, tensor in state.items()}


WRAPPINGS = {
    "state dict": torch.save,
    "DDP": lambda state, path: torch.save({"model": _prefixed(state, "module."), "epoch": 3}, path),
    "Lightning": lambda state, path: torch.save({"state_dict": _prefixed(state, "model."), "global_step": 9}, path),
    "compiled": lambda state, path: torch.save(
        {"net": _prefixed(state, "_orig_mod."), "args": argparse.Namespace()}, path
    ),
    "safetensors": lambda state, path: save_file({name: one.contiguous() for name, one in state.items()}, path),
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
}


def absorbs(path: Path, name: str, model: torch.nn.Module, shape: tuple[int, ...]) -> str:
    try:
        report = modeltool.absorb_bn(path)
    except modeltool.InputError:
        return "asks for --arch"
    folded = modeltool.load(report.output, arch=name)
    return "yes" if modeltool.compare(model, folded, input_shape=shape, device="cpu").passed else "WRONG"


def main() -> None:
    work = parser(__doc__, needs_data=False).parse_args().work
    work.mkdir(parents=True, exist_ok=True)
    print_machine("timm")
    rows, path = [], work / "detection.pth"
    for name, wrapping in zip(NAMES, cycle(WRAPPINGS)):
        model, shape = zoo.build(name)
        WRAPPINGS[wrapping](model.state_dict(), path)
        start = time.perf_counter()
        found = [one.name for one in modeltool.inspect(path).architectures]
        seconds = time.perf_counter() - start
        rows.append(
            [
                name,
                wrapping,
                "yes" if name in found else "NO",
                len(found),
                f"{seconds:.2f}",
                absorbs(path, name, model, shape),
            ]
        )
    print_table(("model", "wrapping", "found", "candidates", "seconds", "absorb-bn"), rows)
    found, folded = (sum(row[at] == "yes" for row in rows) for at in (2, 5))
    print(f"{len(rows)} models: {found} found, {folded} folded with no flag, at most {max(row[4] for row in rows)} s")


if __name__ == "__main__":
    main()
