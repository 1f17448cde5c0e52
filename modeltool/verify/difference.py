"""How far one model's outputs lie from a reference's, streamed over batches."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from modeltool.core.spec import shape_text
from modeltool.verify.boxes import Outputs, aligned

EXACT_DB = 300.0  # stands for infinity, which JSON cannot hold


@dataclass(frozen=True)
class Difference:
    name: str
    max_absolute_error: float
    max_relative_error: float  # the largest error over the largest reference value
    cosine: float
    fidelity_db: float  # 10·log10(Σ ref² / Σ (ref − out)²)
    top1_agreement: float | None  # percent; for outputs of the shape samples × classes
    is_float: bool = True
    fault: str | None = None  # why the two cannot be compared at all
    shapes_differ: bool = False  # that is the fault
    varies: bool = False  # its length depends on the data, so the figures only cover samples with equal lengths


def decibels(signal: float, noise: float) -> float:
    if noise == 0 or signal == 0:
        return EXACT_DB if noise == 0 else -EXACT_DB
    return min(EXACT_DB, 10 * math.log10(signal / noise))


@dataclass
class _Sums:
    has_classes: bool = True
    varies: bool = False
    is_covered: bool = False
    error: float = 0
    peak: float = 0
    signal: float = 0
    other: float = 0
    noise: float = 0
    rows: int = 0
    agreeing: int = 0
    is_float: bool = True
    fault: str | None = None
    shapes_differ: bool = False

    def add(self, reference: np.ndarray, output: np.ndarray) -> None:
        self.is_float = reference.dtype.kind == "f"
        if reference.shape != output.shape and self.varies and reference.ndim == output.ndim:
            return
        self.is_covered = True
        if reference.shape != output.shape:
            self.fault = f"the shapes differ: {shape_text(reference.shape)} and {shape_text(output.shape)}"
            self.shapes_differ = True
            return
        first, second = reference.astype(np.float64), output.astype(np.float64)
        masked = np.isinf(first) & (first == second)  # such as −∞ for a forbidden class
        if self.is_float and first.ndim == 2 and first.shape[1] > 1 and self.has_classes:
            self.rows += len(first)
            self.agreeing += int((first.argmax(1) == second.argmax(1)).sum())
        first, second = first[~masked], second[~masked]
        if not (np.isfinite(first).all() and np.isfinite(second).all()):
            self.fault, self.shapes_differ = "it holds NaN or infinity", False
            return
        self.error = max(self.error, float(np.abs(first - second).max(initial=0)))
        self.peak = max(self.peak, float(np.abs(first).max(initial=0)))
        self.signal += float(np.square(first).sum())
        self.other += float(np.square(second).sum())
        self.noise += float(np.square(first - second).sum())

    def result(self, name: str) -> Difference:
        if self.fault or not self.is_covered:
            return Difference(name, *(math.nan,) * 4, None, self.is_float, self.fault, self.shapes_differ, self.varies)
        norms = math.sqrt(self.signal * self.other)
        return Difference(
            name=name,
            max_absolute_error=self.error,
            max_relative_error=self.error / self.peak if self.peak else math.inf if self.error else 0.0,
            cosine=(self.signal + self.other - self.noise) / (2 * norms) if norms else float(not self.noise),
            fidelity_db=decibels(self.signal, self.noise),
            top1_agreement=100 * self.agreeing / self.rows if self.rows else None,
            is_float=self.is_float,
            varies=self.varies,
        )


def named_like(reference: Outputs, outputs: Outputs) -> Outputs:
    """The outputs under the reference's names. They pair by name, or by position where the names differ."""
    if len(reference) == len(outputs) and reference.keys() != outputs.keys():
        return dict(zip(reference, outputs.values(), strict=True))
    return outputs


def differences(pairs: Iterable[tuple[Outputs, Outputs]], varying: Collection[str] = ()) -> tuple[Difference, ...]:
    """Measure each output against the reference's. Only the `varying` ones may differ in length."""
    sums: dict[str, _Sums] = {}
    for reference, outputs in pairs:
        reference, outputs = aligned(reference, named_like(reference, outputs))
        for name in {**reference, **outputs}:
            entry = sums.setdefault(
                name, _Sums(has_classes=not name.endswith("boxes") and name not in varying, varies=name in varying)
            )
            if name in reference and name in outputs:
                entry.add(np.asarray(reference[name]), np.asarray(outputs[name]))
            else:
                entry.fault = "only one of the two has this output"
    return tuple(entry.result(name) for name, entry in (sums or {"": _Sums(fault="there are no outputs")}).items())


def worst_error(found: Iterable[Difference]) -> float:
    return max((math.inf if output.fault else output.max_relative_error for output in _measured(found)), default=0.0)


def worst_fidelity(found: Iterable[Difference]) -> float:
    """The fidelity of the worst output, preferring floats of a fixed length. NaN if no output could be measured."""
    listed = _measured(found)
    floats = [output for output in listed if output.is_float or output.fault] or listed
    fixed = [output for output in floats if not output.varies or output.fault] or floats
    return min((-EXACT_DB if output.fault else output.fidelity_db for output in fixed), default=math.nan)


def _measured(found: Iterable[Difference]) -> list[Difference]:
    return [output for output in found if output.fault or not math.isnan(output.fidelity_db)]


def describe_worst(found: Iterable[Difference]) -> str:
    worst = max(found, key=lambda output: worst_error([output]))
    cause = worst.fault or f"it differs by {worst.max_relative_error:.1e} of its largest value"
    return f"for '{worst.name}', {cause}" if worst.name else cause
