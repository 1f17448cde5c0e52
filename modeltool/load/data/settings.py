"""Merging the user's preprocessing options with what the model records. Options win."""

from dataclasses import replace

from modeltool.core.errors import InputError
from modeltool.core.provenance import Source
from modeltool.core.spec import FREE, InputSpec, Preprocess, TensorSpec, parse_input_shapes, shape_text
from modeltool.core.usercode import label
from modeltool.load.data.classes import read_classes
from modeltool.options.groups import DataOptions

_FIELDS = ("resize", "crop", "letterbox", "interpolation", "color", "pixel_max", "mean", "std")


def is_channels_last(spec: TensorSpec) -> bool:
    return len(spec.shape) == 4 and spec.shape[3] in (1, 3, 4) and spec.shape[1] not in (1, 3, 4)


def image_shape(spec: TensorSpec | None) -> tuple[int, int, int] | None:
    """Channels, height and width."""
    if spec is None or len(spec.shape) != 4:
        return None
    _, first, second, third = spec.shape
    return (third, first, second) if is_channels_last(spec) else (first, second, third)


def resolve_inputs(
    recorded: InputSpec, input_shape: tuple[str, ...], options: DataOptions, shape_is_fixed: bool = False
) -> InputSpec:
    tensors = _named_like(parse_input_shapes(input_shape), recorded.tensors, input_shape) or recorded.tensors
    shape = image_shape(tensors[0] if tensors else None)
    size = shape[1:] if shape and FREE not in shape[1:] else None
    given = {name: value for name in _FIELDS if (value := getattr(options, name)) is not None}
    settings = recorded.preprocess or Preprocess()
    if input_shape and size and settings.size not in (None, size):
        settings = replace(settings, resize=None, crop=None, cover=False)
    settings = _merge(settings, given, recorded.preprocess is not None)
    if size and not settings.size and settings.processor:  # it keeps the aspect ratio, and the model cannot
        settings = replace(settings, resize=size)
    elif size and not settings.size:
        is_side_only = settings.resize is not None
        fits = is_side_only and (input_shape or shape_is_fixed or settings.resize[0] >= min(size))  # type: ignore[index]
        crop = size if fits else settings.resize * 2 if settings.resize else None
        settings = replace(settings, crop=crop) if is_side_only else replace(settings, resize=size)
    if settings.letterbox and not settings.resize:
        raise InputError("--letterbox needs a size. Add --resize HEIGHTxWIDTH.")
    if shape and settings.size and settings.size != size:
        if size and (input_shape or shape_is_fixed):
            raise InputError(
                f"The preprocessing gives {shape_text(settings.size)} images, and the model takes "
                f"{shape_text(size)}. Check --resize and --crop."
            )
        first = tensors[0]
        at = 1 if is_channels_last(first) else 2
        tensors = (replace(first, shape=(*first.shape[:at], *settings.size, *first.shape[at + 2 :])), *tensors[1:])
    if settings != recorded.preprocess:
        settings = replace(settings, processor=None)
    if input_shape and size:
        settings = replace(settings, size_source=Source.STATED)
    elif size and shape_is_fixed and settings.size_source is Source.GUESSED:
        settings = replace(settings, size_source=Source.SHOWN)
    if options.preprocess is not None:
        settings = Preprocess(
            function=label(options.preprocess), origin="the options", source=Source.STATED, size_source=Source.STATED
        )
    is_known = recorded.preprocess is not None or given or options.preprocess is not None
    classes = read_classes(options.classes, options.encoding) if options.classes else recorded.classes
    inputs = replace(recorded, tensors=tensors, preprocess=settings if is_known or shape else None, classes=classes)
    if options.classes:
        inputs = replace(inputs, classes_source=Source.STATED)
    inputs = replace(inputs, sample_rate=options.sample_rate or recorded.sample_rate)
    return inputs.with_tokenizer(options.tokenizer) if options.tokenizer else inputs


def _named_like(
    given: tuple[TensorSpec, ...], recorded: tuple[TensorSpec, ...], texts: tuple[str, ...]
) -> tuple[TensorSpec, ...]:
    if len(given) != len(recorded):
        return given
    return tuple(
        replace(new, name=new.name if "=" in text else old.name, dtype=new.dtype if ":" in text else old.dtype)
        for new, old, text in zip(given, recorded, texts, strict=True)
    )


def _merge(settings: Preprocess, given: dict, is_recorded: bool) -> Preprocess:
    if not given:
        return settings
    if "resize" in given:
        given["cover"] = False
    if "crop" in given:
        given["crop"] = (given["crop"] * 2)[:2]
        if "resize" not in given and settings.resize:  # keep the share of the image that the crop covers
            ratio = given["crop"][0] / (settings.crop or settings.resize)[0]
            given["resize"] = tuple(int(side * ratio) for side in settings.resize) if settings.crop else None
    elif "resize" in given and settings.crop:
        keeps_crop = len(given["resize"]) == 1 and given["resize"][0] >= min(settings.crop)
        given["crop"] = settings.crop if keeps_crop else None
    merged = replace(settings, **given)
    if merged.letterbox and (size := merged.size or merged.resize):
        merged = replace(merged, resize=(size * 2)[:2], crop=None)
    if {"resize", "crop"} & given.keys():
        merged = replace(merged, size_source=Source.STATED)
    if merged == settings and not settings.assumed:
        return settings
    is_mixed = is_recorded and settings.origin not in ("no setting", "the options")
    origin = f"the options and {settings.origin.removeprefix('the options and ')}" if is_mixed else "the options"
    stated = {"mean", "std", "pixel_max"} & given.keys()
    is_settled = {"mean", "std"} <= stated if settings.mean else bool(stated)
    return replace(merged, origin=origin, source=Source.STATED if is_settled else settings.source)
