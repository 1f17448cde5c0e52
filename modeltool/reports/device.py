"""The lines of a report on a file for an NPU or a microcontroller."""

from modeltool.core.errors import some
from modeltool.verify.judging.device import OnDevice


def device_facts(device: OnDevice | None) -> list[tuple[str, object]]:
    if device is None:
        return []
    lines: list[tuple[str, object]] = []
    if emulation := device.emulation:
        figures = f"{emulation.fidelity_db:.1f} dB in the worst part, against {emulation.usual_fidelity_db:.1f} above"
        lines.append((emulation.backend, f"{figures}, on {emulation.samples} of the samples"))
    footprint = device.footprint
    if footprint.cpu_operators is not None:
        left = some(f"{name} ×{count}" for name, count in footprint.cpu_operators.items())
        lines.append(("left on the CPU", left or "no operator"))
    if footprint.arena_kb is not None and footprint.flash_kb is not None:
        lines.append(("memory", f"{footprint.arena_kb:,.0f} kB of arena, {footprint.flash_kb:,.0f} kB of flash"))
    if footprint.npu_ms is not None:
        lines.append((str(footprint.npu), f"{footprint.npu_ms:.3g} ms, by Vela's estimate"))
    lines.append(("activations", device.activations))
    return [*lines, *(("not run", reason) for reason in device.not_run)]
