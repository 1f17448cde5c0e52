"""How a pruned graph is trained, which depends on how much its outputs teach.

A few scores for each sample teach little, so a narrow model learns the samples by heart. It needs hints from the
original's inner tensors, and samples that are changed as much as can be. An answer for each position, as a detector
gives, teaches plenty, and both of these would only use up what little room the model has.
"""

from dataclasses import dataclass

from modeltool.core.examples import Arrays
from modeltool.training.augmenting import possible


@dataclass(frozen=True)
class Recipe:
    weight_of_hints: float
    left_out: tuple[str, ...]  # augmentations of pictures


_FOR_SAMPLES = Recipe(weight_of_hints=4, left_out=())
_FOR_POSITIONS = Recipe(weight_of_hints=0.15, left_out=("rotate", "jitter", "mixup", "cutmix"))


def recipe_for(outputs: Arrays) -> Recipe:
    has_positions = any(sum(size > 1 for size in array.shape[1:]) > 1 for array in outputs.values())
    return _FOR_POSITIONS if has_positions else _FOR_SAMPLES


def augmentation_for(inputs: Arrays, outputs: Arrays, usual: tuple[str, ...]) -> tuple[str, ...]:
    """`usual` is what any distillation would use on these inputs."""
    first = next(iter(inputs.values()))
    if not usual or first.ndim != 4:
        return usual
    return tuple(sorted(set(possible(first, None)) - set(recipe_for(outputs).left_out)))
