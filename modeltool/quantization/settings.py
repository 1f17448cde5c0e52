"""Targets and efforts: rows of data, so that the quantizer has no branches for them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """Activations are uint8 with a zero point, and weights int8 with a scale for each output channel."""

    weight_limit: int
    # Without VNNI, x86 adds two uint8 × int8 products in saturating 16 bits. Since 255 · 128 < 2^15, that is
    # safe if and only if the two weights sum to at most 128 in magnitude.
    pair_limit: int | None
    least_opset: int = 13  # the first with per-channel DequantizeLinear


@dataclass(frozen=True)
class Effort:
    patches: int  # rows sampled for each layer's Hessian; 0 rounds to the nearest
    block: int  # the widest Hessian that is kept whole; wider ones become block-diagonal
    descents: int  # coordinate-descent passes after the first rounding


TARGETS = {"portable": Target(weight_limit=127, pair_limit=128), "x86-vnni": Target(weight_limit=127, pair_limit=None)}
EFFORTS = {
    "fast": Effort(patches=0, block=0, descents=0),
    "default": Effort(patches=40_000, block=2304, descents=0),
    "best": Effort(patches=120_000, block=4608, descents=2),
}
