"""What the processor is, and which of its features matter to integer kernels."""

import functools
import os
import platform
from dataclasses import dataclass
from pathlib import Path

_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm")
_TORCH_NAMES = {"avx512_f": "avx512f", "dot": "asimddp"}


@dataclass(frozen=True)
class Cpu:
    name: str
    cores: int
    features: tuple[str, ...]
    is_x86: bool

    @property
    def may_saturate(self) -> bool:
        """Whether uint8 × int8 sums can saturate: without VNNI, x86 adds pairs of products in 16 bits."""
        return self.is_x86 and not any("vnni" in feature for feature in self.features)

    def __str__(self) -> str:
        return f"{self.name}, {self.cores} cores, {' '.join(self.features) or 'features unknown'}"


@functools.cache
def this_cpu() -> Cpu:
    facts: dict[str, str] = {}
    listing = Path("/proc/cpuinfo")
    for line in listing.read_text().splitlines() if listing.exists() else ():
        key, _, value = line.partition(":")
        facts.setdefault(key.strip(), value.strip())
    flags = facts.get("flags", facts.get("Features", "")).split() or _features_from_torch()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Cpu(
        name=facts.get("model name") or platform.processor() or platform.machine(),
        cores=cores,
        features=tuple(feature for feature in _FEATURES if feature in flags),
        is_x86=platform.machine().lower() in ("x86_64", "amd64"),
    )


def _features_from_torch() -> list[str]:
    """Ask the processor itself, where there is no /proc. It costs the import of torch."""
    try:
        import torch

        found = torch.cpu.get_capabilities()
    except (ImportError, OSError):  # `doctor` must work in a broken installation
        return []
    return [_TORCH_NAMES.get(name, name) for name, is_present in found.items() if is_present is True]
