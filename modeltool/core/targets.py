"""The places where a quantized model can be deployed, one row each. Code tests a row's fields, never its name."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    """Integer weights are symmetric, with a scale for each output channel. Activations have one scale a tensor."""

    runtime: Literal["onnxruntime", "openvino", "tensorrt"] = "onnxruntime"
    processor: Literal["cpu", "arm", "gpu"] = "cpu"
    float_bits: int | None = None  # set where the model stays in floating point, at this width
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
    fuses_gates: bool = False  # its convolution computes SiLU, hard-swish and GELU before it rounds
    strict_integers: bool = False  # an int8 constant may feed only DequantizeLinear, and a uint8 input only Cast

    @property
    def is_integer(self) -> bool:
        return self.float_bits is None

    @property
    def is_onnxruntime(self) -> bool:
        """ONNX Runtime folds a Cast from INT4, and has kernels for activations that are scaled at run time."""
        return self.runtime == "onnxruntime"

    @property
    def has_full_range(self) -> bool:
        """Whether its weights can saturate the sums of an x86 CPU without VNNI."""
        return self.is_integer and self.pair_limit is None and self.weight_limit > 64


TARGETS = {
    "portable": Target(pair_limit=128),
    "x86-vnni": Target(),
    "arm": Target(processor="arm", signed=True),
    # OpenVINO saturates in the same way, and pairs the weights in an order of its own.
    "openvino": Target("openvino", weight_limit=64, fuses_gates=True),
    "tensorrt": Target(
        "tensorrt",
        "gpu",
        signed=True,
        symmetric=True,
        integer_bias=False,
        quantizes_outputs=False,
        strict_integers=True,
    ),
    "fp16": Target(processor="gpu", float_bits=16),
}
USUAL_TARGET = "portable"
