"""Opening an ONNX Runtime session on the provider that was asked for, and on no other."""

import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import onnx_ir as ir

from modeltool.core.cpu import this_cpu
from modeltool.core.devices import parse_device
from modeltool.core.errors import DeviceError, InputError, brief
from modeltool.onnxfile.write import write_proto

_CUDA = "CUDAExecutionProvider"


def runtime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise DeviceError(
            "ONNX Runtime is not installed. In the modeltool clone, run: pip install '.[cpu]' "
            "(or '.[cuda]' for an NVIDIA GPU)."
        ) from error
    return onnxruntime


def installed_builds() -> list[str]:
    return [name for name in ("onnxruntime", "onnxruntime-gpu") if any(metadata.distributions(name=name))]


def has_cuda() -> bool:
    return _CUDA in runtime().get_available_providers()


def _providers(device: str, tf32: bool) -> list[Any]:
    kind, index = parse_device(device)
    if kind == "cpu":
        return ["CPUExecutionProvider"]
    if len(installed_builds()) > 1 or not has_cuda():
        state = "has both of its builds installed" if len(installed_builds()) > 1 else "has no CUDA provider"
        raise DeviceError(
            f"CUDA was asked for, but ONNX Runtime {state}. Run: pip uninstall -y onnxruntime "
            "onnxruntime-gpu && pip install onnxruntime-gpu"
        )
    runtime().preload_dlls()  # finds the CUDA and cuDNN that pip installed with torch
    return [(_CUDA, {"device_id": index, "use_tf32": int(tf32)}), "CPUExecutionProvider"]


def open_session(
    source: Path | ir.Model,
    label: str,
    device: str = "cpu",
    *,
    tf32: bool = False,
    optimise: bool = True,
    threads: int | None = None,
    arena: bool = True,
    save_optimised: Path | None = None,
    settings: dict[str, str] | None = None,
) -> Any:
    ort = runtime()
    providers = _providers(device, tf32)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or this_cpu().cores
    options.enable_cpu_mem_arena = arena
    # Threads that spin between runs take the cores from decoding, torch, and any other session.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for key, value in (settings or {}).items():
        options.add_session_config_entry(key, value)
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if save_optimised:
        options.optimized_model_filepath = str(save_optimised)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch:
        if isinstance(source, ir.Model):
            write_proto(source, Path(scratch, "model.onnx"))
            source = Path(scratch, "model.onnx")
        try:
            session = ort.InferenceSession(str(source), options, providers=providers, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            if len(providers) > 1 and "cuda" in str(error).lower():
                raise DeviceError(f"ONNX Runtime cannot use {device}: {brief(error)}. Check nvidia-smi.") from error
            raise InputError(f"ONNX Runtime cannot load '{label}': {brief(error, 400)}") from error
    if len(providers) > 1 and _CUDA not in session.get_providers():
        raise DeviceError(
            "CUDA was asked for, but ONNX Runtime fell back to the CPU. Check nvidia-smi, and that "
            "onnxruntime-gpu is built for the installed CUDA and cuDNN versions."
        )
    return session
