"""Architectures of five libraries, each built with random weights and saved as its own users save it."""

import contextlib
import copy
import functools
import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
import zoo
from torch import nn

from modeltool.load.libraries.building import without_memory

MOST_PARAMETERS = 200e6
THINNED_FROM = 5e6  # parameters
SIDE = 64
_LARGE = re.compile(r"base|large|huge|giant|gigantic|so\d+m|_\d?x+l|_b[3-8]|(101|152|200|269)|_(384|448|512)")

_TORCHVISION = """squeezenet1_0 squeezenet1_1 shufflenet_v2_x0_5 mnasnet0_5 mobilenet_v2 mobilenet_v3_small
lraspp_mobilenet_v3_large ssdlite320_mobilenet_v3_large regnet_x_400mf regnet_y_400mf efficientnet_b0 googlenet
resnet18 vit_b_32 fasterrcnn_mobilenet_v3_large_320_fpn deeplabv3_mobilenet_v3_large mc3_18 raft_small convnext_tiny
swin_t swin_v2_t efficientnet_v2_s resnext50_32x4d densenet121 retinanet_resnet50_fpn fcos_resnet50_fpn fcn_resnet50
maskrcnn_resnet50_fpn keypointrcnn_resnet50_fpn swin3d_t inception_v3 r3d_18 r2plus1d_18 maxvit_t ssd300_vgg16 alexnet
vgg11_bn"""
_DECODERS = "Unet UnetPlusPlus MAnet Linknet FPN PSPNet DeepLabV3 DeepLabV3Plus PAN UPerNet Segformer"
_ENCODERS = "resnet18 mobilenet_v2 efficientnet-b0 mit_b0 mobileone_s0 timm-tf_efficientnet_lite0"
_YOLO = """yolov3-tiny yolov5n yolov5n-p6 yolov6n yolov8n yolov8n-seg yolov8n-pose yolov8n-cls yolov8n-obb
yolov8n-ghost yolov8n-p2 yolov8n-rtdetr yolov9t yolov10n yolo11n yolo11n-seg yolo11n-pose yolo11n-cls yolo11n-obb
yolo12n yolo12n-cls yolo26n yolo26n-seg yolo26n-pose yolo26n-cls yolo26n-obb"""
_TEXT = """albert bert bert-generation big_bird camembert convbert data2vec-text deberta deberta-v2 distilbert electra
ernie esm flaubert fnet layoutlm longformer luke markuplm megatron-bert mobilebert modernbert mpnet nystromformer
rembert roberta roberta-prelayernorm roc_bert roformer splinter squeezebert xlm xlm-roberta xlm-roberta-xl yoso
canine clip_text_model eurobert ibert lilt mra nomic_bert tapas"""
_VISION = """beit bit convnext convnextv2 cvt data2vec-vision deit dinov2 dinov2_with_registers focalnet hiera ijepa
levit mobilenet_v1 mobilenet_v2 mobilevit mobilevitv2 poolformer pvt pvt_v2 regnet resnet segformer swiftformer swin
swinv2 vit vit_msn yolos aimv2_vision_model clip_vision_model dinov3_convnext dinov3_vit dpt efficientnet glpn
mlcd_vision_model pixio siglip_vision_model vitdet"""
_AUDIO = "data2vec-audio hubert sew sew-d unispeech unispeech-sat wav2vec2 wav2vec2-conformer wavlm"
_SMALL = {"num_hidden_layers": 2, "vocab_size": 1000, "hidden_size": 96, "intermediate_size": 192,
          "num_attention_heads": 4, "embedding_size": 96, "entity_vocab_size": 100, "pad_token_id": 0,
          "image_size": SIDE, "dim": 96, "hidden_dim": 192, "n_layers": 2, "emb_dim": 96, "n_heads": 4,
          "num_key_value_heads": 4, "head_dim": 24, "input_embedding_size": 96, "output_embedding_size": 96,
          "entity_emb_size": 96, "pooler_hidden_size": 96}  # fmt: skip


@dataclass(frozen=True)
class Saved:
    module: nn.Module  # the reference, whose leading outputs the ONNX file must match
    path: Path
    inputs: dict[str, np.ndarray]  # samples to calibrate on, and some more to check with
    options: dict[str, Any] = field(default_factory=dict)


def names(work: Path) -> list[str]:
    """List every architecture, roughly the cheapest first, with the libraries taking turns."""
    groups = [
        [f"timm:{name}" for name in _smallest_of_timm(work / "timm-sizes.json")],
        [f"torchvision:{name}" for name in _TORCHVISION.split()],
        [f"smp:{name}/tu-mobilenetv3_small_050" for name in _DECODERS.split()]
        + [f"smp:Unet/{name}" for name in _ENCODERS.split()],
        [f"yolo:{name}" for name in _YOLO.split()],
        [f"transformers:{name}" for name in _VISION.split()],
    ]
    mixed = sorted((at / len(group), name) for group in groups for at, name in enumerate(group))
    return [f"transformers:{name}" for name in f"{_TEXT} {_AUDIO}".split()] + [name for _, name in mixed]


def is_vision(name: str) -> bool:
    return name.removeprefix("transformers:") not in f"{_TEXT} {_AUDIO}".split()


def _smallest_of_timm(cache: Path) -> list[str]:
    """A family is the models of one source file whose names start with the same word. Smallest first."""
    families: dict[tuple[str, str], list[str]] = {}
    for name in timm.list_models(exclude_filters="test_*"):
        home = timm.models.model_entrypoint(name).__module__
        families.setdefault((home, re.match(r"[a-z]+", name)[0]), []).append(name)
    # Building the large members only to count their parameters would take minutes.
    groups = [[name for name in group if not _LARGE.search(name)] or group for group in families.values()]
    sizes = json.loads(cache.read_text()) if cache.exists() else {}
    for name in (name for group in groups for name in group if name not in sizes):
        with without_memory():
            sizes[name] = sum(one.numel() for one in timm.create_model(name).parameters())
        cache.write_text(json.dumps(sizes))
    smallest = sorted((min(group, key=sizes.get) for group in groups), key=sizes.get)
    return [name for name in smallest if sizes[name] <= MOST_PARAMETERS]


def save(name: str, folder: Path, count: int) -> Saved:
    torch.manual_seed(0)
    library, _, short = name.partition(":")
    return _SAVERS[library](short, folder, count)


def _images(count: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((count, *shape), np.float32)


def _state_dict(module: nn.Module, shape: tuple[int, ...], folder: Path, count: int, **options: Any) -> Saved:
    torch.save(zoo.randomised(module.eval(), shape).state_dict(), folder / "model.pth")
    return Saved(module, folder / "model.pth", {"x": _images(count, shape)}, {"input_shape": (1, *shape), **options})


def _runs(module: nn.Module, shape: tuple[int, ...]) -> bool:
    try:
        with torch.no_grad():
            module.eval()(torch.zeros(1, *shape))
    except (RuntimeError, AssertionError, ValueError, IndexError, AttributeError):
        return False
    return True


def _small_shape(module: nn.Module, usual: tuple[int, ...]) -> tuple[int, ...]:
    return (usual[0], SIDE, SIDE) if len(usual) == 3 and _runs(module, (usual[0], SIDE, SIDE)) else usual


def _without_repeats(build: Callable[..., nn.Module], **args: Any) -> nn.Module:
    """Build a module, and keep only the first of each row of blocks that have the same layers and settings."""
    module = build(**args)
    for row in [one for one in module.modules() if isinstance(one, nn.Sequential | nn.ModuleList)]:
        looks = [(re.sub(r"drop_prob=[\d.]+|p=[\d.]+", "", repr(one)), getattr(one, "shift_size", 0)) for one in row]
        for at in reversed(range(1, len(row))):
            if looks[at] in looks[max(0, at - 2) : at] and len(list(row[at].parameters())) > 2:
                del row[at]
    return module


def _thinned(
    build: Callable[..., nn.Module], args: dict[str, Any], shape: tuple[int, ...], name: str
) -> tuple[nn.Module, dict[str, Any]]:
    """The module and the options that load it. A large one loses its repeated blocks, if it still runs then."""
    with contextlib.nullcontext() if name.startswith("torchvision") else without_memory():  # its RegNet reads values
        is_large = sum(one.numel() for one in build(**args).parameters()) > THINNED_FROM
    factory = functools.partial(_without_repeats, build, **args)
    if is_large and _runs(module := factory().eval(), shape):
        return module, {"arch": lambda: factory()}
    if not _runs(module := build(**args).eval(), shape):
        raise ValueError(f"{name} does not run on {shape}")
    return module, {"arch": name, "arch_args": {k: v for k, v in args.items() if k != "weights_backbone"}}


def _timm(name: str, folder: Path, count: int) -> Saved:
    args = {"num_classes": 10}
    with without_memory():
        settings = timm.create_model(name).pretrained_cfg
    usual = tuple(settings["input_size"])
    sizes = [{"img_size": side} for side in (SIDE, 2 * SIDE) if settings.get("fixed_input_size")]
    for size in (*sizes, {}):
        try:
            shape = (3, size["img_size"], size["img_size"]) if size else usual
            module, options = _thinned(functools.partial(timm.create_model, name), args | size, shape, f"timm:{name}")
        except (RuntimeError, AssertionError, ValueError, TypeError):  # it does not take that size
            continue
        return _state_dict(module, _small_shape(module, shape), folder, count, **options)
    raise ValueError(f"{name} runs at no size")


def _torchvision(name: str, folder: Path, count: int) -> Saved:
    home = torchvision.models.get_model_builder(name).__module__
    if "optical_flow" in home:
        module = torchvision.models.get_model(name).eval()
        torch.save(module.state_dict(), folder / "model.pth")
        frames = np.tanh(_images(count, (2, 3, 128, 128)))
        inputs = {"image1": frames[:, 0], "image2": frames[:, 1]}
        return Saved(module, folder / "model.pth", inputs, {"arch": f"torchvision:{name}"})
    args: dict[str, Any] = {"num_classes": 10}
    args |= {"min_size": 96, "max_size": 96} if re.search("rcnn|retina|fcos", home) else {}
    args |= {"aux_logits": False, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
    no_download = {"weights_backbone": None} if re.search("segmentation|detection", home) else {}
    shape = (3, 4, 32, 32) if "video" in home else (3, 224, 224)
    build = functools.partial(torchvision.models.get_model, name)
    module, options = _thinned(build, args | no_download, shape, f"torchvision:{name}")
    return _state_dict(module, _small_shape(module, shape), folder, count, **options)


def _smp(name: str, folder: Path, count: int) -> Saved:
    import segmentation_models_pytorch as smp

    decoder, encoder = name.split("/")
    args = {"encoder_name": encoder, "classes": 3}
    if stride := inspect.signature(getattr(smp, decoder)).parameters.get("encoder_output_stride"):
        args[stride.name] = stride.default  # the weights do not show it
    module = smp.create_model(decoder, encoder_weights=None, **args)
    options = {"arch": f"smp:{decoder}", "arch_args": args}
    return _state_dict(module, _small_shape(module, (3, 128, 128)), folder, count, **options)


def _yolo(name: str, folder: Path, count: int) -> Saved:
    from ultralytics import RTDETR, YOLO

    side = 2 * SIDE if re.search("p6|rtdetr", name) else SIDE
    module = zoo.randomised((RTDETR if "rtdetr" in name else YOLO)(f"{name}.yaml").model.eval(), (3, side, side)).half()
    torch.save({"model": copy.deepcopy(module), "ema": None, "train_args": {"imgsz": side}}, folder / "best.pt")
    return Saved(module.float(), folder / "best.pt", {"x": _images(count, (3, side, side))})


def _transformers(name: str, folder: Path, count: int) -> Saved:
    import transformers

    config, is_vision = transformers.AutoConfig.for_model(name), name in _VISION.split()
    is_flat = isinstance(getattr(config, "hidden_size", None), int) and not hasattr(config, "depths")
    for key, value in (_SMALL if is_flat else {}).items():
        if hasattr(config, key) and isinstance(getattr(config, key), int | None):
            setattr(config, key, value)
    if hasattr(config, "conv_dim"):
        config.conv_dim = [32] * len(config.conv_dim)
    if isinstance(getattr(config, "depths", None), list | tuple):
        config.depths = [min(depth, 2 if "swin" in name else 1) for depth in config.depths]
    if is_flat:
        config = type(config)(**{k: v for k, v in config.to_diff_dict().items() if k not in _DERIVED})
    module = transformers.AutoModel.from_config(config).eval()
    if is_vision:
        size = getattr(config, "image_size", 224)
        trial = copy.deepcopy(module)  # a Swin that met a small picture keeps its smaller windows
        shape = _small_shape(trial, (3, *((size, size) if isinstance(size, int) else size)))
        inputs = {"pixel_values": _images(count, shape)}
        zoo.randomised(module, shape)
    elif name in _AUDIO.split():
        inputs = {"input_values": _images(count, (4000,))}
    else:
        ids = np.random.default_rng(0).integers(5, 1000, (count, 16))
        takes_mask = "attention_mask" in inspect.signature(module.forward).parameters
        inputs = {"input_ids": ids} | ({"attention_mask": np.ones_like(ids)} if takes_mask else {})
    module.save_pretrained(folder / "model")
    is_float = (first := next(iter(inputs.values()))).dtype.kind == "f"
    return Saved(module, folder / "model", inputs, {"input_shape": (1, *first.shape[1:])} if is_float else {})


# Settings that a config computes from its depth, and must compute again once that is cut.
_DERIVED = ("out_features", "out_indices", "stage_names", "layer_types", "model_type")
_SAVERS = {"timm": _timm, "torchvision": _torchvision, "smp": _smp, "yolo": _yolo, "transformers": _transformers}
