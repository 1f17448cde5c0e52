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
    "AbsorbReport", "AnalyzeReport", "BenchReport", "CompareReport", "DataSource", "DataStatsReport",
    "DequantizeReport", "DeviceError", "DoctorReport", "EvalReport", "ExportReport", "FinetuneReport", "FolderReport",
    "GraphReport", "InitReport", "InputError", "InspectReport", "ModelSource", "ModeltoolError", "ParamsReport",
    "PredictReport", "PruneReport", "RecalibrateReport", "Report", "RunPlan", "RunReport", "VerificationError",
    "WeightsReport",
    "absorb_bn", "analyze", "bench", "compare", "data_stats", "dequantize", "doctor", "evaluate", "export", "finetune",
    "frozen_bn", "init", "inspect", "load", "param_groups", "params", "predict", "prune", "quantize",
    "recalibrate_bn", "recalibrating_bn", "run",
]  # fmt: skip

if TYPE_CHECKING:
    from modeltool.api.absorb import absorb_bn
    from modeltool.api.analyze import AnalyzeReport, analyze
    from modeltool.api.bench import BenchReport, bench
    from modeltool.api.compare import compare
    from modeltool.api.data_stats import DataStatsReport, data_stats
    from modeltool.api.dequantize import dequantize
    from modeltool.api.doctor import DoctorReport, doctor
    from modeltool.api.evaluate import evaluate
    from modeltool.api.export import export
    from modeltool.api.finetune import finetune
    from modeltool.api.init import InitReport, init
    from modeltool.api.inspect import inspect
    from modeltool.api.load import load, param_groups
    from modeltool.api.params import ParamsReport, params
    from modeltool.api.predict import PredictReport, predict
    from modeltool.api.prune import prune
    from modeltool.api.quantize import quantize
    from modeltool.api.recalibrate import recalibrate_bn
    from modeltool.api.run.command import run
    from modeltool.batchnorm.observe import frozen_bn, recalibrating_bn
    from modeltool.core.report import Report
    from modeltool.options.sources import DataSource, ModelSource
    from modeltool.reports.run_report import RunPlan, RunReport
    from modeltool.stages.dequantize import DequantizeReport
    from modeltool.stages.examine.inspection import InspectReport
    from modeltool.stages.export import ExportReport
    from modeltool.stages.fold import AbsorbReport
    from modeltool.stages.prune import PruneReport
    from modeltool.stages.quantize_checkpoint import WeightsReport
    from modeltool.stages.quantize_generative import FolderReport
    from modeltool.stages.recalibrate import RecalibrateReport
    from modeltool.stages.score import EvalReport
    from modeltool.stages.train import FinetuneReport
    from modeltool.stages.verify_quantized import GraphReport
    from modeltool.verify.parity import CompareReport
else:  # a type checker that saw `__getattr__` would accept any name
    _HOMES = {
        "api.absorb": "absorb_bn",
        "api.analyze": "AnalyzeReport analyze",
        "api.bench": "BenchReport bench",
        "api.compare": "compare",
        "api.data_stats": "DataStatsReport data_stats",
        "api.dequantize": "dequantize",
        "api.doctor": "DoctorReport doctor",
        "api.evaluate": "evaluate",
        "api.export": "export",
        "api.finetune": "finetune",
        "api.init": "InitReport init",
        "api.inspect": "inspect",
        "api.load": "load param_groups",
        "api.params": "ParamsReport params",
        "api.predict": "PredictReport predict",
        "api.prune": "prune",
        "api.quantize": "quantize",
        "api.recalibrate": "recalibrate_bn",
        "api.run.command": "run",
        "batchnorm.observe": "frozen_bn recalibrating_bn",
        "core.report": "Report",
        "options.sources": "DataSource ModelSource",
        "reports.run_report": "RunPlan RunReport",
        "stages.dequantize": "DequantizeReport",
        "stages.examine.inspection": "InspectReport",
        "stages.export": "ExportReport",
        "stages.fold": "AbsorbReport",
        "stages.prune": "PruneReport",
        "stages.quantize_checkpoint": "WeightsReport",
        "stages.quantize_generative": "FolderReport",
        "stages.recalibrate": "RecalibrateReport",
        "stages.score": "EvalReport",
        "stages.train": "FinetuneReport",
        "stages.verify_quantized": "GraphReport",
        "verify.parity": "CompareReport",
    }
    # Python binds a subpackage's name on its first import. Get that over with, since `load` is also a function.
    importlib.import_module("modeltool.load")
    del globals()["load"]

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"modeltool.{home}"), name)
        raise AttributeError(f"module 'modeltool' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
