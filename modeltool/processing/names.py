"""Which head a model's class names belong to, and the name of each of its labels."""

from collections.abc import Sequence

from modeltool.core.errors import InputError, some
from modeltool.core.manifest import Manifest
from modeltool.core.messages import warn
from modeltool.core.output_spec import OutputSpec
from modeltool.core.provenance import Source
from modeltool.load.data.classes import real_names
from modeltool.processing.heads import answering
from modeltool.verify.decisions.classes import IMAGENET_CLASSES

Names = tuple[str, ...]
_WITH_CLASSES = ("class scores", "multi-label scores", "masks", "detections")


def class_names(manifest: Manifest, specs: Sequence[OutputSpec], label: str = "") -> dict[str, Names]:
    """The name of each label, by the head's first output. A stated list that fits no head stops the command."""
    known = [spec for spec in answering(specs) if spec.source.is_usable]
    heads = [spec for spec in known if spec.kind in _WITH_CLASSES or spec.decoder == "tokens"]
    names = manifest.inputs.classes or _imagenet_names(manifest, heads, label)
    if not names:
        return {}
    counts = {spec: _count(spec, manifest) for spec in heads}
    fitting = {spec.outputs[0]: found for spec in heads if (found := _by_label(names, spec, counts[spec]))}
    # An output that is not decoded may be the one that the names are about.
    rivals = [spec.outputs[0] for spec in answering(specs) if spec not in known and spec.classes == len(names)]
    if fitting and len(fitting) + len(rivals) > 1:
        listed = some([*fitting, *rivals])
        warn(f"The class names would fit each of {listed}, so they are not used. Choose one with --outputs.")
        return {}
    sure = [spec for spec in heads if spec.kind in _WITH_CLASSES]
    if sure and not fitting and real_names(names) and manifest.inputs.classes_source is Source.STATED:
        listed = some(f"'{spec.outputs[0]}' has {counts[spec]}" for spec in sure)
        raise InputError(
            f"The class list has {len(names)} names ({some(names, 3)}), and the output {listed} classes. Pass "
            "--classes FILE, with one name a line in the order of the model's outputs, and no heading."
        )
    return fitting


def _count(spec: OutputSpec, manifest: Manifest) -> int | None:
    """How many classes the head has. A finished list of boxes does not show that, but its architecture may."""
    stated = next((architecture.args.get("num_classes") for architecture in manifest.architectures), None)
    return spec.classes or (stated if spec.decoder == "boxes" else None)


def _by_label(names: Names, spec: OutputSpec, count: int | None) -> Names | None:
    """The names as this head numbers its labels, or None if they are not its own."""
    if count is None:
        return names
    if count == 1 and spec.kind != "detections":  # a lone score gives the labels 0 and 1
        return {1: (f"not {names[0]}", names[0]), 2: names}.get(len(names))
    if len(names) == count:
        return names
    if len(names) == count - 1 and spec.kind == "detections" and spec.background is not None:
        return ("background", *names) if spec.background == 0 else names
    return None


def _imagenet_names(manifest: Manifest, heads: Sequence[OutputSpec], label: str) -> Names | None:
    """timm's ImageNet weights record no names, and timm knows them."""
    sources = (source.partition("@")[0] for source in (label, *manifest.origins))
    is_imagenet = any(source.startswith("hf:timm/") and source.endswith("in1k") for source in sources)
    if not (is_imagenet and heads and heads[0].classes == IMAGENET_CLASSES):
        return None
    from timm.data import ImageNetInfo

    return tuple(ImageNetInfo().label_descriptions())
