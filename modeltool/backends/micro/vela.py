"""Compiling a file with Vela, Arm's compiler for the Ethos-U, to learn what it takes of such a device."""

import csv
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from modeltool.backends.base import Footprint
from modeltool.core.errors import InputError, missing_extra
from modeltool.load.tflite import LiteRtModel

# Arm's example systems that keep the weights in flash, and the arena in SRAM that the NPU shares with the CPU.
_SYSTEMS = {"u55": "Ethos_U55_High_End_Embedded", "u65": "Ethos_U65_Embedded", "u85": "Ethos_U85_SYS_Flash_High"}
_ON_THE_NPU = "ethos-u"  # the operator that holds each compiled part
_KB_A_KIB = 1.024


def compiled_by_vela(model: LiteRtModel, npu: str) -> Footprint:
    if find_spec("ethosu") is None:
        raise missing_extra("Arm's compiler", "vela")
    with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch:
        file = Path(scratch, "model.tflite")
        file.write_bytes(model.content)
        flags = ["--accelerator-config", npu, "--config", "Arm/vela.ini", "--memory-mode", "Shared_Sram"]
        flags += ["--system-config", _SYSTEMS[npu.split("-")[1]], "--output-dir", scratch]
        command = [sys.executable, "-P", "-m", "ethosu.vela", str(file), *flags]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        summaries = list(Path(scratch).glob("*_summary_*.csv"))
        if done.returncode or not summaries:
            said = " ".join((done.stderr or done.stdout).split())[-300:]
            raise InputError(f"Vela cannot compile '{model.label}' for the {npu}: {said}")
        (summary,) = csv.DictReader(summaries[0].read_text(encoding="utf-8").splitlines())
        compiled = LiteRtModel(Path(scratch, "model_vela.tflite").read_bytes(), model.manifest, model.label)
    return Footprint(
        npu=npu,
        cpu_operators=dict(Counter(name for name, _ in compiled.operators if name != _ON_THE_NPU)),
        arena_kb=_KB_A_KIB * float(summary["sram_memory_used"]),
        flash_kb=_KB_A_KIB * float(summary["off_chip_flash_memory_used"]),
        npu_ms=1000 * float(summary["inference_time"]),
    )
