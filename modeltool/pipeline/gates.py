"""Gates: pure functions of reports. A gate that could not be measured fails."""

from dataclasses import dataclass
from typing import Any

from modeltool.commands.compare import CompareReport
from modeltool.commands.evaluate import EvalReport
from modeltool.commands.quantize_check import GraphReport
from modeltool.measure.difference import worst_error, worst_fidelity
from modeltool.pipeline.config import Gates


@dataclass(frozen=True)
class Verdict:
    name: str
    passed: bool
    value: float | None
    limit: float | None
    note: str | None = None


def check_gates(
    gates: Gates,
    size_bytes: int,
    evaluation: EvalReport | None,
    quantization: GraphReport | None,
    comparison: CompareReport,
) -> tuple[Verdict, ...]:
    parity, *quantized = comparison.comparisons
    fidelity = worst_fidelity((quantized or [parity])[0].outputs)
    paired = evaluation and evaluation.baseline
    measured: dict[str, tuple[Any, str]] = {
        "min_top1": (evaluation and evaluation.top1, "it needs labelled classification data under [data]"),
        "max_drop": (paired and paired.drop, "it needs labelled data under [data]"),
        "min_fidelity": (fidelity, ""),
        "max_size_mb": (size_bytes / 1e6, ""),
        "min_speedup": (quantization and quantization.speed and quantization.speed.ratio, "nothing was quantized"),
    }
    verdicts = [Verdict("parity", parity.passed, worst_error(parity.outputs), parity.tolerance)]
    if gates.min_fidelity is None and gates.min_top1 is None and gates.max_drop is None:
        # With no gate on quality, a wrecked model must still not pass.
        verdicts += [
            Verdict("min_fidelity", one.passed, fidelity, one.min_fidelity, "the default") for one in quantized
        ]
    for name, (value, obstacle) in measured.items():
        if (limit := getattr(gates, name)) is None:
            continue
        if value is None:
            verdicts.append(Verdict(name, False, None, limit, f"not measured: {obstacle}"))
        else:
            is_met = value >= limit - 1e-9 if name.startswith("min") else value <= limit + 1e-9
            verdicts.append(Verdict(name, is_met, value, limit))
    return tuple(verdicts)
