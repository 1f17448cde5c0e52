"""Opening an ONNX Runtime session on the provider that was asked for, and on no other."""

import os
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import onnx_ir as ir

from modeltool.core.cpu import this_cpu
from modeltool.core.devices import parse_device
from modeltool.core.errors import DeviceError, InputError, brief
from modeltool.onnxfile.write import write_ir

_CPU, _CUDA, _TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"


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


REINSTALL_FOR_CUDA = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"


def _providers(device: str, tf32: bool) -> list[Any]:
    """List the providers for cpu, cuda, cuda:N or tensorrt. The one that must run comes first."""
    kind, index = ("cuda", 0) if device == "tensorrt" else parse_device(device)
    if kind == "cpu":
        return [_CPU]
    wanted = _TENSORRT if device == "tensorrt" else _CUDA
    if len(installed_builds()) > 1 or wanted not in runtime().get_available_providers():
        state = "has both of its builds installed" if len(installed_builds()) > 1 else f"has no {wanted}"
        raise DeviceError(f"CUDA was asked for, but ONNX Runtime {state}. Run: {REINSTALL_FOR_CUDA}")
    runtime().set_default_logger_severity(4)  # a provider that does not start gets one message of ours
    runtime().preload_dlls()  # finds the CUDA and cuDNN that pip installed with torch
    providers = [(_CUDA, {"device_id": index, "use_tf32": int(tf32)}), _CPU]
    if device == "tensorrt" and not tf32:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # its provider has no option for this
    return [(_TENSORRT, {"device_id": index}), *providers] if device == "tensorrt" else providers


def _require_provider(session: Any, provider: str) -> None:
    """Refuse a session that the provider takes no part in. The runtime drops one with a mere warning."""
    is_used = provider in session.get_providers()
    if is_used and hasattr(session, "get_provider_graph_assignment_info"):
        is_used = any(part.ep_name == provider for part in session.get_provider_graph_assignment_info())
    if not is_used:
        raise DeviceError(
            f"{provider} was asked for, but ONNX Runtime fell back to another. Check nvidia-smi, and that "
            "onnxruntime-gpu is built for the installed CUDA, cuDNN and TensorRT versions. See: modeltool doctor"
        )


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
    options.add_session_config_entry("session.record_ep_graph_assignment_info", str(int(len(providers) > 1)))
    for key, value in (settings or {}).items():
        options.add_session_config_entry(key, value)
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if save_optimised:
        options.optimized_model_filepath = str(save_optimised)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch:
        if isinstance(source, ir.Model):
            write_ir(source, Path(scratch, "model.onnx"))
            source = Path(scratch, "model.onnx")
        try:
            session = ort.InferenceSession(str(source), options, providers=providers, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            if len(providers) > 1 and "cuda" in str(error).lower():
                raise DeviceError(f"ONNX Runtime cannot use {device}: {brief(error)}. Check nvidia-smi.") from error
            raise InputError(f"ONNX Runtime cannot load '{label}': {brief(error, 400)}") from error
    if len(providers) > 1:
        _require_provider(session, providers[0][0])
    return session
