"""Targets and efforts: rows of data, so that the quantizer has no branches for them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """Weights are int8, symmetric, with a scale for each output channel. Activations have one scale a tensor."""

    weight_limit: int = 127  # of dense layers on integer kernels
    # Without VNNI, x86 adds two uint8 × int8 products in saturating 16 bits. Since 255 · 128 < 2^15, that is
    # safe if and only if the two weights sum to at most 128 in magnitude.
    pair_limit: int | None = None
    signed: bool = False  # activations
    symmetric: bool = False  # activations have a zero point of 0
    integer_bias: bool = True
    # True: Q/DQ around every operator that is to run on integers. False: only before layers and on the skip
    # input of a residual Add, for a runtime that finds the rest itself.
    quantizes_outputs: bool = True
    is_onnxruntime: bool = True  # it folds a Cast from INT4, and has kernels for activations scaled at run time


@dataclass(frozen=True)
class Effort:
    patches: int  # rows sampled for each layer's Hessian; 0 rounds to the nearest
    block: int  # the widest Hessian that is kept whole; wider ones become block-diagonal
    descents: int  # coordinate-descent passes after the first rounding
    samples: int | None = None  # the most that are fitted on
    centring_samples: int = 0  # for measuring the mean error of the outputs
    spare_time: float = 0  # the share of the latency that the noisiest layers may spend on computing in float


TARGETS = {
    "portable": Target(pair_limit=128),
    "x86-vnni": Target(),
    "arm": Target(signed=True),
    # OpenVINO saturates in the same way, and pairs the weights in an order of its own.
    "openvino": Target(weight_limit=64, is_onnxruntime=False),
    "tensorrt": Target(signed=True, symmetric=True, integer_bias=False, quantizes_outputs=False, is_onnxruntime=False),
}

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
