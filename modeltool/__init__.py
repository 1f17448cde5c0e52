"""From a trained PyTorch checkpoint to a verified int8 ONNX model.

The names in `__all__` are the public API. They load on first use, so that importing modeltool is quick.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from modeltool.core.errors import DeviceError, InputError, ModeltoolError, VerificationError
from modeltool.core.version import VERSION

# ONNX Runtime reads this once, on import, and torch or transformers may import it before we do.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = VERSION
__all__ = [
    "AbsorbReport",
    "AnalyzeReport",
    "BenchReport",
    "CompareReport",
    "DataSource",
    "DataStatsReport",
    "DequantizeReport",
    "DeviceError",
    "DoctorReport",
    "EvalReport",
    "ExportReport",
    "FinetuneReport",
    "GraphReport",
    "InitReport",
    "InputError",
    "InspectReport",
    "ModelSource",
    "ModeltoolError",
    "ParamsReport",
    "RecalibrateReport",
    "Report",
    "RunPlan",
    "RunReport",
    "VerificationError",
    "WeightsReport",
    "absorb_bn",
    "analyze",
    "bench",
    "compare",
    "data_stats",
    "dequantize",
    "doctor",
    "evaluate",
    "export",
    "finetune",
    "frozen_bn",
    "init",
    "inspect",
    "load",
    "param_groups",
    "params",
    "quantize",
    "recalibrate_bn",
    "recalibrating_bn",
    "run",
]

if TYPE_CHECKING:
    from modeltool.batchnorm.observe import frozen_bn, recalibrating_bn
    from modeltool.commands.absorb import absorb_bn
    from modeltool.commands.analyze import AnalyzeReport, analyze
    from modeltool.commands.bench import BenchReport, bench
    from modeltool.commands.compare import compare
    from modeltool.commands.data_stats import DataStatsReport, data_stats
    from modeltool.commands.dequantize import DequantizeReport, dequantize
    from modeltool.commands.doctor import DoctorReport, doctor
    from modeltool.commands.evaluate import evaluate
    from modeltool.commands.export import export
    from modeltool.commands.finetune import FinetuneReport, finetune
    from modeltool.commands.inspect import InspectReport, inspect
    from modeltool.commands.load import load, param_groups
    from modeltool.commands.params import ParamsReport, params
    from modeltool.commands.quantize import quantize
    from modeltool.commands.recalibrate import recalibrate_bn
    from modeltool.core.keywords import DataSource, ModelSource
    from modeltool.core.report import Report
    from modeltool.measure.parity import CompareReport
    from modeltool.pipeline.init import InitReport, init
    from modeltool.pipeline.run import run
    from modeltool.reports.run_report import RunPlan, RunReport
    from modeltool.steps.export import ExportReport
    from modeltool.steps.fold import AbsorbReport
    from modeltool.steps.quantize_checkpoint import WeightsReport
    from modeltool.steps.recalibrate import RecalibrateReport
    from modeltool.steps.score import EvalReport
    from modeltool.steps.verify_quantized import GraphReport
else:  # a type checker that saw `__getattr__` would accept any name
    _HOMES = {
        "batchnorm.observe": ("frozen_bn", "recalibrating_bn"),
        "commands.absorb": ("absorb_bn",),
        "commands.analyze": ("AnalyzeReport", "analyze"),
        "commands.bench": ("BenchReport", "bench"),
        "commands.compare": ("compare",),
        "commands.data_stats": ("DataStatsReport", "data_stats"),
        "commands.dequantize": ("DequantizeReport", "dequantize"),
        "commands.doctor": ("DoctorReport", "doctor"),
        "commands.evaluate": ("evaluate",),
        "commands.export": ("export",),
        "commands.finetune": ("FinetuneReport", "finetune"),
        "commands.inspect": ("InspectReport", "inspect"),
        "commands.load": ("load", "param_groups"),
        "commands.params": ("ParamsReport", "params"),
        "commands.quantize": ("quantize",),
        "commands.recalibrate": ("recalibrate_bn",),
        "core.keywords": ("DataSource", "ModelSource"),
        "core.report": ("Report",),
        "measure.parity": ("CompareReport",),
        "pipeline.init": ("InitReport", "init"),
        "pipeline.run": ("run",),
        "reports.run_report": ("RunPlan", "RunReport"),
        "steps.export": ("ExportReport",),
        "steps.fold": ("AbsorbReport",),
        "steps.quantize_checkpoint": ("WeightsReport",),
        "steps.recalibrate": ("RecalibrateReport",),
        "steps.score": ("EvalReport",),
        "steps.verify_quantized": ("GraphReport",),
    }

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"modeltool.{home}"), name)
        raise AttributeError(f"module 'modeltool' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
