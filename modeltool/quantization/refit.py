"""Below 8 bits: fitting each layer, in order, to make up for the rounding of those before it, and then rounding it.

The float and the rounded graph go through the samples together. A layer is fitted from the rounded graph's own inputs
to the float layer's outputs. Where a skip path joins it, the error of that path is added to its target.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from modeltool.backends.deployed import runner_as_deployed
from modeltool.backends.graph_runner import fixed_batch
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.devices import float32_precision
from modeltool.core.errors import InputError
from modeltool.core.messages import logger, progress
from modeltool.load.data.dataset import Data
from modeltool.load.data.roles import Samples
from modeltool.load.onnxfile.graph import is_op, key
from modeltool.quantization.calibrated import Calibrated
from modeltool.quantization.layers import Layer
from modeltool.quantization.numerics.least_squares import fitted
from modeltool.quantization.plan import Plan
from modeltool.quantization.qdq.solve import Solution, Wanted
from modeltool.quantization.samples import finite_inputs
from modeltool.quantization.trainable.interpreter import Interpreter, Place, Run, require_same_function
from modeltool.verify.difference import differences, worst_fidelity

_BATCH = 8
_MOST_BYTES = 2**30  # of the tensors that both graphs hold between layers
_TENSORS_HELD = 4  # a layer's input and a skip path, in each graph
_WIDEST = 4608  # columns; a larger system takes too long to solve
_ROWS_A_COLUMN, _FEWEST_ROWS, _MOST_ROWS = 32, 8192, 24_000
_LEAST_RIDGE, _RIDGE_IF_SQUARE = 0.05, 1.0  # of the mean variance; the second with as many rows as columns


def refitted_if_better(calibrated: Calibrated, plan: Plan, samples: Samples) -> Calibrated:
    """The choose samples decide, so the fit leaves them out. A graph that torch cannot run stays as it is."""
    others = replace(samples.calibrate, indices=np.setdiff1d(samples.calibrate.indices, samples.choose.indices))
    reference = OnnxRunner(calibrated.model)
    try:
        interpreter = Interpreter(calibrated.model.ir_model, calibrated.place(plan).layers, calibrated.device)
        size = fixed_batch(interpreter.specs) or _BATCH
        if others.size < size:
            return calibrated
        require_same_function(interpreter, reference, others.in_batches_of(size).first().inputs)
    except InputError:
        return calibrated
    batches = list(finite_inputs(samples.choose.in_batches_of(_BATCH)))
    expected = list(map(reference, batches))

    def fidelity(candidate: Calibrated) -> float:
        runner = runner_as_deployed(candidate.build(plan), calibrated.options.deployment)
        return worst_fidelity(differences(zip(expected, map(runner, batches), strict=True)))

    with torch.no_grad(), float32_precision():
        candidate = replace(calibrated, refitted=_solutions(calibrated, plan, interpreter, others, size))
    before, after = fidelity(calibrated), fidelity(candidate)
    logger.info("Rounded as it is: %.1f dB. Refitted: %.1f dB", before, after)
    return candidate if after > before else calibrated


def _solutions(
    calibrated: Calibrated, plan: Plan, interpreter: Interpreter, data: Data, size: int
) -> dict[tuple[str, int, bool], Solution]:
    placement, device = calibrated.place(plan), calibrated.device
    operands: dict[Place, Tensor] = {}
    count = min(data.size, _most_samples(interpreter, placement.layers, data.in_batches_of(size)))
    batches = finite_inputs(data.at_most(max(1, count // size) * size).in_batches_of(size))
    pairs = [
        (Run(interpreter, inputs, operands), Run(interpreter, inputs, {}))
        for inputs in map(interpreter.tensors, batches)
    ]
    solutions, random, has_errors = {}, np.random.default_rng(data.options.seed), False
    for layer in progress(placement.layers, "Refitting"):
        bits, on_integers = plan.layers[layer.name].bits or 8, layer.node in placement.on_integers
        is_kept = layer.name in calibrated.stored_integers or plan.has_fixed_weights(layer.node)
        may_change = layer.has_patches and layer.columns <= _WIDEST and not is_kept
        wanted = _fit(layer, pairs, random) if has_errors and may_change else None
        if wanted is None:
            solution = calibrated.solution(layer, bits, on_integers)
        else:
            solution = calibrated.solved(layer, bits, on_integers, wanted)
        solutions[key(layer.node), bits, on_integers] = solution
        operands[layer.node, 1] = torch.tensor(solution.integers * solution.broadcast_scale(layer), device=device)
        if layer.bias_slot is not None and solution.bias is not None:
            operands[layer.bias_slot] = torch.tensor(solution.bias, dtype=torch.float32, device=device)
        has_errors = has_errors or bits < 8
    return solutions


def _most_samples(interpreter: Interpreter, layers: list[Layer], data: Data) -> int:
    inputs = interpreter.tensors(data.first().inputs)
    run, largest = Run(interpreter, inputs, {}), 1
    for layer in layers:
        run.up_to(layer.node)
        largest = max(largest, run.values[layer.input].nbytes)
    return _MOST_BYTES * len(inputs[0]) // (_TENSORS_HELD * largest)


def _fit(layer: Layer, pairs: list[tuple[Run, Run]], random: np.random.Generator) -> Wanted | None:
    """`pairs` has the rounded and the float run of each batch."""
    most = int(np.clip(_ROWS_A_COLUMN * layer.columns, _FEWEST_ROWS, _MOST_ROWS)) // len(pairs) + 1
    patches, targets = [], []
    for rounded, exact in pairs:
        rounded.up_to(layer.node)
        target = layer.rows(_target(layer, rounded, exact))
        rows = torch.from_numpy(np.sort(random.permutation(len(target))[:most])).to(target.device)
        patches.append(layer.patches_at(rounded.values[layer.input], rows))
        targets.append(target[rows])
    inputs, outputs = torch.cat(patches, 1), torch.cat(targets)
    patches.clear()
    if not len(outputs):
        return None
    mean, ridge = inputs.mean(1).double(), _LEAST_RIDGE + _RIDGE_IF_SQUARE * layer.columns / len(outputs)
    weights, bias = fitted(layer.matrix().to(inputs.device), inputs, outputs, layer.bias_slot is not None, ridge)
    return Wanted(weights, None if bias is None else bias.cpu().numpy(), mean)


def _target(layer: Layer, rounded: Run, exact: Run) -> Tensor:
    """What the layer should give, with its bias."""
    exact.up_to(layer.node)
    skip = layer.skip_path
    error = exact.values[skip] - rounded.values[skip] if skip is not None and skip in exact.values else None
    (target,) = exact.step()
    if is_op(layer.node, "MatMul"):
        target = target + torch.tensor(layer.bias_or_zeros(), device=target.device)
    return target + error if error is not None and error.shape == target.shape else target
