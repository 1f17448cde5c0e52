"""Fitting the layers that add to the residual stream, so that each takes out the error that rounding has left there.

The float and the rounded model go through the passages together. Each such layer is fitted from the rounded model's
own inputs to the float model's stream after it, and is then rounded again. Refitting the other layers gains nothing.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from modeltool.backends.torch.generator import TorchGenerator
from modeltool.core.devices import float32_precision
from modeltool.core.messages import progress
from modeltool.load.data.passages import Passage
from modeltool.quantization.generative.candidates import Candidates, round_together
from modeltool.quantization.generative.statistics import WIDEST, first_token_weight, weighted_rows
from modeltool.quantization.generative.stream import ReachedError, Stream
from modeltool.quantization.numerics.covariance import Covariance
from modeltool.quantization.numerics.least_squares import weight_change

_RIDGE = 0.7  # of each column's variance; a weaker one fits the calibration text, and gains less on any other
_LARGEST_ERROR = 2  # times the median token's
_SUM_TOLERANCE = 1e-4


@torch.no_grad()
def refitted(
    original: TorchGenerator,
    passages: Sequence[Passage],
    candidates: Candidates,
    in_8_bits: Collection[str],
    folder: Path,
) -> Candidates | None:
    """The candidates for this one mix of widths. None if no layer adds straight to the stream."""
    names = {layer: name for name, layer in original.layers.items() if name in candidates.sizes}
    bits = {layer: 8 if name in in_8_bits else 4 for layer, name in names.items()}
    writers = {block: [layer for layer in found if layer in names] for block, found in _writers(original, passages[0])}
    if not any(writers.values()):
        return None
    candidates = replace(candidates, refitted={names[layer]: folder for found in writers.values() for layer in found})
    exact, rounded = Stream(original, passages), Stream(original, passages)

    def rounding(layer: nn.Linear) -> Any:
        weight = candidates.load(names[layer], slice(None), bits[layer]).matrix().to(original.device)
        return patch.object(layer, "forward", partial(linear, weight=weight, bias=layer.bias))

    with float32_precision():
        for block in progress(original.blocks, "Refitting"):
            with _watching(block, writers[block]) as seen:
                targets = [seen.copy() for _ in exact.advance(block)]
            with ExitStack() as changes:
                for layer in block.modules():
                    if isinstance(layer, nn.Linear) and layer in names and layer not in writers[block]:
                        changes.enter_context(rounding(layer))
                for count, layer in enumerate(writers[block], 1):
                    curvature = candidates.curvatures[names[layer]]
                    first = first_token_weight([curvature])
                    wanted = [sums[layer] for sums in targets]
                    weights, covariances = _fit(rounded, block, writers[block][:count], wanted, first)
                    round_together([weights], covariances, curvature.blocks, [bits[layer]], [folder / names[layer]])
                    changes.enter_context(rounding(layer))
                deque(rounded.advance(block), maxlen=0)
    return candidates


def _fit(
    stream: Stream, block: nn.Module, writers: list[nn.Linear], wanted: list[Tensor], first: float
) -> tuple[Tensor, list[Tensor]]:
    """New weights for the last of the `writers`, and the covariance of its input."""
    layer, inputs = writers[-1], list[Tensor]()
    weight = layer.weight
    covariance, cross = Covariance(weight.shape[1], WIDEST), torch.zeros_like(weight.T)

    def stop(_layer: nn.Module, arguments: tuple[Tensor], _: Tensor) -> None:
        inputs.append(arguments[0])
        raise ReachedError

    with _watching(block, writers) as seen, layer.register_forward_hook(stop):
        for at in stream.run(block):
            rows = weighted_rows(inputs.pop(), first)
            cross.addmm_(rows[0].T, weighted_rows(_bounded(wanted[at] - seen[layer]), first)[0])
            covariance.add(rows)
    covariances = covariance.damped(centred=False)
    parts = (cross / covariance.rows).split([part.shape[-1] for part in covariances])
    changes = [
        weight_change(gram[0], part, _RIDGE * gram[0].diagonal()) for gram, part in zip(covariances, parts, strict=True)
    ]
    # Each block of columns is fitted to the whole error, so together they could overshoot, and their mean cannot.
    return weight + torch.cat(changes, 1) / len(changes), covariances


def _bounded(errors: Tensor) -> Tensor:
    """A few tokens hold huge values, and so huge errors. A norm shrinks those, so they must not rule the fit."""
    sizes = errors.norm(dim=-1, keepdim=True)
    return errors * (_LARGEST_ERROR * sizes.median() / sizes.clamp(min=1e-20)).clamp(max=1)


@contextmanager
def _watching(block: nn.Module, writers: list[nn.Linear]) -> Iterator[dict[nn.Module, Tensor]]:
    """Gives the residual stream of the latest run: before the block, and after each of the `writers`."""
    sums: dict[nn.Module, Tensor] = {}

    def start(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        sums[block] = arguments[0].clone()

    def add(before: nn.Module, layer: nn.Module, _: object, output: Tensor) -> None:
        sums[layer] = sums[before] + output

    with ExitStack() as hooks:
        hooks.enter_context(block.register_forward_pre_hook(start))
        for before, layer in zip([block, *writers], writers, strict=False):
            hooks.enter_context(layer.register_forward_hook(partial(add, before)))
        yield sums


def _writers(original: TorchGenerator, passage: Passage) -> Iterator[tuple[nn.Module, list[nn.Linear]]]:
    """For each block, the layers whose outputs sum to what it adds to its input, in their order."""
    stream, given, outputs = Stream(original, [passage]), dict[str, Tensor](), list[tuple[nn.Linear, Tensor]]()

    def enter(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        given["before"] = arguments[0].clone()
        outputs.clear()

    def note(layer: nn.Linear, _: object, output: Tensor) -> None:
        if output.shape == given["before"].shape:
            outputs.append((layer, output.clone()))

    def leave(_block: nn.Module, _: object, output: Any) -> None:
        given["after"] = output if isinstance(output, Tensor) else output[0]

    for block in original.blocks:
        with ExitStack() as hooks:
            hooks.enter_context(block.register_forward_pre_hook(enter))
            hooks.enter_context(block.register_forward_hook(leave))
            for layer in (module for module in block.modules() if isinstance(module, nn.Linear)):
                hooks.enter_context(layer.register_forward_hook(note))
            deque(stream.advance(block), maxlen=0)
        summands = _summands(given["before"], given["after"], [output for _, output in outputs])
        yield block, [outputs[at][0] for at in summands]


def _summands(before: Tensor, after: Tensor, terms: list[Tensor]) -> list[int]:
    """Which of the terms lead from `before` to `after`. None do where a norm or a factor comes between."""
    if not terms:
        return []
    columns, added = torch.stack(terms, -1).flatten(0, -2).cpu().double(), (after - before).flatten().cpu().double()
    is_added = torch.linalg.lstsq(columns, added[:, None]).solution[:, 0] > 0.5
    is_whole = (columns[:, is_added].sum(1) - added).norm() <= _SUM_TOLERANCE * float(after.norm())
    return is_added.nonzero()[:, 0].tolist() if is_whole else []
