"""What the vendors' tools say of a file for an NPU or a microcontroller. No such device runs it here."""

from dataclasses import dataclass, field

from modeltool.backends.base import Footprint


@dataclass(frozen=True, kw_only=True)
class Emulation:
    """The first samples of the verdict, run again in the device's own kernels."""

    backend: str
    samples: int
    # Against the original, of the worst output or part of one. The second is that of the verdict's own runtime.
    fidelity_db: float
    usual_fidelity_db: float


@dataclass(frozen=True, kw_only=True)
class OnDevice:
    emulation: Emulation | None = None
    footprint: Footprint = field(default_factory=Footprint)
    activations: str = ""  # their width, and which devices take it
    not_run: tuple[str, ...] = ()  # why a tool gave no figures
