"""timm and torchvision architectures with random weights and BN statistics."""

import timm
import torch
import torchvision
from torch import nn


def build(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    """A model named as for --arch, and a small input shape that it takes."""
    torch.manual_seed(0)
    library, _, short = name.partition(":")
    if library == "timm":
        model = timm.create_model(short)
        is_fixed = model.pretrained_cfg.get("fixed_input_size")
        shape = tuple(model.pretrained_cfg["input_size"]) if is_fixed else (3, 128, 128)
    else:
        home = torchvision.models.get_model_builder(short).__module__
        options = {"weights_backbone": None} if "segmentation" in home or "detection" in home else {}
        options |= {"min_size": 128, "max_size": 128} if "rcnn" in home or "retina" in home or "fcos" in home else {}
        options |= {"init_weights": False} if short in ("googlenet", "inception_v3") else {}
        model = torchvision.models.get_model(short, **options)
        side = 224 if short.startswith(("vit", "maxvit")) else 128
        shape = (3, 16, 224, 224) if short == "s3d" else (3, 4, 56, 56) if "video" in home else (3, side, side)
    return randomised(model.eval(), shape), (1, *shape)


def randomised(model: nn.Module, shape: tuple[int, ...]) -> nn.Module:
    """Statistics near those of each layer's real input, so that the signal neither dies nor explodes."""

    def set_statistics(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        spread = float(inputs[0].std().nan_to_num()) or 1.0
        layer.running_mean.normal_(float(inputs[0].mean()), 0.3 * spread)
        layer.running_var.uniform_(0.5 * spread**2, 2 * spread**2)
        if layer.weight is not None:
            layer.weight.uniform_(0.5, 1.2)
            layer.bias.normal_(0, 0.3)

    for weight in (one for one in model.parameters() if one.ndim > 1 and not one.any()):
        nn.init.normal_(weight, std=0.02)  # a head that starts at zero would hide every error
    hooks = [layer.register_forward_pre_hook(set_statistics) for layer in batch_norms(model)]
    with torch.no_grad():
        model(torch.randn(1, *shape))
    for hook in hooks:
        hook.remove()
    return model


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if getattr(layer, "running_var", None) is not None]


def names(timm_names: str, torchvision_names: str) -> list[str]:
    return [f"timm:{one}" for one in timm_names.split()] + [f"torchvision:{one}" for one in torchvision_names.split()]
