"""How much work each effort spends on fidelity, one row each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    patches: int  # rows sampled for each layer's Hessian; 0 rounds to the nearest
    block: int  # the widest Hessian that is kept whole; wider ones become block-diagonal
    descents: int  # coordinate-descent passes after the first rounding
    samples: int | None = None  # the most that are fitted on
    centring_samples: int = 0  # for measuring the mean error of the outputs
    spare_time: float = 0  # the share of the latency that the noisiest layers may spend on computing in float


EFFORTS = {
    "fast": Effort(patches=0, block=0, descents=0, samples=80),
    "default": Effort(patches=12_000, block=1152, descents=0, centring_samples=32),
    "best": Effort(patches=120_000, block=2304, descents=2, centring_samples=128, spare_time=0.12),
}

# Below 8 bits the weights cause most of the error, and wider, better measured Hessians pay.
COARSE_BLOCK, COARSE_PATCHES = 2304, 24_000
COARSE_CENTRING_SAMPLES = 128  # there, the mean is also a larger share of the error

PER_CHANNEL_OPSET = 13
INT4_AND_INT16_OPSET = 21
INT2_OPSET = 25
