"""What the benchmarks share: arguments, measuring a child process, and printing."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from modeltool.core.cpu import this_cpu

ROOT = Path(__file__).resolve().parent.parent
MODELTOOL = (sys.executable, "-m", "modeltool")


def parser(description: str | None, needs_data: bool = True) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    if needs_data:
        arguments.add_argument("data", type=Path, help="the folder that docs/benchmarks.md describes")
    default = Path(tempfile.gettempdir(), "modeltool-benchmarks")
    arguments.add_argument("--work", type=Path, default=default, help="for models and arrays; reused")
    return arguments


@dataclass(frozen=True)
class Finished:
    status: int
    seconds: float
    peak_bytes: int
    stdout: str
    stderr: str


# A child's peak memory starts at that of the process that forked it, so a small process goes in between.
_LAUNCHER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)
"""


def measured(*command: object) -> Finished:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)],
        capture_output=True,
        text=True,
        env=os.environ | {"NNCF_CI": "1"},
    )
    errors, _, peak = done.stderr.rstrip().rpartition("\n")
    unit = 1 if sys.platform == "darwin" else 1024
    return Finished(done.returncode, time.perf_counter() - start, int(peak) * unit, done.stdout, errors)


def succeeded(*command: object) -> Finished:
    done = measured(*command)
    if done.status:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done


def print_machine(*packages: str) -> None:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "onnxruntime", *packages))
    print(f"{this_cpu()}\n{versions}\n", flush=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(tabulate(list(rows), headers, "github", disable_numparse=True), end="\n\n", flush=True)


def feeds(names: Sequence[str], rows: np.ndarray) -> dict[str, np.ndarray]:
    """A second input is an attention mask, and no text here is padded. A third holds the tokens' types."""
    others = (np.full(rows.shape, value, np.int64) for value in (1, 0))
    return dict(zip(names, (np.array(rows), *others), strict=False))
