"""A model's heads: each output that is an answer, with the steps that decode it, or none where it is given as it is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from modeltool.core.examples import Arrays
from modeltool.core.output_spec import OutputSpec
from modeltool.core.spec import Preprocess
from modeltool.core.steps import Step
from modeltool.load.data.images import Framing
from modeltool.processing.plan import ANSWER_KEYS, answer, steps_after
from modeltool.verify.decisions import yolo
from modeltool.verify.decisions.base import Clues, Seen

_INTERMEDIATE = re.compile(r"hidden_state|attentions|^aux")  # what libraries return beside the answer


@dataclass(frozen=True)
class Head:
    spec: OutputSpec
    steps: tuple[Step, ...]
    is_main: bool

    @property
    def name(self) -> str:
        return self.spec.outputs[0]

    def key(self, part: str) -> str:
        """What an end-to-end file calls a part of this head's answer, such as its `labels`."""
        return part if self.is_main else f"{self.name}.{part}"


def raw_key(output: str) -> str:
    """What an end-to-end file calls an output that it passes on as it is."""
    return f"{output}.values" if output in ("image", *ANSWER_KEYS) else output


def answering(specs: Sequence[OutputSpec]) -> list[OutputSpec]:
    """The main output, and each other one that is not an intermediate result."""
    return [*specs[:1], *(spec for spec in specs[1:] if not _INTERMEDIATE.search(spec.outputs[0]))]


def heads_of(specs: Sequence[OutputSpec], seen: Seen, settings: Preprocess | None) -> list[Head]:
    """The heads, the main one first, given what the model made of one sample. A guessed kind is never decoded."""
    heads = []
    for spec in answering(specs):
        is_main = spec is specs[0]
        if not is_main and yolo.has_prototypes(specs[0], Clues([seen], spec.outputs), spec.outputs[0]):
            continue
        # A mask of a cropped picture would not cover the picture, and only the main head decides on the crop.
        is_cropped_map = spec.kind == "masks" and not is_main and settings is not None and settings.crop
        steps = steps_after(spec, seen, settings) if spec.source.is_usable and not is_cropped_map else None
        heads.append(Head(spec, tuple(steps or ()), is_main))
    return heads


def answers(heads: Sequence[Head], outputs: Arrays, framing: Framing | None) -> Arrays:
    """All that an end-to-end file returns for one picture, computed in NumPy."""
    found: Arrays = {}
    for head in heads:
        if head.steps:
            found |= {head.key(part): value for part, value in answer(head.steps, outputs, framing).items()}
        else:
            found |= {raw_key(name): outputs[name] for name in head.spec.outputs}
    return found
