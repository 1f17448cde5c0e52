"""From a trained PyTorch checkpoint to a verified int8 ONNX model.

The names in `__all__` are the public API. They load on first use, so that importing modeltool is quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from modeltool.core.errors import DeviceError, InputError, ModeltoolError, VerificationError
from modeltool.core.version import VERSION

if TYPE_CHECKING:
    from modeltool.batchnorm.observe import frozen_bn, recalibrating_bn
    from modeltool.commands.absorb import absorb_bn
    from modeltool.commands.analyze import analyze
    from modeltool.commands.bench import bench
    from modeltool.commands.compare import compare
    from modeltool.commands.data_stats import data_stats
    from modeltool.commands.dequantize import dequantize
    from modeltool.commands.doctor import doctor
    from modeltool.commands.evaluate import evaluate
    from modeltool.commands.export import export
    from modeltool.commands.inspect import inspect
    from modeltool.commands.load import load, param_groups
    from modeltool.commands.params import params
    from modeltool.commands.quantize import quantize
    from modeltool.commands.recalibrate import recalibrate_bn
    from modeltool.pipeline.init import init
    from modeltool.pipeline.run import run

__version__ = VERSION
__all__ = [
    "DeviceError",
    "InputError",
    "ModeltoolError",
    "VerificationError",
    "absorb_bn",
    "analyze",
    "bench",
    "compare",
    "data_stats",
    "dequantize",
    "doctor",
    "evaluate",
    "export",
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

_HOMES = {
    "absorb_bn": "commands.absorb",
    "frozen_bn": "batchnorm.observe",
    "init": "pipeline.init",
    "param_groups": "commands.load",
    "recalibrate_bn": "commands.recalibrate",
    "recalibrating_bn": "batchnorm.observe",
    "run": "pipeline.run",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'modeltool' has no attribute '{name}'")
    return getattr(importlib.import_module(f"modeltool.{_HOMES.get(name, f'commands.{name}')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
