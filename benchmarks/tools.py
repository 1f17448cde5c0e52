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
from common import feeds

Job = Callable[[Path, Path, Path], Any]
_PER_CHANNEL_OPSET = 13


def _samples(model: Path, calib: Path, size: int = 1) -> Iterator[dict[str, np.ndarray]]:
    graph, arrays = onnx.load(model).graph, np.load(calib, mmap_mode="r")
    names = [one.name for one in graph.input if one.name not in {weight.name for weight in graph.initializer}]
    return (feeds(names, arrays[at : at + size]) for at in range(0, len(arrays), size))


def _modeltool(share_of_int8: float | None = None, **options: Any) -> Job:
    import onnxruntime  # noqa: F401
    import onnxscript.optimizer  # noqa: F401

    from modeltool import quantize

    def job(model: Path, calib: Path, output: Path) -> None:
        if share_of_int8:
            options["max_size"] = share_of_int8 * model.with_suffix(".modeltool-default.onnx").stat().st_size / 1e6
        names = [one.name for one in onnx.load(model).graph.input] if np.load(calib, "r").dtype == np.int64 else []
        report = quantize(model, feeds(names, np.load(calib)) if names else calib, output=output, **options)
        if not report.passed:
            raise SystemExit(f"missed its budget: {report.budgets}")

    return job


def _ort_dynamic(**options: Any) -> Job:
    from onnxruntime import quantization

    def job(model: Path, _calib: Path, output: Path) -> None:
        loaded = onnx.load(model)
        del loaded.graph.value_info[:]  # it transposes Gemm weights, and then trips over their recorded shapes
        quantization.quantize_dynamic(loaded, output, op_types_to_quantize=["MatMul", "Gather"], **options)

    return job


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


def _ort_prepared() -> Job:
    """As its manual advises: per channel, after its own preprocessing, which also lifts weights out of nodes."""
    from onnxruntime import quantization

    quantize = _ort(per_channel=True, reduce_range=True)

    def job(model: Path, calib: Path, output: Path) -> None:
        loaded = onnx.load(model)
        if next(one.version for one in loaded.opset_import if not one.domain) < _PER_CHANNEL_OPSET:
            loaded = onnx.version_converter.convert_version(loaded, _PER_CHANNEL_OPSET)
        weights = {one.name for one in loaded.graph.initializer}
        for port in [one for one in loaded.graph.input if one.name in weights]:
            loaded.graph.input.remove(port)
        loaded.ir_version, prepared = max(loaded.ir_version, 7), output.with_suffix(".prepared.onnx")
        onnx.save(loaded, prepared)
        quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
        quantize(prepared, calib, output)
        prepared.unlink()

    return job


def _nncf_in_openvino() -> Job:
    """Writes OpenVINO's own format, so OUTPUT ends in .xml."""
    import nncf
    import openvino

    def job(model: Path, calib: Path, output: Path) -> None:
        samples, loaded = list(_samples(model, calib)), openvino.Core().read_model(model)
        loaded.reshape({name: array.shape for name, array in samples[0].items()})
        kind = nncf.ModelType.TRANSFORMER if len(samples[0]) > 1 else None
        openvino.save_model(nncf.quantize(loaded, nncf.Dataset(samples), model_type=kind), output, False)

    return job


def _nncf(overflow_fix: str | None = None, transformer: bool = False, batch: int = 10) -> Job:
    import nncf

    options: dict[str, Any] = {"model_type": nncf.ModelType.TRANSFORMER} if transformer else {}
    if overflow_fix:
        options["preset"] = nncf.QuantizationPreset.MIXED
        options["advanced_parameters"] = nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix(overflow_fix)
        )

    def job(model: Path, calib: Path, output: Path) -> None:
        # Its ranges are means of each batch's extremes, so single samples would make it clip.
        onnx.save(nncf.quantize(onnx.load(model), nncf.Dataset(list(_samples(model, calib, batch))), **options), output)

    return job


# A name with "vnni" uses the full range of weights, which is wrong on x86 without VNNI.
TOOLS: dict[str, Callable[[], Job]] = {
    "ort-defaults": _ort,
    "ort-u8s8-reduced": functools.partial(_ort, per_channel=True, reduce_range=True),
    "ort-u8u8": functools.partial(_ort, unsigned=True, per_channel=True),
    "ort-u8s8-vnni": functools.partial(_ort, per_channel=True),
    "ort-prepared": _ort_prepared,
    "nncf-openvino": _nncf_in_openvino,
    "nncf-defaults": _nncf,
    "nncf-mixed": functools.partial(_nncf, "enable"),
    "nncf-mixed-vnni": functools.partial(_nncf, "disable"),
    "modeltool-fast": functools.partial(_modeltool, effort="fast"),
    "modeltool-default": _modeltool,
    "modeltool-default-vnni": functools.partial(_modeltool, target="x86-vnni"),
    "modeltool-openvino": functools.partial(_modeltool, target="openvino"),
    "modeltool-tuned": functools.partial(_modeltool, tune=True),
    "modeltool-best": functools.partial(_modeltool, effort="best"),
    "modeltool-4-bit": functools.partial(_modeltool, bits=4),
    "modeltool-70%-size": functools.partial(_modeltool, 0.7),
    "modeltool-27-dB": functools.partial(_modeltool, min_fidelity=27),
    "modeltool-fp16": functools.partial(_modeltool, target="fp16"),
    "ort-dynamic": _ort_dynamic,
    "ort-dynamic-reduced": functools.partial(_ort_dynamic, per_channel=True, reduce_range=True),
    "nncf-transformer": functools.partial(_nncf, transformer=True),
    "nncf-transformer-fixed": functools.partial(_nncf, "enable", transformer=True),
}

if __name__ == "__main__":
    run = TOOLS[sys.argv[1]]()
    start = time.perf_counter()
    run(*map(Path, sys.argv[2:]))
    print(time.perf_counter() - start)
