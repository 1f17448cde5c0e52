"""export and compare on architectures of every kind. Each is a true copy, so any failure is a false alarm."""

import sys

import torch
import zoo
from common import parser, print_machine, print_table
from torch import nn

import modeltool

NAMES = zoo.names(
    """resnet18d seresnet18 tf_efficientnet_lite0 mobilenetv3_small_100 mobilenetv4_conv_small ghostnet_050 repvgg_a0
    regnety_002 convnext_atto nf_regnet_b0 vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 levit_128s mobilevit_xxs
    poolformer_s12 pvt_v2_b0 mixer_s32_224""",
    """resnet50 mobilenet_v2 shufflenet_v2_x0_5 squeezenet1_1 googlenet r3d_18 fcn_resnet50 deeplabv3_mobilenet_v3_large
    lraspp_mobilenet_v3_large""",
)


class Recurrent(nn.Module):
    def __init__(self, cell: nn.RNNBase) -> None:
        super().__init__()
        self.cell, self.head = cell, nn.Linear(cell.hidden_size * (1 + cell.bidirectional), 5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.cell(x)[0][:, -1])


SEQUENCES = {
    "LSTM": lambda: Recurrent(nn.LSTM(32, 64, 2, batch_first=True)),
    "bidirectional GRU": lambda: Recurrent(nn.GRU(32, 64, batch_first=True, bidirectional=True)),
    "RNN": lambda: Recurrent(nn.RNN(32, 64, batch_first=True)),
    "TransformerEncoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2),
}


def main() -> None:
    arguments = parser(__doc__, needs_data=False)
    arguments.add_argument("--models", nargs="+", default=[*SEQUENCES, *NAMES])
    options = arguments.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    print_machine("timm")
    rows, path = [], options.work / "export.onnx"
    for name in options.models:
        model, shape = (SEQUENCES[name]().eval(), (1, 20, 32)) if name in SEQUENCES else zoo.build(name)
        try:
            exporter = modeltool.export(model, output=path, input_shape=shape).exporter
        except modeltool.ModeltoolError as error:
            rows.append([name, str(error)[:300], "", "", "not exported"])
        else:
            (found,) = modeltool.compare(model, path, input_shape=shape, layers=True, device="cpu").comparisons
            verdict = (
                "FAILED"
                if not found.passed
                else f"alarm at {found.first_divergence}"
                if found.first_divergence
                else "passed"
            )
            rows.append(
                [
                    name,
                    exporter,
                    f"{max(one.max_relative_error for one in found.outputs):.0e}",
                    len(found.layers),
                    verdict,
                ]
            )
        print(*rows[-1], file=sys.stderr)
    print_table(("model", "exporter", "error", "layers compared", "compare --layers"), rows)
    print(f"{len(rows)} models: {sum(row[-1] == 'passed' for row in rows)} passed")


if __name__ == "__main__":
    main()
