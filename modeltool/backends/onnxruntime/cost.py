"""What ONNX Runtime's CPU kernels cost, and which shapes get its fast ones."""

from dataclasses import replace

from modeltool.backends.costs import UP_TO_FLOAT, Costs, Upgrade
from modeltool.core.targets import Target

# The direct convolution kernels need depthwise channels in multiples of 16. Others need inputs in multiples of 4,
# and at least 16 outputs in multiples of 8.
DIRECT_WIDTH, INPUT_MULTIPLE, OUTPUT_MULTIPLE = 16, 4, 8

# Fitted on x86 to 21 networks, each with four plans. It predicts their speed over float to within about a fifth.
_ON_X86 = Costs(
    upgrades=(Upgrade.RUN_TIME_RANGES, *UP_TO_FLOAT),
    float_mac=2.3,  # 1.8 with AVX2, and about 3 where integers have VNNI
    conversion=51,
    reordering=51,
    operator=12,
    sigmoid=45,
    least_speed_up=1.1,
    vector_width=DIRECT_WIDTH,
)


def costs_for(target: Target) -> Costs:
    """On other processors, and for the runtimes that this one stands in for, the rates only rank the upgrades."""
    if not target.is_onnxruntime:
        return replace(_ON_X86, upgrades=UP_TO_FLOAT, least_speed_up=None)
    return _ON_X86 if target.processor == "cpu" else replace(_ON_X86, least_speed_up=None)


def is_direct(weight: tuple[int, ...], groups: int) -> bool:
    """Whether a convolution with a weight of this shape gets a direct kernel."""
    if groups > 1:
        return weight[0] % DIRECT_WIDTH == 0
    return weight[1] % INPUT_MULTIPLE == 0 and weight[0] >= DIRECT_WIDTH and weight[0] % OUTPUT_MULTIPLE == 0
