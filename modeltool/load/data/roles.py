"""Splitting the calibration data by role, so that nothing is judged on the samples that it was fitted or chosen on."""

from dataclasses import dataclass, replace

import numpy as np

from modeltool.core.spec import Preprocess
from modeltool.load.data.dataset import Data

SHARE_FOR_A_SEARCH, SHARE_FOR_TRAINING = 0.18, 0.08
USUALLY_HELD = 64  # at most, for choosing and again for the verdict
_FEWEST_TO_SPLIT = 4
_ENOUGH = 16  # fewer samples give a fidelity that is off by several dB
_PLENTY = 128  # with fewer to calibrate on, each one that is given up costs fidelity
# Calibration gains little from more samples than the first number. A verdict on 20 only catches a loss of 5 points.
_ALL_NEEDED, _SHARE_SPARED, _MOST_TO_JUDGE = 250, 0.75, 256
_BYTES_HELD, _FEWEST_HELD = 80 * 10**6, 6  # the verdict keeps its samples, and both models' outputs
_BYTES_A_BATCH = 20 * 10**6  # of inputs; the tensors inside a model are many times as large


@dataclass(frozen=True)
class Samples:
    calibrate: Data  # for statistics, rounding and training
    choose: Data  # for deciding between plans, repairs and training states
    judge: Data  # for the verdict, where the user gave no other data

    @property
    def held_back(self) -> int:
        """How many samples only the verdict sees."""
        return 0 if self.judge is self.calibrate else self.judge.size

    def under(self, preprocess: Preprocess) -> "Samples":
        """The samples with all pictures prepared in this way. Roles that share their data go on sharing it."""
        prepared = {data: data.under(preprocess) for data in (self.calibrate, self.choose, self.judge)}
        return Samples(prepared[self.calibrate], prepared[self.choose], prepared[self.judge])

    def lent_to_choose(self, count: int) -> Data | None:
        """Samples that calibrate, to fill the choose samples up to `count`."""
        missing = min(count, _BYTES_HELD // self.choose.sample_bytes()) - self.choose.size
        others = replace(self.calibrate, indices=np.setdiff1d(self.calibrate.indices, self.choose.indices))
        return others.at_most(missing) if missing > 0 and others.size else None


def split_by_role(
    calib: Data, choosing_share: float | None, most_held: int = USUALLY_HELD, can_spare: bool = False
) -> Samples:
    """Split once, by index. A search or training states the share that it chooses on, up to `most_held`.

    Without a share, choices are rare, so a small set lends them some of the samples that calibrate. Where the stages
    `can_spare` samples, the verdict gets most of those that a large set has over.
    """
    calib = replace(calib, largest_batch=max(1, _BYTES_A_BATCH // (size := calib.sample_bytes())))
    most = min(most_held if choosing_share else 32, max(_FEWEST_HELD, _BYTES_HELD // size))
    rest, judge = set_aside(calib, 0.12 if choosing_share else 0.08, most)
    spare = int(min(_SHARE_SPARED * (calib.size - _ALL_NEEDED), min(_MOST_TO_JUDGE, _BYTES_HELD // size) - judge.size))
    if can_spare and spare > 0:
        rest, judge = calib.split(judge.size + spare)
    calibrate, choose = set_aside(rest, choosing_share or 0.08, most_held if choosing_share else most)
    return Samples(calibrate if choosing_share or rest.size >= _PLENTY else rest, choose, judge)


def set_aside(data: Data, share: float, most: int) -> tuple[Data, Data]:
    """The rest, and a share of the samples. Both are `data` itself if it is too small to divide."""
    if data.size < _FEWEST_TO_SPLIT:
        return data, data
    return data.split(int(np.clip(data.size * share, min(_ENOUGH, max(1, data.size // 3)), most)))
