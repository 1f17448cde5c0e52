"""The places where a quantized model can be deployed, one row each. Code tests a row's fields, never its name."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    """Integer weights are symmetric, with a scale for each output channel. Activations have one scale a tensor."""

    runtime: Literal["onnxruntime", "openvino", "tensorrt", "litert", "any"] = "onnxruntime"
    model_format: Literal["onnx", "tflite"] = "onnx"
    processor: Literal["cpu", "arm", "gpu", "npu"] = "cpu"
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
    standard_operators: bool = False  # no operator that only one runtime has is added
    strict_integers: bool = False  # an int8 constant may feed only DequantizeLinear, and a uint8 input only Cast
    halves_the_rest: bool = False  # what is not int8 is float16: the runtime takes each type from the file
    respells: bool = False  # hard gates, BN and arithmetic with a number are spelled with operators that take integers
    scales_rows: bool = False  # given floats, its dense kernel scales and rounds each row by itself
    fixes_sigmoid: bool = False  # an integer sigmoid has steps of 1/256
    # It turns a 1×1 convolution with integer weights before a Reshape into a MatMul, and fails if that reads a Split.
    trips_on_splits: bool = False
    # Set where every operator must run on integers, of 8 or 16 bits and at fixed shapes: the backend that shows on this
    # machine what such a device computes.
    emulator: str | None = None
    has_integer_ends: bool = False  # the file's inputs and outputs are integers too

    @property
    def made_for(self) -> str:
        return {"cpu": "a CPU", "arm": "an ARM CPU", "gpu": "a GPU", "npu": "an NPU"}[self.processor]

    @property
    def is_integer(self) -> bool:
        return self.float_bits is None

    @property
    def has_only_integers(self) -> bool:
        return self.emulator is not None

    @property
    def is_onnxruntime(self) -> bool:
        """ONNX Runtime folds a Cast from INT4, and has patterns and kernels of its own."""
        return self.runtime == "onnxruntime"

    @property
    def has_dynamic_layers(self) -> bool:
        return self.is_onnxruntime or self.scales_rows

    @property
    def has_full_range(self) -> bool:
        """Whether its weights can saturate the sums of an x86 CPU without VNNI."""
        return self.is_integer and self.pair_limit is None and self.weight_limit > 64


TARGETS = {
    "portable": Target(pair_limit=128, respells=True, standard_operators=True),
    "x86-vnni": Target(respells=True),
    "arm": Target(processor="arm", signed=True, respells=True),
    # OpenVINO saturates in the same way, and pairs the weights in an order of its own.
    "openvino": Target("openvino", weight_limit=64, fuses_gates=True, trips_on_splits=True),
    "tensorrt": Target(
        "tensorrt",
        processor="gpu",
        signed=True,
        symmetric=True,
        integer_bias=False,
        quantizes_outputs=False,
        strict_integers=True,
        halves_the_rest=True,
    ),
    # XNNPACK widens to 16 bits before it multiplies, so nothing saturates.
    "litert": Target("litert", "tflite", signed=True, respells=True, scales_rows=True, fixes_sigmoid=True),
    "litert-int8": Target(
        "litert",
        "tflite",
        processor="npu",
        signed=True,
        respells=True,
        fixes_sigmoid=True,
        emulator="micro:cpu",
        has_integer_ends=True,
    ),
    "qnn": Target("any", processor="npu", respells=True, fixes_sigmoid=True, emulator="qnn:npu"),
    # ±64 is safe in whichever order a reader's kernels pair the weights. OpenCV 4 misreads a Gemm's integer bias,
    # and OpenVINO misreads signed activations with a zero point.
    "generic": Target("any", weight_limit=64, integer_bias=False, standard_operators=True),
    "fp16": Target(processor="gpu", float_bits=16),
}
USUAL_TARGET = "portable"
NO_NPU = "none"
NPUS = (  # that Vela compiles for, by their multiply-accumulates a cycle
    *(f"ethos-u55-{size}" for size in (32, 64, 128, 256)),
    *(f"ethos-u65-{size}" for size in (256, 512)),
    *(f"ethos-u85-{size}" for size in (128, 256, 512, 1024, 2048)),
    NO_NPU,
)
