"""absorb-bn against torch.fx fusion and the onnxscript optimizer, on architectures with random BN statistics."""

import contextlib
import functools
import io
import logging
import sys
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
import zoo
from common import parser, print_machine, print_table
from torch.fx.experimental.optimization import fuse

import modeltool
from modeltool.load.checkpoint.calling import named_outputs
from modeltool.verify.difference import differences, worst_error
from modeltool.verify.timing import interleaved, speed_up

NAMES = zoo.names(
    """resnet18d resnet26t seresnet18 ecaresnet26t resnetblur18 resnetv2_50 res2net50_26w_4s resnest14d skresnet18
    tf_efficientnet_b0 efficientnet_lite0 tf_efficientnetv2_b0 mixnet_s mobilenetv3_small_100 mobilenetv4_conv_small
    mobilenetv1_100 fbnetc_100 lcnet_050 ghostnet_050 rexnet_100 repvgg_a0 mobileone_s0 levit_128s regnety_002
    dla34 dpn68 cspresnet50 darknet17 ese_vovnet19b_dw hrnet_w18_small selecsls42 legacy_xception mobilevit_xxs
    mobilevitv2_050 efficientvit_m0 efficientvit_b0 repvit_m0_9 fastvit_t8 tiny_vit_5m_224 efficientformer_l1
    hgnetv2_b0 starnet_s050""",
    """resnet18 resnext50_32x4d vgg11_bn densenet121 googlenet inception_v3 mobilenet_v2 mobilenet_v3_large mnasnet0_5
    shufflenet_v2_x0_5 efficientnet_b0 regnet_x_400mf fcn_resnet50 deeplabv3_mobilenet_v3_large
    lraspp_mobilenet_v3_large s3d
    ssdlite320_mobilenet_v3_large fasterrcnn_mobilenet_v3_large_fpn retinanet_resnet50_fpn r3d_18 mc3_18 r2plus1d_18""",
)
WRONG = 1e-3


def outputs(model: torch.nn.Module, x: torch.Tensor) -> dict[str, np.ndarray]:
    """For a detector also the head's raw outputs, since random weights may detect nothing."""
    found, head = {}, getattr(getattr(model, "rpn", model), "head", None) if hasattr(model, "transform") else None
    hook = head and head.register_forward_hook(lambda _m, _x, y: found.update(named_outputs({"head": y})))
    with torch.no_grad():
        found |= named_outputs(model(x))
    if hook:
        hook.remove()
    return {name: one.numpy() for name, one in found.items()}


def running_norms(model: torch.nn.Module, x: torch.Tensor) -> int:
    ran = set()
    hooks = [layer.register_forward_hook(lambda layer, *_: ran.add(layer)) for layer in zoo.batch_norms(model)]
    outputs(model, x)
    for hook in hooks:
        hook.remove()
    return len(ran)


def by_fx(model: torch.nn.Module, x: torch.Tensor) -> int | None:
    """None where it fails or changes the outputs."""
    with contextlib.suppress(Exception):
        fused = fuse(model)
        left = sum(node.target is torch.nn.functional.batch_norm for node in fused.graph.nodes) + running_norms(
            fused, x
        )
        if worst_error(differences([(outputs(model, x), outputs(fused, x))])) < WRONG:
            return running_norms(model, x) - left
    return None


def by_onnxscript(model: torch.nn.Module, x: torch.Tensor) -> int | None:
    with contextlib.suppress(Exception):
        file, mode = io.BytesIO(), torch.onnx.TrainingMode.PRESERVE  # keeps the exporter from folding
        torch.onnx.export(model, (x,), file, dynamo=False, opset_version=18, do_constant_folding=False, training=mode)
        graph = ir.from_proto(onnx.load_from_string(file.getvalue()))
        before = sum(node.op_type == "BatchNormalization" for node in graph.graph.all_nodes())
        onnxscript.optimizer.optimize(graph)
        return before - sum(node.op_type == "BatchNormalization" for node in graph.graph.all_nodes())
    return None


def main() -> None:
    arguments = parser(__doc__, needs_data=False)
    arguments.add_argument("--models", nargs="+", default=NAMES)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print_machine("timm", "onnxscript")
    rows, totals, gains, wrong, behind = [], np.zeros(4, int), [], 0, 0
    for name in arguments.parse_args().models:
        model, shape = zoo.build(name)
        x, report = torch.randn(shape), modeltool.absorb_bn(model, input_shape=shape)
        error = worst_error(differences([(outputs(model, x), outputs(report.model, x))]))
        speed = speed_up(*interleaved([functools.partial(outputs, one, x) for one in (model, report.model)], 0.3, 2).T)
        counts = [running_norms(model, x), len(report.folded), by_fx(model, x), by_onnxscript(model, x)]
        totals += [one or 0 for one in counts]
        wrong, behind = wrong + (error > WRONG), behind + (counts[1] < max(one or 0 for one in counts[2:]))
        gains.append(speed.ratio)
        rows.append([name, *("fails" if one is None else one for one in counts), f"{error:.0e}", f"{speed.ratio:.2f}"])
        print(*rows[-1], file=sys.stderr)
    print_table(
        ("model", "BN layers that run", "modeltool", "torch.fx", "onnxscript", "error", "speed-up"),
        [*rows, ["all", *totals]],
    )
    print(f"{len(rows)} models: {wrong} wrong, {behind} behind a peer, median speed-up {np.median(gains):.2f}")


if __name__ == "__main__":
    main()
