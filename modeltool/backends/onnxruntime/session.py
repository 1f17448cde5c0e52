"""Opening an ONNX Runtime session on the provider that was asked for, and on no other."""

import importlib
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib import metadata
from pathlib import Path
from typing import IO, Any
from unittest import mock

import numpy as np
import onnx_ir as ir

from modeltool.core.cpu import this_cpu
from modeltool.core.devices import parse_device
from modeltool.core.errors import DeviceError, InputError, brief
from modeltool.core.files import is_scratch
from modeltool.core.messages import stderr_into, warn
from modeltool.load.onnxfile.external import external_files
from modeltool.load.onnxfile.read import parse_onnx
from modeltool.load.onnxfile.write import write_ir

_CPU, _CUDA, _TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
_TENSORRT_PACKAGES = ("tensorrt", "tensorrt-cu13", "tensorrt-cu13-libs")
_MAPPING_LOCKS_FILES = os.name == "nt"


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


def _providers(source: Path | ir.Model, device: str, tf32: bool) -> list[Any]:
    """List the providers for cpu, cuda, cuda:N or tensorrt. The one that must run comes first."""
    kind, index = ("cuda", 0) if device == "tensorrt" else parse_device(device)
    if kind == "cpu":
        return [_CPU]
    wanted = _TENSORRT if device == "tensorrt" else _CUDA
    if len(installed_builds()) > 1 or wanted not in runtime().get_available_providers():
        state = "has both of its builds installed" if len(installed_builds()) > 1 else f"has no {wanted}"
        raise DeviceError(f"CUDA was asked for, but ONNX Runtime {state}. Run: {REINSTALL_FOR_CUDA}")
    runtime().preload_dlls()  # finds the CUDA and cuDNN that pip installed with torch
    providers = [(_CUDA, {"device_id": index, "use_tf32": int(tf32)}), _CPU]
    if device != "tensorrt":
        return providers
    with suppress(ImportError):
        importlib.import_module("tensorrt_libs")  # loads a TensorRT that pip installed, which is on no library path
    # The provider lets TensorRT build int8 and float16 kernels only with these options. Q/DQ needs no table.
    graph = (source if isinstance(source, ir.Model) else parse_onnx(source)).graph
    is_quantized = any(node.op_type == "DequantizeLinear" for node in graph.all_nodes())
    has_halves = any(value.dtype == ir.DataType.FLOAT16 for value in graph.initializers.values())
    kernels = {"trt_int8_enable": is_quantized, "trt_fp16_enable": has_halves}
    return [(_TENSORRT, {"device_id": index, **kernels}), *providers]


@contextmanager
def _runtime_log(log: IO[bytes]) -> Iterator[None]:
    """Catch the runtime's own log. Only there does it say why a provider did not start."""
    runtime().set_default_logger_severity(2)
    try:
        with stderr_into(log):
            yield
    finally:
        runtime().set_default_logger_severity(4)


def _first_complaint(log: IO[bytes]) -> str:
    log.seek(0)
    text = re.sub(r"\x1b\[[\d;]*m|\x00", "", log.read().decode(errors="replace"))
    found = re.search(r"\[[EW]:onnxruntime[^\]]*\] *(?:.*FAIL : )?(.+)", text)
    return f" It says: {found[1].strip()[:400]}" if found else ""


def no_tensorrt(complaint: str = "") -> DeviceError:
    """ONNX Runtime is linked against TensorRT 10, and PyPI's latest is a later one."""
    found = next((package.version for name in _TENSORRT_PACKAGES for package in metadata.distributions(name=name)), "")
    state = f"version {found} is installed" if found else "no package of it is installed"
    return DeviceError(
        f"ONNX Runtime's TensorRT provider does not start. It needs TensorRT 10, and {state}.{complaint} "
        f"Run: pip install 'tensorrt==10.*'"
    )


def _require_provider(session: Any, provider: str, label: str, complaint: str) -> None:
    """Refuse a session that the provider takes no part in, and report what share of one fell back to the CPU."""
    parts: Any = getattr(session, "get_provider_graph_assignment_info", list)()  # older runtimes do not tell
    places = [part.ep_name for part in parts for _ in part.get_nodes()]
    if provider not in session.get_providers() or (places and provider not in places):
        if provider == _TENSORRT and provider not in session.get_providers():
            raise no_tensorrt(complaint)
        raise DeviceError(
            f"{provider} was asked for, but ONNX Runtime fell back to another. Check nvidia-smi, and that "
            f"onnxruntime-gpu is built for the installed CUDA, cuDNN and TensorRT versions.{complaint}"
        )
    if on_cpu := places.count(_CPU):
        share = 100 * (len(places) - on_cpu) // len(places)
        warn(f"{share} % of the {len(places)} nodes of '{label}' ran on the GPU, and the rest on the CPU.")


def precision(device: str, tf32: bool) -> AbstractContextManager[Any]:
    """Hold TensorRT to float32 while it builds or runs an engine. Only an environment variable does that."""
    return mock.patch.dict(os.environ, NVIDIA_TF32_OVERRIDE="0") if device == "tensorrt" and not tf32 else nullcontext()


def _copy_weights(file: Path, options: Any) -> list[np.ndarray]:
    """Keep a session from mapping the data file beside a model, which is renamed or removed while the session lives.

    The arrays must live until the session has started, and has copied them.
    """
    weights = {data.name: np.fromfile(data, np.uint8) for data in external_files(parse_onnx(file))}
    for name, array in weights.items():
        options.add_external_initializers_from_files_in_memory([name], [array], [array.size])
    return list(weights.values())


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
    profile: Path | None = None,
    is_brief: bool = False,  # the session ends before its scratch file does
) -> Any:
    ort = runtime()
    providers = _providers(source, device, tf32)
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
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    if save_optimised:
        options.optimized_model_filepath = str(save_optimised)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch, tempfile.TemporaryFile() as log:
        if isinstance(source, ir.Model):
            write_ir(source, Path(scratch, "model.onnx"))
            source = Path(scratch, "model.onnx")
        outlives_file = (is_scratch(source) and not is_brief) or Path(source).is_relative_to(scratch)
        weights = _copy_weights(source, options) if _MAPPING_LOCKS_FILES and outlives_file else []
        try:
            with _runtime_log(log) if len(providers) > 1 else nullcontext(), precision(device, tf32):
                session = ort.InferenceSession(str(source), options, providers=providers, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            if len(providers) > 1 and "cuda" in str(error).lower():
                raise DeviceError(f"ONNX Runtime cannot use {device}: {brief(error)}. Check nvidia-smi.") from error
            raise InputError(f"ONNX Runtime cannot load '{label}': {brief(error, 400)}") from error
        weights.clear()
        if len(providers) > 1:
            _require_provider(session, providers[0][0], label, _first_complaint(log))
    return session
