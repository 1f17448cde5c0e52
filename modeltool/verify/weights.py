"""The floors of a checkpoint that cannot be run, on its weights alone."""

from dataclasses import replace

import numpy as np

from modeltool.load.checkpoint.packed import Packed
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.verify.difference import decibels
from modeltool.verify.tensors import change
from modeltool.verify.verdict import Verdict, at_least

_MEAN_DB, _WORST_DB = 12.0, 3.0  # as for outputs on noise: in all, and in any part


def floors_on_weights(before: Checkpoint, after: Checkpoint) -> tuple[Verdict, ...]:
    """Hold the weights that were rounded to their float values."""
    pairs = zip(before.tensors.items(), after.tensors.values(), strict=True)
    noise = {
        name: change(old, new).relative_error ** 2
        for (name, old), new in pairs
        if isinstance(old, Packed) != isinstance(new, Packed)
    }
    worst = max(noise, key=noise.__getitem__)
    (of_all,) = at_least("weights", decibels(1, float(np.mean(list(noise.values())))), _MEAN_DB)
    (of_worst,) = at_least("weights", decibels(1, noise[worst]), _WORST_DB)
    return (
        replace(of_all, note="the floor in dB; the mean over the tensors"),
        replace(of_worst, note=f"the floor in dB; {worst}"),
    )
