"""`modeltool doctor`. It must work in a broken installation, so every import that may fail is guarded."""

import importlib
import platform
import shutil
from dataclasses import dataclass
from importlib import metadata

from modeltool.core.cpu import this_cpu
from modeltool.core.devices import parse_device
from modeltool.core.errors import DeviceError, brief
from modeltool.core.report import Report, with_warnings
from modeltool.core.version import VERSION

_CORE = ("torch", "torchvision", "timm", "numpy", "onnx", "onnx_ir", "onnxscript", "safetensors", "huggingface_hub")
_EXTRAS = {
    "transformers": "transformers",
    "pyarrow": "parquet",
    "pycocotools": "coco",
    "openvino": "openvino",
    "ai-edge-litert": "litert",
    "tflite-micro": "micro",
    "ethos-u-vela": "vela",
    "onnxruntime-qnn": "qnn",
    "opencv-python": "opencv",
    "onnxruntime-genai": "genai",
}
_MATCH_TORCH = "Install torch and torchvision in one pip command, so that they match."
_MATCH_GPU = "Install a build for this GPU and driver; nvidia-smi shows both."
_REINSTALL = "In a fresh environment, in the modeltool clone, run: pip install '.[cpu]'"


@dataclass(frozen=True)
class Diagnosis:
    name: str
    status: str  # ok, note or fault
    detail: str
    remedy: str | None = None


@dataclass(frozen=True, kw_only=True)
class DoctorReport(Report):
    """What works in this installation, and the remedy for what does not."""

    passed: bool
    checks: tuple[Diagnosis, ...]

    @property
    def exit_code(self) -> int:
        return 0 if self.passed else DeviceError.exit_code


@with_warnings
def doctor(*, device: str = "cpu") -> DoctorReport:
    """Check the installation. A missing GPU is a fault only if `device` asks for one."""
    needs_gpu, cpu = parse_device(device)[0] == "cuda", this_cpu()
    versions = f"{VERSION}, Python {platform.python_version()}, {platform.platform(terse=True)}"
    no_vnni = Diagnosis("CPU", "note", f"{cpu}; no VNNI found", "Run only --target portable or openvino here.")
    checks = [Diagnosis("modeltool", "ok", versions), no_vnni if cpu.may_saturate else Diagnosis("CPU", "ok", str(cpu))]
    checks += map(_library, _CORE)
    if all(check.status != "fault" for check in checks):
        checks += [_runtime(), *(_gpu(runtime, device, needs_gpu) for runtime in ("torch", "onnxruntime"))]
    for name, extra in _EXTRAS.items():
        builds = (name, f"{name}-cuda")
        found = next((package.version for build in builds for package in metadata.distributions(name=build)), None)
        remedy = None if found else f"If you need it: pip install '.[{extra}]'"
        checks.append(Diagnosis(name, "ok" if found else "note", found or "not installed", remedy))
    return DoctorReport(passed=all(check.status != "fault" for check in checks), checks=tuple(checks))


def _library(name: str) -> Diagnosis:
    try:
        return Diagnosis(name, "ok", str(importlib.import_module(name).__version__))
    except Exception as error:  # a build for another torch or numpy fails in its own way
        remedy = _MATCH_TORCH if "torch" in name else _REINSTALL
        return Diagnosis(name, "fault", f"does not import: {brief(error, 120)}", remedy)


def _runtime() -> Diagnosis:
    from modeltool.backends import table as backends
    from modeltool.backends.onnxruntime import session as ort_session

    if len(ort_session.installed_builds()) > 1:
        remedy = f"{ort_session.REINSTALL_FOR_CUDA} (for the CPU alone: onnxruntime)"
        return Diagnosis("onnxruntime", "fault", "onnxruntime and onnxruntime-gpu overwrite each other", remedy)
    try:
        backends.try_kernel("onnxruntime:cpu")
    except Exception as error:  # half of an uninstalled build may be left
        return Diagnosis("onnxruntime", "fault", f"does not run: {brief(error.__cause__ or error, 120)}", _REINSTALL)
    library = ort_session.runtime()
    providers = ", ".join(library.get_available_providers())
    return Diagnosis("onnxruntime", "ok", f"{library.__version__}; providers: {providers}")


def _gpu(runtime: str, device: str, is_needed: bool) -> Diagnosis:
    import torch

    from modeltool.backends.table import try_kernel, why_absent

    backend = f"{runtime}:{device if is_needed else 'cuda'}"
    try:
        if (reason := why_absent(backend)) is None:
            try_kernel(backend)
    except Exception as error:  # as above
        reason = f"starts, but runs no kernel: {brief(error, 200).replace('. ', '; ')}. {_MATCH_GPU}"
    if reason is None:
        names = [torch.cuda.get_device_name(at) for at in range(torch.cuda.device_count())]
        return Diagnosis(
            backend, "ok", f"{', '.join(names)}; CUDA {torch.version.cuda}" if runtime == "torch" else "runs"
        )
    cause, _, remedy = reason.partition(". ")
    if not is_needed and not shutil.which("nvidia-smi"):
        return Diagnosis(backend, "note", "no NVIDIA driver on this machine")
    return Diagnosis(backend, "fault" if is_needed else "note", cause, remedy or _REINSTALL)
