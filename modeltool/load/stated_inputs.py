"""Replacing what is assumed or guessed of a model's inputs with what its file states. Flags come after both."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from modeltool.core.errors import InputError
from modeltool.core.provenance import Fact, Source
from modeltool.core.spec import FREE, InputSpec, Preprocess, TensorSpec, shape_text
from modeltool.load.data.settings import image_shape, is_channels_last, resolve_inputs
from modeltool.load.stated import Statements
from modeltool.load.stated_values import Size
from modeltool.options.groups import DataOptions
from modeltool.options.settings import Settings

_LARGEST_SHARE = 1.0  # a mean or deviation above this is of pixels from 0 to 255


def with_stated_classes(inputs: InputSpec, stated: Statements, settings: Settings, widths: set[int]) -> InputSpec:
    """The names of the classes, and the task that says how they are chosen."""
    if inputs.task is None and settings.score.task is None and (task := stated.task()):
        inputs = replace(inputs, task=task.value)
    inputs = replace(inputs, suggested_task=inputs.suggested_task or stated.suggested_task())
    if inputs.classes or settings.data.classes or (classes := stated.classes(widths)) is None:
        return inputs
    return replace(inputs, classes=classes.value, classes_source=Source.STATED)


def with_stated_size(
    inputs: InputSpec, stated: Statements, settings: Settings, tensor: TensorSpec, takes: Callable[[TensorSpec], bool]
) -> InputSpec:
    """`tensor` is the model's input for pictures, and `takes` tells whether it can have another shape."""
    flags, before = settings.data, inputs.preprocess or Preprocess()
    has_flags = settings.model.input_shape or flags.resize or flags.crop or flags.preprocess
    if has_flags or settings.model.example_inputs is not None or before.size_source is Source.STATED:
        return inputs
    size, steps = _geometry(stated, before)
    if size is None:
        return inputs
    at = 1 if is_channels_last(tensor) else 2
    sized = replace(tensor, shape=(*tensor.shape[:at], *size.value, *tensor.shape[at + 2 :]))
    if not takes(sized):
        return inputs
    if interpolation := flags.interpolation is None and stated.interpolation():
        steps["interpolation"] = interpolation.value
    if before.size != size.value or "resize" in steps:
        before = replace(before, resize=None, crop=None, cover=False)
        steps.setdefault("resize", size.value)
    tensors = (sized, *inputs.tensors[1:])
    after = _with_steps(replace(inputs, tensors=tensors, preprocess=before), steps)
    return _from(after, inputs, size.evidence, size_source=Source.STATED)


def _geometry(stated: Statements, usual: Preprocess) -> tuple[Fact[Size] | None, dict[str, Any]]:
    """The size of the input, and those steps to it that the file gives. A size alone means resizing to it."""
    size, crop, resize = stated.size(), stated.crop(), stated.resize()
    if not (size or crop or resize) and usual.size_source is Source.ASSUMED:
        size, crop = stated.bare_size(), stated.random_crop() if usual.crop else None
    if crop and size and not resize and crop.value != size.value:
        if any(cut > whole for cut, whole in zip(crop.value, size.value, strict=True)):
            raise InputError(
                f"'{stated.label}' crops to {shape_text(crop.value)} by {crop.evidence}, which is more than the "
                f"{shape_text(size.value)} of {size.evidence}. Pass the --resize and --crop of your evaluation."
            )
        return crop, {"resize": size.value, "crop": crop.value}
    size = crop if crop and (size or resize or usual.crop) else size  # a segmenter's lone crop is only for training
    if size is None:
        return resize and replace(resize, value=(resize.value[0], resize.value[-1])), {}  # type: ignore[return-value]
    if resize and min(resize.value) >= min(size.value) and (crop or resize.value[0] != size.value[0]):
        return size, {"resize": resize.value, "crop": size.value}
    share = found.value if (found := stated.crop_share()) else None
    if share is None and crop and usual.crop and usual.resize and not stated.size():
        share = usual.crop[0] / usual.resize[0]
    if share is None:
        return size, {}
    sides = tuple(int(side / share) for side in size.value)
    return size, {"resize": sides[:1] if sides[0] == sides[1] else sides, "crop": size.value}


def with_stated_colours(
    inputs: InputSpec, stated: Statements, settings: Settings, channels: int, is_inside: Callable[[tuple], bool]
) -> InputSpec:
    """`is_inside` tells whether the model itself holds this mean, and so takes pixels that are not normalised."""
    flags, before = settings.data, inputs.preprocess or Preprocess()
    if flags.preprocess or before.source is Source.STATED:
        return inputs
    steps: dict[str, Any] = {}
    evidence = ""
    if channels == 3 and (color := flags.color is None and stated.color()) and color.value != "rgb":
        steps, evidence = {"color": color.value}, color.evidence
    has_flags = flags.pixel_max is not None or (flags.mean is not None and flags.std is not None)
    if (found := None if has_flags else stated.normalisation(channels)) and not is_inside(found.value[0]):
        mean, std = found.value
        scale = 255.0 if max(*mean, *std) > _LARGEST_SHARE else 1.0
        steps, evidence = steps | {"mean": mean, "std": std, "pixel_max": scale}, found.evidence
    result = _from(_with_steps(inputs, steps), inputs, evidence) if steps else inputs
    is_default = (
        not (has_flags or found) and result.preprocess is not None and result.preprocess.source is Source.ASSUMED
    )
    if is_default and (against := stated.against_usual_normalisation()):
        return _from(result, result, against, source=Source.GUESSED)
    return result


def _with_steps(inputs: InputSpec, steps: dict[str, Any]) -> InputSpec:
    return resolve_inputs(replace(inputs, preprocess=inputs.preprocess or Preprocess()), (), DataOptions(**steps))


def _from(inputs: InputSpec, before: InputSpec, evidence: str, **sources: Source) -> InputSpec:
    """Name the evidence in the origin of the preprocessing, ahead of what it was."""
    assert inputs.preprocess is not None
    old = before.preprocess or Preprocess()
    origin = evidence if old.origin == Preprocess().origin else f"{evidence} and {old.origin}"
    return replace(inputs, preprocess=replace(inputs.preprocess, origin=origin, **sources))  # type: ignore[arg-type]


def of_graph(inputs: InputSpec, stated: Statements, settings: Settings, widths: set[int]) -> InputSpec:
    """For a graph with metadata of its maker's. A size that the graph fixes stays."""
    inputs = with_stated_classes(inputs, stated, settings, widths)
    if not inputs.tensors or (shape := image_shape(first := inputs.tensors[0])) is None or first.dtype == "uint8":
        return inputs

    def takes(sized: TensorSpec) -> bool:
        return all(own in (FREE, size) for own, size in zip(first.shape, sized.shape, strict=True))

    inputs = with_stated_size(inputs, stated, settings, first, takes)
    return with_stated_colours(inputs, stated, settings, shape[0], is_inside=lambda _: False)
