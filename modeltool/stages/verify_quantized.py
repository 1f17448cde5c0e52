"""Measuring a quantized ONNX file as it will be deployed, on samples that played no part in making it."""

from dataclasses import dataclass, replace
from pathlib import Path

from modeltool.backends.base import Runner
from modeltool.backends.deployed import call_to_time, can_be_timed, runner_to_time
from modeltool.backends.litert.runner import Delegation, LiteRtRunner
from modeltool.backends.onnxruntime.kernels import Kernels, kernels_of
from modeltool.backends.openvino.runner import OpenVinoRunner
from modeltool.core.cpu import this_cpu
from modeltool.core.devices import gpu_names
from modeltool.core.errors import some
from modeltool.core.examples import Arrays
from modeltool.core.messages import warn
from modeltool.core.model import Model, narrowed
from modeltool.core.targets import Target
from modeltool.load.data.dataset import Data
from modeltool.load.data.roles import Samples
from modeltool.load.onnxfile.graph import is_op, layer_name
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import LAYERS
from modeltool.quantization.engine import FloatLayer
from modeltool.stages.artifact import Judged
from modeltool.stages.quantize_onnx import Quantization
from modeltool.stages.reference_outputs import ReferenceOutputs
from modeltool.stages.score import EvalReport
from modeltool.stages.source.job import as_taken_by
from modeltool.verify.clipping import Clipped, clipped_tensors
from modeltool.verify.difference import Difference, worst_fidelity
from modeltool.verify.judging.device import OnDevice
from modeltool.verify.judging.reference import Figures
from modeltool.verify.parity import Comparison
from modeltool.verify.timing import SpeedUp, interleaved, speed_up

TIMING_SECONDS = 0.5
_CLIPPING_SAMPLES = 16
_INTEGER_KERNELS = [  # of OpenVINO, and of LiteRT
    *(f"{name} {kind}" for name in ("Convolution", "FullyConnected", "MatMul") for kind in ("u8", "i8")),
    *(f"{name} int8" for name in LAYERS),
]


@dataclass(frozen=True, kw_only=True)
class GraphReport(Quantization, Figures, Judged):
    """What `quantize` made of a model, and how the ONNX file measures against it."""

    format: str = "onnx"
    preprocessing: str | None
    held_back_samples: int
    backend: str
    fidelity_db: float  # of the worst output
    outputs: tuple[Difference, ...]
    source_bytes: int
    size_bytes: int
    speed: SpeedUp | None = None  # None where this machine is not the target
    made_for: str = ""  # the kind of device on which the file is fast
    cpu: str
    kernels: dict[str, int]
    delegation: Delegation | None = None  # of a LiteRT file
    device: OnDevice | None = None  # of a file for an NPU
    clipped: tuple[Clipped, ...] = ()  # on the data that is scored
    plan: Path | None = None
    evaluation: EvalReport | None = None


def verify_quantized(
    written: Model,
    floating: Model,
    made: Quantization,
    samples: Samples | None,
    runner: Runner,
    expected: ReferenceOutputs,
    found: Comparison,
) -> GraphReport:
    """Report on a file that `runner` runs, given how it compared with the user's model."""
    assert written.target is not None
    running: dict[str, int] = {}
    if isinstance(written, OnnxModel) and written.target.is_integer and written.target.is_onnxruntime:
        kernels = kernels_of(written, expected.smallest_batch(written)[1])
        running, made = kernels.counts, _as_it_runs(made, kernels, written)
    elif any(is_op(node, "LSTM", "GRU", "RNN") for node in narrowed(floating, OnnxModel).graph.all_nodes()):
        made = replace(made, integer_share=None)  # only ONNX Runtime tells how much work those do
    is_for_this_cpu = not written.target.has_only_integers
    if isinstance(runner, OpenVinoRunner | LiteRtRunner):
        running = runner.kernels()
        if (count := sum(running.get(name, 0) for name in _INTEGER_KERNELS)) < len(made.integer_layers):
            warn(f"The runtime has integer kernels for only {count} of the {len(made.integer_layers)} integer layers.")
            made = replace(made, integer_share=None)
    return GraphReport(
        **vars(made),
        **found.figures(),
        preprocessing=samples.judge.preprocessing() if samples else None,
        held_back_samples=samples.held_back if samples else 0,
        backend=runner.backend,
        fidelity_db=worst_fidelity(found.outputs),
        outputs=found.outputs,
        source_bytes=floating.weight_bytes,
        size_bytes=written.size_bytes,
        cpu=str(this_cpu()),
        kernels=running,
        delegation=runner.delegation() if isinstance(runner, LiteRtRunner) and is_for_this_cpu else None,
        format=written.model_format,
    )


def _as_it_runs(made: Quantization, kernels: Kernels, written: OnnxModel) -> Quantization:
    """Count from the runtime's kernels, and list as float each layer that it runs in float against the plan."""
    layers: dict[str | None, str] = {}
    for node in written.graph.all_nodes():
        layers |= {value.name: layer_name(node) for value in node.inputs[1:2] if value} | {node.name: layer_name(node)}
    listed = {layer.name for layer in made.float_layers}
    names = (
        next((layers[n] for n in kernel.names if n and n in layers), None)
        for kernel in kernels.work
        if not kernel.on_integers
    )
    unplanned = [name for name in dict.fromkeys(names) if name is not None and name not in listed]
    if lost := [name for name in unplanned if name in made.integer_layers]:
        warn(f"The runtime has no integer kernel for these layers of the plan: {some(lost)}.")
    return replace(
        made,
        integer_share=kernels.integer_share if made.precisions else None,
        integer_layers=tuple(name for name in made.integer_layers if name not in lost),
        float_layers=(*made.float_layers, *(FloatLayer(name, "the runtime runs it in float") for name in unplanned)),
    )


def find_clipping(written: Model, data: Data | None, samples: Samples | None) -> tuple[Clipped, ...]:
    """Find where the calibrated ranges cut off `data`, and warn about it."""
    if data is None or samples is None:
        return ()
    new, old = (
        as_taken_by(samples, written).at_most(_CLIPPING_SAMPLES).in_batches_of(2)
        for samples in (data, samples.calibrate)
    )
    found = clipped_tensors(
        narrowed(written, OnnxModel),
        (batch.inputs for batch in new.batches()),
        (batch.inputs for batch in old.batches()),
    )
    for first in found[:1]:
        warn(
            f"'{data.label}' goes beyond the calibrated ranges of {len(found)} tensor(s). The first is that of "
            f"'{first.layer}', which loses {first.percent:.0f} % of its energy. Calibrate on such samples too."
        )
    return found


def intended_device(target: Target, device: str) -> str:
    """Who quantizes on a GPU may expect a file for it, and there a CPU's integers are slower than float."""
    if device == "cpu" or target.processor == "gpu":
        return target.made_for
    return f"{target.made_for}; --device only moved the calibration. For a file that is fast on a GPU: --target fp16"


def measure_speed(
    floating: Model,
    written: Model,
    inputs: list[Arrays],
    device: str,
    seconds: float = TIMING_SECONDS,
) -> SpeedUp | None:
    """Time the two models in turns, each on its own of the `inputs`."""
    if written.target is None or not can_be_timed(written.target, device):
        return None
    runners = [runner_to_time(model, written.target, device) for model in (floating, written)]
    calls = [call_to_time(runner, own) for runner, own in zip(runners, inputs, strict=True)]
    speed = replace(speed_up(*interleaved(calls, seconds).T), gpu=gpu_names(runner.backend for runner in runners))
    if speed.ratio < 1:
        is_smaller = written.size_bytes < floating.weight_bytes
        warn(
            f"The quantized model is no faster than the float one here ({speed.latency_ms:.2f} ms against "
            f"{speed.reference_ms:.2f} ms). It is {'only smaller' if is_smaller else 'no smaller either'}."
        )
    return speed
