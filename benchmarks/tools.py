"""Quantize one model with one tool, in a process of its own, and print the seconds that it took.

    python benchmarks/tools.py TOOL FLOAT.onnx CALIB.npy OUTPUT.onnx

Importing the tool is not timed. Reading the model and writing the result are.
"""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

Job = Callable[[Path, Path, Path], Any]


def _samples(model: Path, calib: Path) -> Iterator[dict[str, np.ndarray]]:
    name, arrays = onnx.load(model).graph.input[0].name, np.load(calib, mmap_mode="r")
    return ({name: np.array(arrays[at : at + 1])} for at in range(len(arrays)))


def _modeltool(**options: Any) -> Job:
    import onnxruntime  # noqa: F401
    import onnxscript.optimizer  # noqa: F401

    from modeltool import quantize

    return lambda model, calib, output: quantize(model, calib, output=output, **options)


def _ort(unsigned: bool = False, method: str = "MinMax", **options: Any) -> Job:
    from onnxruntime import quantization

    if options:
        options["activation_type"] = quantization.QuantType.QUInt8
        options["weight_type"] = quantization.QuantType.QUInt8 if unsigned else quantization.QuantType.QInt8

    def job(model: Path, calib: Path, output: Path) -> None:
        samples = _samples(model, calib)
        reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(samples, None)})
        quantization.quantize_static(
            model, output, reader(), calibrate_method=quantization.CalibrationMethod[method], **options
        )

    return job


def _nncf(overflow_fix: str | None = None, transformer: bool = False) -> Job:
    import nncf

    options: dict[str, Any] = {"model_type": nncf.ModelType.TRANSFORMER} if transformer else {}
    if overflow_fix:
        options["preset"] = nncf.QuantizationPreset.MIXED
        options["advanced_parameters"] = nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix(overflow_fix)
        )

    def job(model: Path, calib: Path, output: Path) -> None:
        onnx.save(nncf.quantize(onnx.load(model), nncf.Dataset(list(_samples(model, calib))), **options), output)

    return job


# A name with "vnni" uses the full range of weights, which is wrong on x86 without VNNI.
TOOLS: dict[str, Callable[[], Job]] = {
    "ort-defaults": _ort,
    "ort-u8s8-reduced": functools.partial(_ort, per_channel=True, reduce_range=True),
    "ort-u8u8": functools.partial(_ort, unsigned=True, per_channel=True),
    "ort-u8s8-vnni": functools.partial(_ort, per_channel=True),
    "nncf-defaults": _nncf,
    "nncf-mixed": functools.partial(_nncf, "enable"),
    "nncf-mixed-vnni": functools.partial(_nncf, "disable"),
    "modeltool-fast": functools.partial(_modeltool, effort="fast"),
    "modeltool-default": _modeltool,
    "modeltool-default-vnni": functools.partial(_modeltool, target="x86-vnni"),
    "modeltool-best": functools.partial(_modeltool, effort="best"),
}

if __name__ == "__main__":
    run = TOOLS[sys.argv[1]]()
    start = time.perf_counter()
    run(*map(Path, sys.argv[2:]))
    print(time.perf_counter() - start)
